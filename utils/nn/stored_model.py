"""Open a model from wherever it is: our folder, a transformers or peft folder, the hub, or a .pt file.

No form can run code when it is read.
"""

import math
import pickle
import re
import tempfile
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from utils.data.coding import Coding
from utils.errors import UserError
from utils.files import check_format, fingerprint, hash_file, read_json
from utils.hub import SETTINGS_FILES, WEIGHT_FILES, download, is_hub_id
from utils.nn import llama
from utils.nn.architecture import GPTConfig
from utils.nn.families import require_family
from utils.nn.lora import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, Adapter, is_adapter_weight

FORMAT = 1
WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_OUR_NAMES = re.compile(r"(embeddings|heads)\.\w+\.weight|norm\.weight|layers\.\d+\.(self_attn|mlp|\w+_layernorm)\..+")


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class StoredModel:
    """Reads one tensor at a time, so that no rank needs room for the whole model."""

    path: Path
    config: GPTConfig
    coding: Coding
    entries: dict[str, _Entry]
    adapter: Adapter | None = None
    base_model: str | None = None  # what the adapter was first put on

    def shape(self, name: str) -> tuple[int, ...] | None:
        """As `tensor` gives it: a vocabulary that was stored unpadded is padded here."""
        if name not in self.entries:
            return None
        shape, is_text_table = self.entries[name].shape, name in ("embeddings.text.weight", "heads.text.weight")
        if is_text_table and shape[0] == self.config.text_codebook_size:
            return (math.ceil(shape[0] / 64) * 64, *shape[1:])
        return shape

    def tensor(self, name: str) -> Tensor:
        tensor, shape = self.entries[name].read(), self.shape(name)
        return F.pad(tensor, (0, 0, 0, shape[0] - len(tensor))) if shape and shape != tensor.shape else tensor

    def merged(self) -> "StoredModel":
        """The same function with no adapter."""
        entries = {name: entry for name, entry in self.entries.items() if not is_adapter_weight(name)}

        def merge(name: str) -> Tensor:
            assert self.adapter
            parts = (name, *(name.replace(".weight", f".lora_{part}.weight") for part in "AB"))
            return self.adapter.merge(*map(self.tensor, parts))

        for name in (name.replace(".lora_A", "") for name in self.entries if ".lora_A" in name):
            entries[name] = entries[name]._replace(read=partial(merge, name))
        return replace(self, entries=entries, adapter=None)


def find_model(name: str, setting: str, with_weights: bool = True) -> Path:
    """The .pt file or folder that a user means. A run stands for its `model/`, and a hub id is downloaded."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.parent if path.name == WEIGHTS else path
    if not path.exists() and is_hub_id(name):
        path = download(name, SETTINGS_FILES + WEIGHT_FILES * with_weights, setting)
    signs = [WEIGHTS, _SHARD_INDEX, ADAPTER_WEIGHTS, *([] if with_weights else ["tokenizer.json"])]
    for folder in (path, path / "model"):
        if any((folder / sign).is_file() for sign in signs):
            if folder != path and (path / "checkpoints").exists() and not _is_complete(path):
                print(f"warning: the run in {path} hasn't finished; {folder} is from an earlier end of it", flush=True)
            return folder
    if any((path / "best" / name).is_file() for name in (WEIGHTS, ADAPTER_WEIGHTS)):
        raise UserError(f"The run in {path} hasn't finished. Finish it, or use --{setting}={path / 'best'}.")
    if (path / "config.json").is_file() and "model_type" in read_json(path / "config.json"):
        lacking = "safetensors weights" if with_weights else "tokenizer.json"
        raise UserError(f"{setting}={name} has no {lacking}. Load it in transformers, and call save_pretrained.")
    if not with_weights or (path.is_dir() and not (path / "checkpoints").exists() and any(path.iterdir())):
        lacking = "model" if with_weights else "model or tokenizer"
        raise UserError(f"{setting}={name} holds no {lacking}. Give a finished run, a model folder or a hub id.")
    raise UserError(
        f"{setting}={name} holds no model. Correct the path, or make one with: "
        f"python train_pretrain.py config/pretrain_base.py --out_dir={name}"
    )


def hash_weights(path: Path) -> str:
    if path.is_file():
        return fingerprint([hash_file(path)])
    own = [hash_file(file) for file in (*_weight_files(path), path / ADAPTER_WEIGHTS) if file.exists()]
    return fingerprint(own if _weight_files(path) else [*own, hash_weights(_base_of(path))])


def read_tensors(path: Path) -> Callable[[str, torch.Size | None], Tensor]:
    """A safetensors file's weights, each by its name, and checked against the shape that it is to have."""
    try:
        entries = _entries(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None

    def read(name: str, shape: torch.Size | None) -> Tensor:
        if name not in entries or shape not in (None, entries[name].shape):
            raise UserError(f"{path} has no {name} that fits its model's settings. Restore both from a copy.")
        return entries[name].read()

    return read


def open_model(path: Path) -> StoredModel:
    try:
        return _open_pt(path) if path.is_file() else _open_folder(path)
    except (SafetensorError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"The model at {path} is damaged ({error!r}). Restore it from a copy.") from None


def _is_complete(run: Path) -> bool:
    return (run / "summary.json").exists() and read_json(run / "summary.json").get("status") in (
        "complete",
        "early_stopped",
    )


def _open_folder(folder: Path) -> StoredModel:
    require_family(folder, "gpt")
    entries = {name: entry for file in _weight_files(folder) for name, entry in _entries(file).items()}
    if not entries:
        model = replace(open_model(_base_of(folder)), path=folder)
    elif "model_type" in (settings := read_json(folder / "config.json")):
        model = _from_transformers(folder, settings, entries)
    else:
        check_format(folder / "config.json", settings.pop("format", None), FORMAT)
        model = StoredModel(folder, _config_of(settings), Coding.load(folder), entries)
        if model.coding.codec is None and (folder / "codec.safetensors").exists():
            raise UserError(f"{folder / 'codec.json'} is missing. Copy it from the model's data folder.")
    if not (folder / ADAPTER_CONFIG).exists() and not (folder / ADAPTER_WEIGHTS).exists():
        return model
    adapter = {name.removeprefix(ADAPTER_PREFIX): entry for name, entry in _entries(folder / ADAPTER_WEIGHTS).items()}
    base_model = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    base, lora = model.merged().entries, Adapter.read(folder)
    if {name: entry.shape for name, entry in adapter.items()} != lora.shapes({n: e.shape for n, e in base.items()}):
        raise UserError(
            f"{folder / ADAPTER_WEIGHTS} doesn't fit its base model and {ADAPTER_CONFIG}. Check "
            "base_model_name_or_path, r and target_modules there, or merge it in peft."
        )
    return replace(model, entries=base | adapter, adapter=lora, base_model=base_model)


def _config_of(settings: dict[str, Any]) -> GPTConfig:
    config = GPTConfig(**settings)
    for field in fields(config):
        value = getattr(config, field.name)
        is_no_count = field.type is int and not isinstance(value, int)
        if is_no_count or (field.name == "activation_f" and value not in get_args(field.type)):
            raise TypeError(f"{field.name} can't be {value!r}")
    return config


def _from_transformers(folder: Path, settings: dict[str, Any], theirs: dict[str, _Entry]) -> StoredModel:
    config = llama.import_config(settings, str(folder / "config.json"))
    entries = {
        llama.our_name(name): entry for name, entry in theirs.items() if not name.endswith("rotary_emb.inv_freq")
    }
    if config.tie_word_embeddings and "heads.text.weight" in entries:
        head = entries["heads.text.weight"]
        if torch.equal(head.read(), entries.setdefault("embeddings.text.weight", head).read()):
            del entries["heads.text.weight"]
        else:  # transformers keeps both
            config = replace(config, tie_word_embeddings=False)
    return StoredModel(folder, config, Coding.load(folder), entries)


def _open_pt(path: Path) -> StoredModel:
    remedy = "docs/models.md gives the parameter names and special ids to convert it to"
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError) as error:
        kind = (
            "holds more than tensors and plain values"
            if isinstance(error, pickle.UnpicklingError)
            else "is no whole .pt file"
        )
        raise UserError(f"{path} {kind}, so it isn't loaded; {remedy}.") from None
    if not isinstance(stored, dict) or not all(isinstance(stored.get(key), dict) for key in ("model", "model_args")):
        keys = ", ".join(map(str, list(stored)[:6])) if isinstance(stored, dict) else "none"
        raise UserError(f"{path} needs the keys model and model_args, and has {keys}; {remedy}.")
    check_format(path, stored.get("format", 1), FORMAT)
    known = {field.name: field.default is MISSING for field in fields(GPTConfig)}
    misfits = {
        "unknown parameters": [name for name in stored["model"] if not _OUR_NAMES.fullmatch(name)],
        "unknown model_args": [name for name in stored["model_args"] if name not in known],
        "missing model_args": [
            name for name, is_needed in known.items() if is_needed and name not in stored["model_args"]
        ],
    }
    if found := [f"{kind}: {', '.join(names[:6])} ({len(names)} in all)" for kind, names in misfits.items() if names]:
        raise UserError(f"{path} is from another code base. It has {'; '.join(found)}; {remedy}.")
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in stored.get("files", {}).items():
            (Path(scratch) / Path(name).name).write_bytes(content)
        coding = Coding.load(Path(scratch))
    entries = {name: _Entry(tuple(tensor.shape), tensor.detach) for name, tensor in stored["model"].items()}
    return StoredModel(path, _config_of(stored["model_args"]), coding, entries)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / _SHARD_INDEX).exists():
        return []
    if not (files := read_json(folder / _SHARD_INDEX).get("weight_map")):
        raise UserError(f"{folder / _SHARD_INDEX} has no weight_map. Restore it from a copy.")
    return [folder / name for name in sorted(set(files.values()))]


def _base_of(adapter_folder: Path) -> Path:
    name = read_json(adapter_folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not name:
        raise UserError(f"{adapter_folder / ADAPTER_CONFIG} names no base model. Fill in base_model_name_or_path.")
    base = find_model(name, f"{adapter_folder / ADAPTER_CONFIG}: base_model_name_or_path")
    if base.samefile(adapter_folder):
        raise UserError(f"{adapter_folder} holds an adapter that names itself as its base. Restore {WEIGHTS} there.")
    return base


def _entries(path: Path) -> dict[str, _Entry]:
    def read(name: str) -> Tensor:
        with safe_open(path, "pt") as file:  # closing it lets go of the mapped pages
            return file.get_tensor(name)

    path.stat()  # safetensors' own error doesn't name the cause
    with safe_open(path, "pt") as file:
        return {name: _Entry(tuple(file.get_slice(name).get_shape()), partial(read, name)) for name in file.keys()}  # noqa: SIM118

"""Find, hash, read and write a model's files, and tell its family. Nothing here can run a file's code."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast, get_args

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import UserError, as_typed
from .files import fingerprint, hash_file, read_json, write_json
from .hub import SETTINGS_FILES, download, download_weights, is_hub_id, named_weights

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_FORMAT, _CARD = 1, "nanopref.json"
Family = Literal["gpt", "foveated", "image-text", "decision"]
_TOOLS = {
    "gpt": "train_pretrain.py, train_dpo.py, sample.py, evaluate.py or export.py",
    "foveated": "train_vlm.py or sample.py",
    "image-text": "train_vlm.py or sample.py",
    "decision": "train_decision.py or evaluate.py",
}
FINISHED = ("complete", "early_stopped")


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[..., Tensor]  # of a file's, also just a slice of its rows


def find_model(name: str, setting: str, with_weights: bool = True) -> Path:
    """The .pt file or folder that a user means. A run stands for its `model/`, and a hub id is downloaded."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.parent if path.name == WEIGHTS else path
    if not path.exists() and is_hub_id(name):
        path = download_weights(name, setting) if with_weights else download(name, SETTINGS_FILES, setting)
    signs = [
        named_weights(path) or WEIGHTS,
        _SHARD_INDEX,
        ADAPTER_WEIGHTS,
        *([] if with_weights else ["tokenizer.json"]),
    ]
    for folder in (path, path / "model"):
        if any((folder / sign).is_file() for sign in signs):
            if folder != path and (path / "checkpoints").exists() and not has_finished(path):
                raise UserError(f"The run in {path} hasn't finished. Finish it, or use --{setting}={folder}.")
            return folder
    if any((path / "best" / name).is_file() for name in (WEIGHTS, ADAPTER_WEIGHTS)):
        raise UserError(f"The run in {path} hasn't finished. Finish it, or use --{setting}={path / 'best'}.")
    if (path / "config.json").is_file() and "model_type" in read_json(path / "config.json"):
        lacking = "safetensors weights" if with_weights else "tokenizer.json"
        raise UserError(f"{setting}={name} has no {lacking}. Load it in transformers, and call save_pretrained.")
    if not with_weights or (path.is_dir() and not (path / "checkpoints").exists() and any(path.iterdir())):
        lacking = WEIGHTS if with_weights else "model or tokenizer"
        raise UserError(f"{setting}={name} holds no {lacking}. Give a finished run, a model folder or a hub id.")
    raise UserError(
        f"{setting}={name} holds no model. Correct the path, or make one with: "
        + as_typed("train_pretrain.py", "config/pretrain_base.py", f"--out_dir={name}")
    )


def hash_weights(path: Path) -> str:
    if path.is_file():
        return fingerprint([hash_file(path)])
    own = [hash_file(file) for file in (*weight_files(path), path / ADAPTER_WEIGHTS) if file.exists()]
    return fingerprint(own if weight_files(path) else [*own, hash_weights(base_of(path))])


def read_tensors(path: Path) -> Callable[[str, torch.Size | None], Tensor]:
    """A safetensors file's weights, each by its name, and checked against the shape that it is to have."""
    entries = list_tensors(path)

    def read(name: str, shape: torch.Size | None) -> Tensor:
        if name not in entries or shape not in (None, entries[name].shape):
            raise UserError(f"{path} has no {name} that fits its model's settings. Restore both from a copy.")
        return entries[name].read()

    return read


def weight_files(folder: Path) -> list[Path]:
    named = named_weights(folder)
    file = next(
        (folder / name for name in ([named] if named else [WEIGHTS, _SHARD_INDEX]) if (folder / name).exists()), None
    )
    if file is None or file.suffix != ".json":
        return [file] if file else []
    if not (files := read_json(file).get("weight_map")):
        raise UserError(f"{file} has no weight_map. Restore it from a copy.")
    return [folder / name for name in sorted(set(files.values()))]


def base_of(adapter_folder: Path) -> Path:
    name = read_json(adapter_folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not name:
        raise UserError(f"{adapter_folder / ADAPTER_CONFIG} names no base model. Fill in base_model_name_or_path.")
    base = find_model(name, f"{adapter_folder / ADAPTER_CONFIG}: base_model_name_or_path")
    if base.samefile(adapter_folder):
        raise UserError(f"{adapter_folder} holds an adapter that names itself as its base. Restore {WEIGHTS} there.")
    return base


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    def read(name: str, rows: slice | None = None) -> Tensor:
        with safe_open(path, "pt") as file:  # closing it lets go of the mapped pages
            return file.get_tensor(name) if rows is None else file.get_slice(name)[rows]

    path.stat()  # safetensors' own error doesn't name the cause
    try:
        with safe_open(path, "pt") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    return {name: StoredTensor(shape, partial(read, name)) for name, shape in shapes.items()}


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    # Just one metadata key: several are written in random order, and equal weights should give equal bytes.
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private to its owner


def write_card(folder: Path, family: Family, settings: dict[str, Any]) -> None:
    write_json(folder / _CARD, {"format": _FORMAT, "family": family, "settings": settings})


def has_card(folder: Path) -> bool:
    return (folder / _CARD).exists()


def read_card(folder: Path, needed: Iterable[str] = ()) -> dict[str, Any]:
    """Its settings; none for a folder that we didn't write."""
    if not has_card(folder):
        return {}
    settings = read_json(folder / _CARD, _FORMAT).get("settings") or {}
    if missing := [name for name in needed if name not in settings]:
        raise UserError(f"{folder / _CARD} has no {', '.join(missing)}. Restore it from a copy.")
    return settings


def family_of(path: Path) -> Family:
    if has_card(path):
        if (family := read_json(path / _CARD, _FORMAT).get("family")) not in get_args(Family):
            raise UserError(f"{path / _CARD} has the unknown family {family!r:.40}. Restore it, or upgrade nanopref.")
        return cast(Family, family)
    if not (path / "config.json").exists() and any((path / part).is_dir() for part in ("llm", "encoder")):
        raise UserError(f"{path / _CARD} is missing. Restore it from a copy.")
    is_public = (path / "config.json").exists() and "vision_config" in read_json(path / "config.json")
    return "image-text" if is_public else "gpt"


def require_family(path: Path, *wanted: Family, if_plain: str | None = None) -> Family:
    """`if_plain` is the remedy for a GPT or a transformers model, where one can be a part of what is wanted."""
    if (family := family_of(path)) not in wanted:
        if family == "gpt" and if_plain:
            raise UserError(f"{path} holds no {' or '.join(wanted)} model. {if_plain}")
        raise UserError(f"{path} holds a model of the {family} family. Use it with {_TOOLS[family]}.")
    return family


def has_finished(run: Path) -> bool:
    summary = run / "summary.json"
    return (run / "model").exists() and summary.exists() and read_json(summary).get("status") in FINISHED

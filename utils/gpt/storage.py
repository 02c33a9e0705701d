"""Open a GPT from our folder, a transformers or peft folder, or a .pt file; and write our folder.

No form can run code when it is read.
"""

import pickle
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import funcy
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.folder import is_data_folder, processor_of_data
from ..data.processor import Processor
from ..errors import UserError
from ..files import check_format, checked, read_json, write_json
from ..layouts import layout_of
from ..model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHTS,
    StoredTensor,
    base_of,
    find_model,
    list_tensors,
    require_family,
    save_tensors,
    weight_files,
)
from ..nn.lora import Adapter, is_adapter_weight, stored_name
from ..text.tokenizer_files import load_tokenizer
from . import GPT, GPTConfig, csm, llama
from .legacy_settings import architecture_of

FORMAT = 1
_FORMS = {"llama": llama, "csm": csm}
_PEFT_PREFIX = "base_model.model."  # before a parameter's name in transformers
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+")  # that torch.compile and DDP put before a name
_TOKENIZERS = ("tokenizer_60k.json", "tokenizer.json")  # beside a .pt file that holds none
_OUR_NAMES = re.compile(
    r"(embeddings|heads)\.\w+\.weight|(depth\.)?((norm|in_proj)\.weight|layers\.\d+\.(self_attn|mlp|\w+_layernorm)\..+)"
)


@dataclass(frozen=True)
class StoredModel:
    """Reads one tensor at a time, so that no rank needs room for the whole model."""

    path: Path
    config: GPTConfig
    processor: Processor
    entries: dict[str, StoredTensor]
    adapter: Adapter | None = None
    base_model: str | None = None  # what the adapter was first put on

    def shape(self, name: str) -> tuple[int, ...] | None:
        """As `tensor` gives it: a vocabulary that was stored unpadded is padded here."""
        if name not in self.entries:
            return None
        shape, is_text_table = self.entries[name].shape, name in ("embeddings.text.weight", "heads.text.weight")
        if is_text_table and shape[0] == self.config.text_codebook_size:
            return (self.config.table_size("text"), *shape[1:])
        return shape

    def tensor(self, name: str) -> Tensor:
        tensor, shape = self.entries[name].read(), self.shape(name)
        return F.pad(tensor, (0, 0, 0, shape[0] - len(tensor))) if shape and shape != tensor.shape else tensor

    def merged(self) -> "StoredModel":
        """The same function with no adapter."""
        if not self.adapter:
            return self
        entries = {name: entry for name, entry in self.entries.items() if not is_adapter_weight(name)}
        for name in (name.replace(".lora_A", "") for name in self.entries if ".lora_A" in name):
            entries[name] = entries[name]._replace(read=partial(self.adapter.merge, self.tensor, name))
        return replace(self, entries=entries, adapter=None)


def open_model(path: Path) -> StoredModel:
    try:
        return _open_pt(path) if path.is_file() else _open_folder(path)
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"The model at {path} is damaged ({error!r}). Restore it from a copy.") from None


def transformers_form(config: GPTConfig, processor: Processor) -> Any:
    """The module that converts this model's config and weights for transformers."""
    return _FORMS[layout_of(config, processor).model_type or "llama"]


def _is_csm(path: Path) -> bool:
    return (path / "config.json").is_file() and read_json(path / "config.json").get("model_type") == "csm"


def _processor_of_model(path: Path) -> Processor:
    """Without its weights, which needn't have been downloaded."""
    if path.is_file() or _is_csm(path):
        return open_model(path).processor
    if weight_files(path) or not (path / ADAPTER_CONFIG).exists():
        return Processor.load(path)
    name = read_json(path / ADAPTER_CONFIG).get("base_model_name_or_path") or path.name
    try:
        base = find_model(name, f"{path / ADAPTER_CONFIG}: base_model_name_or_path", with_weights=False)
    except UserError:
        if not (path / "tokenizer.json").exists():
            raise
        base = path
    return _adapters_processor(path, Processor() if base.samefile(path) else _processor_of_model(base))


def write_model(
    folder: Path,
    weights: Mapping[str, Tensor],
    config: GPTConfig,
    processor: Processor,
    adapter: Adapter | None,
    base_model: str | None,
) -> None:
    """Fill an empty folder. An adapter lies beside the weights that it adapts."""
    write_json(folder / "config.json", {"format": FORMAT, **asdict(config)})
    processor.save(folder)
    named = funcy.walk_keys(stored_name, dict(weights))
    save_tensors({name: weight for name, weight in named.items() if not is_adapter_weight(name)}, folder / WEIGHTS)
    if adapter:
        form = transformers_form(config, processor)
        write_json(folder / ADAPTER_CONFIG, adapter.settings(base_model) | form.ADAPTER_SETTINGS)
        lora = {
            _PEFT_PREFIX + form.their_name(name): weight for name, weight in named.items() if is_adapter_weight(name)
        }
        save_tensors(lora, folder / ADAPTER_WEIGHTS)


def _open_folder(folder: Path) -> StoredModel:
    require_family(folder, "gpt")
    entries = {name: entry for file in weight_files(folder) for name, entry in list_tensors(file).items()}
    if not entries:
        model = open_model(base_of(folder))
        model = replace(model, path=folder, processor=_adapters_processor(folder, model.processor))
    elif "model_type" in (settings := read_json(folder / "config.json")):
        model = StoredModel(folder, *_FORMS.get(settings["model_type"], llama).import_model(folder, settings, entries))
    else:
        check_format(folder / "config.json", settings.pop("format", None), FORMAT)
        model = StoredModel(
            folder, checked(GPTConfig, settings, folder / "config.json"), Processor.load(folder), entries
        )
    if not (folder / ADAPTER_CONFIG).exists() and not (folder / ADAPTER_WEIGHTS).exists():
        return model
    family = transformers_form(model.config, model.processor)
    listed = list_tensors(folder / ADAPTER_WEIGHTS)
    adapter = {family.our_name(name.removeprefix(_PEFT_PREFIX)): entry for name, entry in listed.items()}
    of_codec = [name for name in adapter if name.startswith("codec_model.")]
    if not any(adapter[name].read().any() for name in of_codec if ".lora_B" in name):  # no gradient gets there
        adapter = funcy.omit(adapter, of_codec)
    base_model = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    base = model.merged().entries
    matrices = (family.their_name(name) for name, entry in base.items() if len(entry.shape) == 2)
    lora = Adapter.read(folder, (name.removesuffix(".weight") for name in matrices))
    if {name: entry.shape for name, entry in adapter.items()} != lora.shapes({n: e.shape for n, e in base.items()}):
        raise UserError(
            f"{folder / ADAPTER_WEIGHTS} doesn't fit its base model and {ADAPTER_CONFIG}. Check "
            "base_model_name_or_path, r and target_modules there, or merge it in peft."
        )
    return replace(model, entries=base | adapter, adapter=lora, base_model=base_model)


def _adapters_processor(folder: Path, base: Processor) -> Processor:
    """What an adapter's folder holds of a tokenizer and a template comes before its base's."""
    if base.tokenizer is None and not (folder / "tokenizer.json").exists():
        return base
    has_its_own = any(folder.glob("tokenizer*.json")) or any(folder.glob("chat_template.jinja"))
    return replace(base, tokenizer=load_tokenizer(folder, base.tokenizer)) if has_its_own else base


def _open_pt(path: Path) -> StoredModel:
    remedy = "docs/formats.md gives the parameter names and special ids to convert it to"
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
    weights = {_WRAPPERS.sub("", name): tensor for name, tensor in stored["model"].items()}
    unknown = [name for name in weights if not _OUR_NAMES.fullmatch(name)]
    listed = f", with unknown parameters: {', '.join(unknown[:6])} ({len(unknown)} in all)" if unknown else ""
    foreign = f"It is from another code base{listed}; {remedy}."
    config = checked(GPTConfig, architecture_of(stored["model_args"], weights), path, foreign)
    if unknown:
        raise UserError(f"{path} can't be loaded. {foreign}")
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in stored.get("files", {}).items():
            (Path(scratch) / Path(name).name).write_bytes(content)
        processor = Processor.load(Path(scratch), as_stored=True)
    if "files" not in stored and (file := next(filter(Path.exists, map(path.with_name, _TOKENIZERS)), None)):
        processor = Processor(load_tokenizer(file, as_stored=True))
    for name in {"embeddings.text.weight", "heads.text.weight"} & weights.keys():
        weights[name] = weights[name][: config.table_size("text")]  # theirs may have rows for a pad token
    entries = {name: StoredTensor(tuple(tensor.shape), tensor.detach) for name, tensor in weights.items()}
    return StoredModel(path, config, processor, entries)


def new_parameters(model: GPT, stored: StoredModel | None, strict: bool, say: Callable[[str], None]) -> set[str]:
    """Those that the preloaded model can't fill. A new adapter's aren't among them, since it changes no output."""
    shapes = {stored_name(name): tuple(parameter.shape) for name, parameter in model.named_parameters()}
    if not stored or not stored.adapter:
        shapes = {name: shape for name, shape in shapes.items() if not is_adapter_weight(name)}
    if not stored:
        return set(shapes)
    new = {name for name, shape in shapes.items() if stored.shape(name) != shape}
    unused = {name for name in stored.entries if shapes.get(name) != stored.shape(name)}
    # The streams may differ by design: a text model starts an audio model, or use_text_loss has changed.
    inputs = {*model.config.input_streams} ^ {*stored.config.input_streams}
    outputs = {*model.config.scored_streams} ^ {*stored.config.scored_streams}
    expected = {f"embeddings.{stream}.weight" for stream in inputs} | {f"heads.{stream}.weight" for stream in outputs}
    if not stored.config.audio_streams:
        expected |= {name for name in new if name.startswith("depth.")}
    if strict and (misfits := sorted((new | unused) - expected)):
        raise UserError(
            f"The weights in {stored.path} don't match its config: {', '.join(misfits[:8])} ({len(misfits)} in all) "
            "are missing, extra or of another shape. Restore them, or add --preload_strict=False."
        )
    for names, fate in ((new, "newly initialised"), (unused, "skipped from the preloaded model")):
        if names:
            say(f"{fate}: {', '.join(sorted(names))}")
    return new


def open_whole_model(path: Path) -> StoredModel:
    """With any adapter merged in, and with every weight that its config calls for."""
    stored = open_model(path).merged()
    with torch.device("meta"):
        new_parameters(GPT(stored.config), stored, strict=True, say=print)
    return stored


def place_of(name: str, setting: str) -> Path:
    return Path(name) if is_data_folder(Path(name)) else find_model(name, setting, with_weights=False)


def processor_like(name: str | None, setting: str = "like") -> Processor:
    """Of the model or the data folder that a setting names."""
    if name is None:
        return Processor()
    path = place_of(name, setting)
    if _is_csm(path):  # whose codec is among its weights
        path = find_model(name, setting)
    processor = processor_of_data(path) if is_data_folder(path) else _processor_of_model(path)
    if processor.tokenizer is None:
        raise UserError(f"{setting}={name} has no tokenizer. Give the data folder that it was trained on.")
    return processor

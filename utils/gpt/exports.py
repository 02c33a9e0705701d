"""Write a stored model in the forms that other tools read."""

import json
import tempfile
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import funcy
import torch
from torch import Tensor

from model import GPTConfig
from utils.data.processor import Processor
from utils.errors import UserError
from utils.files import is_ours, write_json
from utils.gpt import csm, llama
from utils.gpt.model_card import MARK, model_card
from utils.gpt.storage import FORMAT
from utils.hub import is_hub_id
from utils.nn.model_files import WEIGHTS, save_tensors

_PT_MARK = rb"\APK.{0,160}format.*model_args.*files"  # its keys, which lie uncompressed at its start
_PATH_KEYS = ("name_or_path", "_name_or_path", "tokenizer_file", "special_tokens_map_file", "vocab_file")
_EXPORTED_FILES = {
    WEIGHTS,
    "README.md",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "speech_format.json",
    "codec.json",
    "codec.safetensors",
}


def holds_only_an_export(path: Path) -> bool:
    """Whether replacing `path` would lose nothing that we didn't write."""
    if path.is_file():
        return zipfile.is_zipfile(path) and is_ours(path, _PT_MARK)
    return is_ours(path / "README.md", MARK.encode()) and {file.name for file in path.iterdir()} <= _EXPORTED_FILES


def write_pt(path: Path, weights: dict[str, Tensor], config: GPTConfig, processor: Processor) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        processor.save(Path(scratch))
        _drop_local_paths(Path(scratch))
        files = {file.name: file.read_bytes() for file in sorted(Path(scratch).iterdir())}
    with path.open("wb") as file:
        torch.save({"format": FORMAT, "model": weights, "model_args": asdict(config), "files": files}, file)


def write_transformers(
    folder: Path, weights: dict[str, Tensor], config: GPTConfig, processor: Processor, source: Path
) -> None:
    folder.mkdir()
    settings, exported = (csm.export_model if config.turn_ids else _export_llama)(folder, weights, config, processor)
    dtype = str(weights["norm.weight"].dtype).removeprefix("torch.")
    write_json(folder / "config.json", settings | {"dtype": dtype, "torch_dtype": dtype})
    _drop_local_paths(folder)
    save_tensors(exported, folder / WEIGHTS)
    card = model_card(settings["architectures"][0], source, is_speech=bool(processor.speech_format))
    (folder / "README.md").write_text(card, encoding="utf-8")


def _drop_local_paths(folder: Path) -> None:
    """Libraries note where they found a tokenizer or a codec. An export holds those itself."""

    def cleaned(entries: dict[str, Any]) -> dict[str, Any]:
        is_local = isinstance(entries.get("codec"), str) and not is_hub_id(entries["codec"])
        return funcy.omit(entries, _PATH_KEYS) | ({"codec": Path(entries["codec"]).name} if is_local else {})

    for name in ("config.json", "tokenizer_config.json", "codec.json", "speech_format.json"):
        if (folder / name).exists():
            write_json(folder / name, json.loads((folder / name).read_bytes(), object_hook=cleaned))


def _export_llama(
    folder: Path, weights: dict[str, Tensor], config: GPTConfig, processor: Processor
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Write the processor's files, and return the config and the weights."""
    if config.embed_scale_factor != 1:  # transformers has no such factor, so it goes into the embedding
        embedding = weights["embeddings.text.weight"]
        weights = (
            {"heads.text.weight": embedding}
            | weights
            | {"embeddings.text.weight": embedding * config.embed_scale_factor}
        )
        config = replace(config, tie_word_embeddings=False)
    settings = llama.export_config(config)
    tokenizer = processor.tokenizer
    if tokenizer is None:
        raise UserError("This model has no tokenizer, which transformers needs. Export it with --format=pt.")
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.end_id, "pad_token_id": None}
    tokenizer.settings["chat_template"] = tokenizer.template_source
    (processor if processor.flattened else tokenizer).save(folder)
    generation = ids | {"pad_token_id": tokenizer.end_id} | tokenizer.generation | {"eos_token_id": processor.ends}
    write_json(folder / "generation_config.json", generation)
    unpadded = {
        name: w[: config.text_codebook_size] if name.endswith(".text.weight") else w for name, w in weights.items()
    }
    return settings | ids, funcy.walk_keys(llama.their_name, unpadded)

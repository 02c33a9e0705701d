"""Write a stored model in the forms that other tools read."""

import json
import pickle
import re
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import funcy
import torch
from torch import Tensor

from ..data.processor import Processor
from ..files import read_json, write_json
from ..hub import is_hub_id
from ..model_files import WEIGHTS, save_tensors
from ..resuming import migrated
from . import GPTConfig
from .storage import FORMAT, transformers_form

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
_MARK = "<!-- exported by nanopref -->"
_OF_ANY_RUN = (
    "optimizer|lora_.*|freeze|max_iters|epochs|.*_lr|learning_rate|warmup_iters|lr_decay_iters|beta[12]|weight_decay"
    "|grad_clip|batch_size|gradient_accumulation_steps|block_size|dropout|dtype|seed|weights_multiplier"
)
_OF_PAIRS = "dpo_beta|logp_reduction"
_OF_DPO = f"{_OF_PAIRS}|loss_type|simpo_gamma|label_smoothing|sft_loss_scale|loss_clip_threshold"
_OF_ONLINE_RUNS = "objective|num_samples|temperature|max_new_tokens|kl_beta|num_iterations"
_METHODS = {"sigmoid": "DPO", "ipo": "IPO", "simpo": "SimPO", "orpo": "ORPO", "grpo": "GRPO", "diffro": "DiffRO"}


def holds_only_an_export(path: Path) -> bool:
    """Whether replacing `path` would lose nothing that we didn't write."""
    if path.is_file():
        with suppress(pickle.UnpicklingError, RuntimeError, OSError, AttributeError):
            return torch.load(path, "cpu", weights_only=True, mmap=True).keys() >= {"format", "model_args", "files"}
        return False
    has_our_card = (path / "README.md").is_file() and _MARK.encode() in (path / "README.md").read_bytes()
    return has_our_card and {file.name for file in path.iterdir()} <= _EXPORTED_FILES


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
    settings, exported = transformers_form(config, processor).export_model(folder, weights, config, processor)
    dtype = str(weights["norm.weight"].dtype).removeprefix("torch.")
    write_json(folder / "config.json", settings | {"dtype": dtype, "torch_dtype": dtype})
    _drop_local_paths(folder)
    save_tensors(exported, folder / WEIGHTS)
    card = _model_card(settings["architectures"][0], source, is_speech=bool(processor.codec))
    (folder / "README.md").write_text(card, encoding="utf-8")


def _drop_local_paths(folder: Path) -> None:
    """Libraries note where they found a tokenizer or a codec. An export holds those itself."""

    def cleaned(entries: dict[str, Any]) -> dict[str, Any]:
        is_local = isinstance(entries.get("codec"), str) and not is_hub_id(entries["codec"])
        return funcy.omit(entries, _PATH_KEYS) | ({"codec": Path(entries["codec"]).name} if is_local else {})

    for name in ("config.json", "tokenizer_config.json", "codec.json", "speech_format.json"):
        if (folder / name).exists():
            write_json(folder / name, json.loads((folder / name).read_bytes(), object_hook=cleaned))


def _model_card(architecture: str, source: Path, is_speech: bool) -> str:
    """It may be published, so it names no local path."""
    task = "text-to-speech" if is_speech else "text-generation"
    lines = ["---", "library_name: transformers", f"pipeline_tag: {task}", "tags: [nanopref]", "---", _MARK]
    lines += ["", "# Model card", "", f"A `{architecture}`, exported by nanopref. Any LoRA adapter is merged in."]
    run = source.parent
    is_of_a_run = source.name in ("model", "best") and (run / "config.json").exists()
    if is_of_a_run and "run" in (stored := read_json(run / "config.json")):
        trainer = migrated(stored["run"]["identity"])["trainer"]
        method, own_names = _method(trainer, stored)
        is_shown = re.compile(f"{_OF_ANY_RUN}|{own_names}").fullmatch
        settings = {name: value for name, value in stored.items() if is_shown(name) and value is not None}
        if "revision" in (start := stored["run"]["started_from"] or {}):  # so it is on the hub
            settings |= {"preload_checkpoint": start["checkpoint"], "revision": start["revision"]}
        lines += ["", f"Its last training was {method}.", *_section(f"Settings of {trainer}", settings)]
        if (run / "summary.json").exists():
            heading = "How the run ended" + (" (these weights are those of best_iter)" if source.name == "best" else "")
            summary = read_json(run / "summary.json").items()
            figures = {key: value for key, value in summary if key == "status" or isinstance(value, int | float)}
            lines += _section(heading, {_without_folders(key): value for key, value in figures.items()})
    return "\n".join(lines) + "\n"


def _method(trainer: str, settings: dict[str, Any]) -> tuple[str, str]:
    """In words; and a pattern for the settings that it read."""
    if trainer == "train_dpo.py":
        loss = settings["loss_type"]
        return f"{_METHODS.get(loss, f'the {loss} loss')} on preference pairs", _OF_DPO
    if trainer != "train_grpo.py":
        return "by next-token prediction", "z_loss_scale"
    objective = settings["objective"]
    names = f"{_OF_ONLINE_RUNS}|{_OF_PAIRS}" if objective in ("ipo", "sigmoid") else _OF_ONLINE_RUNS
    return f"{_METHODS.get(objective, 'SFT')}, online, from a reward", names


def _without_folders(metric: str) -> str:
    """A reward's metric is named by its file or model."""
    return re.sub(r"(?<=/reward/).*/", "", metric)


def _section(heading: str, values: dict[str, Any]) -> list[str]:
    """As an indented block of JSON, in which no value can turn into markup."""
    return ["", f"## {heading}", "", *(f"    {line}" for line in json.dumps(values, indent=2).splitlines())]

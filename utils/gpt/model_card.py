"""The README of an export. It may be published, so it names no local path."""

import json
import re
from pathlib import Path
from typing import Any

from utils.files import read_json
from utils.identity import migrated

MARK = "<!-- exported by nanopref -->"
_OF_ANY_RUN = (
    "optimizer|lora_.*|freeze|max_iters|epochs|.*_lr|learning_rate|warmup_iters|lr_decay_iters|beta[12]|weight_decay"
    "|grad_clip|batch_size|gradient_accumulation_steps|block_size|dropout|dtype|seed|weights_multiplier"
)
_OF_PAIRS = "dpo_beta|logp_reduction"
_OF_DPO = f"{_OF_PAIRS}|loss_type|simpo_gamma|label_smoothing|sft_loss_scale|loss_clip_threshold"
_OF_ONLINE_RUNS = "objective|num_samples|temperature|max_new_tokens|kl_beta|num_iterations"
_METHODS = {"sigmoid": "DPO", "ipo": "IPO", "simpo": "SimPO", "orpo": "ORPO", "grpo": "GRPO", "diffro": "DiffRO"}


def model_card(architecture: str, source: Path, is_speech: bool) -> str:
    task = "text-to-speech" if is_speech else "text-generation"
    lines = ["---", "library_name: transformers", f"pipeline_tag: {task}", "tags: [nanopref]", "---", MARK]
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

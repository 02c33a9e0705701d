"""Write a model for other tools: a folder that transformers loads, or one .pt file. An adapter is merged in.

$ python export.py --checkpoint=out/smollm_sigmoid_beta0.1 --out_dir=out/exported
$ python export.py --checkpoint=out/pretrain --out_dir=out/exported --format=pt
"""

import json
import pickle
import re
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from configurator import configure

import funcy
import torch
from filelock import FileLock
from torch import Tensor

from utils.errors import UserError, exit_on_user_error
from utils.files import atomic, read_json, refuse_to_replace, write_json
from utils.gpt.storage import FORMAT, StoredModel, open_whole_model, transformers_form
from utils.hub import is_hub_id
from utils.model_files import WEIGHTS, find_model, save_tensors
from utils.nn.layers import rounded
from utils.resuming import migrated

# export
checkpoint: str | None = None  # a run or model folder, a .pt file, or a hub id
out_dir: str = "out/exported"  # the folder to write; a .pt goes into it as model.pt, unless this ends in .pt
format: Literal["transformers", "pt"] | None = None  # None: pt if out_dir ends in .pt, and else transformers
dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the weights; auto is float32
overwrite: bool = False  # replace an earlier export

config = configure(globals())
_DTYPE = "float32" if dtype == "auto" else dtype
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


@exit_on_user_error()
def main() -> None:
    if checkpoint is None:
        raise UserError("Name the model to export: --checkpoint=out/pretrain.")
    if format == "transformers" and out_dir.endswith(".pt"):
        raise UserError(f"format=transformers writes a folder, and out_dir={out_dir} names a .pt file. Change either.")
    stored = open_whole_model(find_model(checkpoint, "checkpoint"))
    target = Path(out_dir)
    is_pt = format == "pt" or (format is None and target.suffix == ".pt")
    if is_pt and target.suffix != ".pt":
        target /= "model.pt"
    target.parent.mkdir(parents=True, exist_ok=True)
    place = target.resolve()
    lock = place.with_name(f".{place.name}.lock")
    with FileLock(lock), ExitStack() as cleanup:  # a second export waits, and then finds this one
        cleanup.callback(lock.unlink, missing_ok=True)
        _check_target(target, stored.path)
        weights = {name: rounded(stored.tensor(name), getattr(torch, _DTYPE)) for name in stored.entries}
        with atomic(place) as draft:
            if is_pt:
                _write_pt(draft, weights, stored)
            else:
                _write_transformers(draft, weights, stored)
    print(f"wrote {target}")


def _check_target(target: Path, source: Path) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if target.resolve() == source.resolve() or not _holds_only_an_export(target):
        refuse_to_replace([target])
    if not overwrite:
        raise UserError(f"{target} holds an earlier export. Choose another out_dir, or add --overwrite=True.")


def _holds_only_an_export(path: Path) -> bool:
    """Whether replacing `path` would lose nothing that we didn't write."""
    if path.is_file():
        with suppress(pickle.UnpicklingError, RuntimeError, OSError, AttributeError):
            return torch.load(path, "cpu", weights_only=True, mmap=True).keys() >= {"format", "model_args", "files"}
        return False
    has_our_card = (path / "README.md").is_file() and _MARK.encode() in (path / "README.md").read_bytes()
    return has_our_card and {file.name for file in path.iterdir()} <= _EXPORTED_FILES


def _write_pt(path: Path, weights: dict[str, Tensor], stored: StoredModel) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stored.processor.save(Path(scratch))
        _drop_local_paths(Path(scratch))
        files = {file.name: file.read_bytes() for file in sorted(Path(scratch).iterdir())}
    with path.open("wb") as file:
        torch.save({"format": FORMAT, "model": weights, "model_args": asdict(stored.config), "files": files}, file)


def _write_transformers(folder: Path, weights: dict[str, Tensor], stored: StoredModel) -> None:
    folder.mkdir()
    form = transformers_form(stored.config, stored.processor)
    settings, exported = form.export_model(folder, weights, stored.config, stored.processor)
    write_json(folder / "config.json", settings | {"dtype": _DTYPE, "torch_dtype": _DTYPE})
    _drop_local_paths(folder)
    save_tensors(exported, folder / WEIGHTS)
    card = _model_card(settings["architectures"][0], stored.path, is_speech=bool(stored.processor.codec))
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


if __name__ == "__main__":
    main()

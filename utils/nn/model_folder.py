"""A model on disk: weights, architecture, tokenizer and codec in one folder, none of which can run code."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from torch import Tensor

from utils.data.coding import Coding
from utils.errors import UserError
from utils.files import atomic, fingerprint, hash_file, read_json, require_space, write_json
from utils.nn.architecture import GPTConfig

_FORMAT = 1
_WEIGHTS = "model.safetensors"


def find_model(name: str, setting: str) -> Path:
    """The model folder that a user means: that folder, or the `model/` of that run."""
    path = Path(name).expanduser()
    for folder in (path, path / "model"):
        if (folder / _WEIGHTS).is_file():
            return folder
    if (path / "best" / _WEIGHTS).is_file():
        raise UserError(f"The run in {path} hasn't finished. Finish it, or use --{setting}={path / 'best'}.")
    raise UserError(
        f"{setting}={name} holds no model. Correct the path, or make one with: "
        f"python train_pretrain.py config/pretrain_base.py --out_dir={name}"
    )


def hash_weights(folder: Path) -> str:
    return fingerprint([hash_file(file) for file in sorted(folder.glob("*.safetensors")) if file.stem != "codec"])


class StoredModel:
    """Reads one tensor at a time, so that no rank needs room for the whole model."""

    def __init__(self, folder: Path, weights_fingerprint: str) -> None:
        self.folder, self.weights_fingerprint = folder, weights_fingerprint
        settings = read_json(folder / "config.json", _FORMAT)
        try:
            self.config = GPTConfig(**{name: value for name, value in settings.items() if name != "format"})
            with safe_open(folder / _WEIGHTS, "pt") as file:
                self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except (TypeError, SafetensorError) as error:
            raise UserError(f"The model in {folder} is damaged ({error}). Restore it from a copy.") from None
        self.coding = Coding.load(folder)

    def tensor(self, name: str) -> Tensor:
        with safe_open(self.folder / _WEIGHTS, "pt") as file:  # closing it lets go of the mapped pages
            return file.get_tensor(name)


def write_model(folder: Path, config: GPTConfig, coding: Coding, weights: Mapping[str, Tensor]) -> None:
    """Fill an empty folder."""
    write_json(folder / "config.json", {"format": _FORMAT, **asdict(config)})
    coding.save(folder)
    try:
        # Just one metadata key: several are written in random order, and equal weights should give equal bytes.
        safetensors.torch.save_file(dict(weights), folder / _WEIGHTS, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"Can't write {folder / _WEIGHTS}: {error}. Free some space, and run again.") from None
    shutil.copymode(folder / "config.json", folder / _WEIGHTS)  # safetensors makes it private to its owner


def copy_to_node(folder: Path, local_dir: Path, weights_fingerprint: str) -> Path:
    """Copy a model to this node's disk, unless an earlier run has."""
    files = sorted(file for file in folder.iterdir() if file.is_file())
    small = [hash_file(file) for file in files if file.suffix != ".safetensors" or file.stem == "codec"]
    copy = local_dir / f"model-{fingerprint([weights_fingerprint, small])}"
    local_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(local_dir / f".{copy.name}.lock"):
        if not copy.exists():
            require_space(local_dir, sum(map(os.path.getsize, files)), "local_cache_dir")
            with atomic(copy) as draft:
                draft.mkdir()
                for file in files:
                    shutil.copyfile(file, draft / file.name)
            print(f"copied {folder} to {copy}", flush=True)
        elif hash_weights(copy) != weights_fingerprint:
            raise UserError(f"{copy} has changed since it was copied. Delete it, and run again.")
    return copy

"""Write a model folder: weights, architecture, tokenizer and codec, with all that it needs to be used alone."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import funcy
import safetensors.torch
from filelock import FileLock
from safetensors import SafetensorError
from torch import Tensor

from utils.data.coding import Coding
from utils.errors import UserError
from utils.files import atomic, fingerprint, hash_file, require_space, write_json
from utils.nn.architecture import GPTConfig
from utils.nn.lora import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, Adapter, is_adapter_weight, stored_name
from utils.nn.stored_model import FORMAT, WEIGHTS, hash_weights


def write_model(
    folder: Path,
    weights: Mapping[str, Tensor],
    config: GPTConfig,
    coding: Coding,
    adapter: Adapter | None,
    base_model: str | None,
) -> None:
    """Fill an empty folder. An adapter lies beside the weights that it adapts."""
    write_json(folder / "config.json", {"format": FORMAT, **asdict(config)})
    coding.save(folder)
    named = funcy.walk_keys(stored_name, dict(weights))
    save_tensors({name: weight for name, weight in named.items() if not is_adapter_weight(name)}, folder / WEIGHTS)
    if adapter:
        write_json(folder / ADAPTER_CONFIG, adapter.settings(base_model))
        lora = {ADAPTER_PREFIX + name: weight for name, weight in named.items() if is_adapter_weight(name)}
        save_tensors(lora, folder / ADAPTER_WEIGHTS)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        # Just one metadata key: several are written in random order, and equal weights should give equal bytes.
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"Can't write {path}: {error}. Free some space, and run again.") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private to its owner


def copy_to_node(path: Path, local_dir: Path, weights_fingerprint: str) -> Path:
    """Copy a model's folder or file to this node's disk, unless an earlier run has."""
    files = [path] if path.is_file() else sorted(file for file in path.iterdir() if file.is_file())
    small = [hash_file(file) for file in files if file.suffix == ".json" or file.name.startswith("codec")]
    folder = local_dir / f"model-{fingerprint([weights_fingerprint, small, [file.name for file in files]])}"
    copy = folder / path.name if path.is_file() else folder
    local_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(local_dir / f".{folder.name}.lock"):
        if not folder.exists():
            require_space(local_dir, sum(map(os.path.getsize, files)), "local_cache_dir")
            with atomic(folder) as draft:
                draft.mkdir()
                for file in files:
                    shutil.copyfile(file, draft / file.name)
            print(f"copied {path} to {folder}", flush=True)
        elif hash_weights(copy) != weights_fingerprint:
            raise UserError(f"{folder} has changed since it was copied. Delete it, and run again.")
    return copy

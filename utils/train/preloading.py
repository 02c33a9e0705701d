"""The model that a run starts from. The run keeps its own copy, so it outlives what `preload_checkpoint` names."""

import filecmp
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from .. import hub
from ..errors import UserError
from ..files import atomic, fingerprint, hash_file, require_space
from ..model_files import find_model, has_card, hash_weights
from .folder import PRELOADED, RunFolder
from .ranks import Ranks

_WEIGHT_SUFFIXES = (".safetensors", ".pt")
_SETTING_SUFFIXES = (".json", ".jinja", ".txt", ".model")


@dataclass(frozen=True)
class Preloaded:
    """The model that a run starts from."""

    path: Path
    record: dict[str, Any]  # `started_from`, in the run's files
    keep: Callable[[Path], None] | None = None  # makes the run's own copy, at a given path


def find_preloaded(
    ranks: Ranks, *, preload_checkpoint: str | None, out_dir: str, overwrite: bool, preload_optimizer: bool
) -> Preloaded | None:
    """Call this before anything is fetched from the hub, whose revisions it pins for a run that goes on."""
    name, folder = preload_checkpoint, Path(out_dir)
    run = ranks.on_main(partial(RunFolder(folder).kept_run, overwrite))
    hub.revisions.clear()
    hub.revisions.update(run.hub_revisions if run else {})
    if not name:
        return None
    earlier, kept = (run.started_from if run else None) or {}, own_copy(folder)
    if kept and earlier.get("checkpoint") == name and (fate := ranks.on_main(partial(_fate, name, earlier, kept))):
        ranks.say(f"note: {name} {fate}, so this run goes on from its own copy of that model, {kept}")
        return Preloaded(kept, earlier)
    path = ranks.on_each_node(partial(find_model, name, "preload_checkpoint"))  # a node may have its own hub cache
    if folder.resolve() in (path.resolve(), path.resolve().parent):
        raise UserError(f"out_dir={out_dir} holds the model that this run starts from. Use a new out_dir.")
    record = {"checkpoint": name, "run_id": ranks.on_main(partial(_run_id, path)), "with_optimizer": preload_optimizer}
    if hub.is_hub_id(name):
        return Preloaded(path, record | {"revision": path.name})
    return Preloaded(path, record, keep=partial(_keep, path))


def own_copy(out_dir: Path) -> Path | None:
    folder = out_dir / PRELOADED
    return next(folder.glob("*.pt"), folder) if folder.exists() else None


def _fate(name: str, started_from: dict[str, str], kept: Path) -> str | None:
    """What has become of a run's starting model, if its copy is to be used. Another model in its place is refused."""
    try:
        path = find_model(name, "preload_checkpoint")
    except UserError:
        return "is gone"
    is_same_run = started_from["run_id"] is not None and started_from["run_id"] == _run_id(path)
    names = [str(file.relative_to(kept)) for file in kept.rglob("*") if file.is_file()]
    return "has been trained further" if is_same_run and filecmp.cmpfiles(path, kept, names)[1] else None


def _run_id(model: Path) -> str | None:
    run = RunFolder(model.parent).saved_run() if model.name in ("model", "best") else None
    return run.id if run else None


def _files_of(model: Path) -> dict[str, Path]:
    """By their names within a copy. A transformers folder may also hold a trainer's checkpoints, which are left."""
    if model.is_file():
        return {model.with_suffix(".pt").name: model}
    files = sorted(model.rglob("*") if has_card(model) else model.iterdir())
    suffixes = (".safetensors", *_SETTING_SUFFIXES)
    return {str(file.relative_to(model)): file for file in files if file.suffix in suffixes}


def _keep(model: Path, target: Path) -> None:
    """Weights are hard links where the disk allows, and then take no space: we never write a file in place."""
    if not model.exists():
        print(f"warning: {model} has gone since this run read it. Put it back before you resume.", flush=True)
        return
    with atomic(target) as draft:
        for name, file in _files_of(model).items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if file.suffix in _WEIGHT_SUFFIXES:
                with suppress(OSError):  # another disk, or one with no links
                    os.link(file.resolve(), draft / name)
            if not (draft / name).exists():
                shutil.copy2(file, draft / name)


def copy_to_node(path: Path, local_dir: Path, weights_fingerprint: str) -> Path:
    """Copy a model's folder or file to this node's disk, unless an earlier run has."""
    files = _files_of(path)
    small = [hash_file(file) for file in files.values() if file.suffix == ".json" or file.name.startswith("codec")]
    folder = local_dir / f"model-{fingerprint([weights_fingerprint, small, list(files)])}"
    copy = folder / next(iter(files)) if path.is_file() else folder
    local_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(local_dir / f".{folder.name}.lock"):
        if not folder.exists():
            require_space(local_dir, sum(map(os.path.getsize, files.values())), "local_cache_dir")
            with atomic(folder) as draft:
                draft.mkdir()
                for name, file in files.items():
                    shutil.copyfile(file, draft / name)
            print(f"copied {path} to {folder}", flush=True)
        elif hash_weights(copy) != weights_fingerprint:
            raise UserError(f"{folder} has changed since it was copied. Delete it, and run again.")
    return copy

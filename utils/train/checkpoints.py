"""Checkpoints that are whole or absent, verified before use, and loadable on any layout of ranks."""

import os
import pickle
import re
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import funcy
import torch
import torch.distributed.checkpoint as dcp

from ..errors import UserError
from ..files import check_format, checked, draft_of, fingerprint, hash_file, publish, read_json, remove, write_json
from .folder import saved_steps
from .ranks import Ranks

_SPIKE_GRACE_STEPS = 300  # after the warm-up
_FAST, _SLOW = 0.9, 0.99
_STEPS_TO_DOUBLE_SCALE = 200
_FORMAT = 1
_STATE = "state.json"
_METADATA_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata:((Tensor|Chunk)StorageMetadata|Metadata(Index)?|TensorProperties"
    r"|StorageMeta|_MEM_FORMAT_ENCODING)|filesystem:_StorageInfo)|torch:(Size|float32)"
    r"|torch\.serialization:_get_layout|pathlib(\._local)?:PosixPath"
)


@dataclass
class Progress:
    """All that a checkpoint holds besides tensors. The data position and the random state follow from these counts."""

    iter: int = 0  # steps made
    n_tokens: int = 0
    n_cropped_tokens: int = 0
    best_loss: float | None = None
    best_iter: int | None = None
    n_judging_rows: int | None = None  # on which best_loss was measured
    gain_loss: float | None = None  # the last full validation loss that early stopping took for a gain
    gain_epoch: int = 0
    # Losses are sums, so this starts far below GradScaler's value, and is folded into the step's one division.
    loss_scale: float = 256.0
    n_finite_in_a_row: int = 0
    n_skipped_in_a_row: int = 0
    n_skipped: int = 0
    fast_loss: float | None = None
    slow_loss: float | None = None
    best_slow_loss: float | None = None
    rollbacks: list[list[int]] = field(default_factory=list)  # each: from, to

    @property
    def data_step(self) -> int:
        """Each rollback skips the data of the steps that it undid."""
        return self.iter + sum(start - end for start, end in self.rollbacks)

    @property
    def lr_factor(self) -> float:
        return 0.5 ** len(self.rollbacks)

    def count_step(self, is_finite: bool) -> None:
        self.n_finite_in_a_row = self.n_finite_in_a_row + 1 if is_finite else 0
        self.n_skipped_in_a_row = 0 if is_finite else self.n_skipped_in_a_row + 1
        self.n_skipped += not is_finite
        if not is_finite:
            self.loss_scale /= 2
        elif self.n_finite_in_a_row % _STEPS_TO_DOUBLE_SCALE == 0:
            self.loss_scale = min(2 * self.loss_scale, 65_536.0)

    def is_spike(self, loss: float, factor: float, warmup_iters: int) -> bool:
        """Add a step's loss to the moving averages, and say whether the fast one has jumped."""
        self.fast_loss = loss if self.fast_loss is None else _FAST * self.fast_loss + (1 - _FAST) * loss
        self.slow_loss = loss if self.slow_loss is None else _SLOW * self.slow_loss + (1 - _SLOW) * loss
        self.best_slow_loss = min(self.slow_loss, self.best_slow_loss or self.slow_loss)
        return self.iter >= warmup_iters + _SPIKE_GRACE_STEPS and self.fast_loss > factor * self.best_slow_loss


@dataclass
class Checkpoints:
    """When a run saves, which checkpoints it keeps, and how it goes back to one. Every rank must do those together."""

    folder: Path
    ranks: Ranks
    tensors: dict[str, Any]  # live ones
    _: KW_ONLY
    save_interval: int
    step_save_iters: int
    save_minutes: float | None
    keep_checkpoints: int
    spike_factor: float | None
    max_rollbacks: int
    _saved_step: int | None = None
    _saved_at: float = field(default_factory=time.monotonic)

    def is_scheduled(self, step: int) -> bool:
        return step == 0 or any(n and step % n == 0 for n in (self.save_interval, self.step_save_iters))

    def is_overdue(self) -> bool:
        return self.save_minutes is not None and time.monotonic() - self._saved_at > 60 * self.save_minutes

    def save(self, progress: Progress) -> None:
        step, path = progress.iter, _path(self.folder, progress.iter)
        if step == self._saved_step:  # its tensors are there already
            self.ranks.on_main(partial(_update_progress, path, progress))
        else:
            is_permanent = bool(step and self.step_save_iters and step % self.step_save_iters == 0)
            write_checkpoint(self.folder, self.tensors, progress, is_permanent, self.ranks)
        self.ranks.on_main(self._delete_old)
        self._saved_step, self._saved_at = step, time.monotonic()

    def restore(self, steps: list[int] | None = None, set_aside: bool = True) -> Progress:
        steps = steps or self.ranks.on_main(partial(saved_steps, self.folder))
        progress = load_newest(self.folder, steps, self.tensors, self.ranks, set_aside)
        self._saved_step = progress.iter
        return progress

    def roll_back(self, spiked: Progress) -> Progress:
        """Only checkpoints scheduled by step count: those by clock or signal differ from one run to the next."""
        if len(spiked.rollbacks) >= self.max_rollbacks:
            raise UserError(
                f"The loss spiked at step {spiked.iter - 1}, after {len(spiked.rollbacks)} rollbacks. Raise "
                "max_rollbacks to go on, or start a run with a lower learning_rate."
            )
        restored = self.restore(self.ranks.on_main(self._scheduled_steps))
        rollbacks = [*spiked.rollbacks, [spiked.iter, restored.iter]]
        progress = replace(restored, rollbacks=rollbacks, best_loss=spiked.best_loss, best_iter=spiked.best_iter)
        self.ranks.on_main(partial(self._delete_after, restored.iter))
        self.save(progress)
        return progress

    def _scheduled_steps(self) -> list[int]:
        return [step for step in saved_steps(self.folder) if self.is_scheduled(step)]

    def _delete_old(self) -> None:
        """All but the newest `keep_checkpoints`, the permanent ones, and the one that a spike would go back to."""
        protected = max(self._scheduled_steps(), default=None) if self.spike_factor else None
        for step in saved_steps(self.folder)[: -self.keep_checkpoints]:
            state = _read_state(_path(self.folder, step))
            if step != protected and state and not state["permanent"]:
                _delete(_path(self.folder, step))

    def _delete_after(self, last_kept: int) -> None:
        for step in saved_steps(self.folder):
            if step > last_kept:
                _delete(_path(self.folder, step))


def write_checkpoint(folder: Path, tensors: dict[str, Any], progress: Progress, permanent: bool, ranks: Ranks) -> None:
    path = _path(folder, progress.iter)
    draft = draft_of(path)

    def start() -> None:
        for leftover in folder.glob(".iter_*"):
            remove(leftover)
        draft.mkdir(parents=True)

    def finish(hashes: dict[str, str]) -> None:
        _write_state(draft, progress, permanent, hashes)
        publish(draft, path)

    try:
        ranks.on_main(start)
        writer = dcp.FileSystemWriter(draft, thread_count=_n_threads())
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is only one process
            dcp.save(tensors, storage_writer=writer, process_group=ranks.control)
        hashes = _hash(draft, ranks.on_main(lambda: sorted(os.listdir(draft))), ranks)
        ranks.on_main(lambda: finish(hashes))
    except (dcp.CheckpointException, OSError) as error:
        ranks.on_main(lambda: remove(draft))
        raise UserError(
            f"Can't write the checkpoint {path}: {_cause(error)}. Earlier checkpoints are intact. "
            "If the disk is full, free some space; then run the same command again."
        ) from None


def load_newest(folder: Path, steps: list[int], tensors: dict[str, Any], ranks: Ranks, set_aside: bool) -> Progress:
    """Fill `tensors` in place from the last of `steps` that is whole."""
    damaged = []
    for step in reversed(steps):
        path = _path(folder, step)
        state = ranks.on_main(partial(_read_state, path))
        if state and _hash(path, list(state["files"]), ranks) == state["files"]:
            break
        ranks.say(f"warning: the checkpoint {path} is damaged; falling back to the one before")
        damaged.append(path)
    else:
        raise UserError(
            f"No checkpoint in {folder} is whole. Restore one from a copy, or start again with a new "
            "out_dir or --overwrite=True."
        )
    ranks.on_main(lambda: _require_only_tensors(path))
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is only one process
            dcp.load(tensors, checkpoint_id=path, process_group=ranks.control)
    except dcp.CheckpointException as error:
        raise UserError(f"The checkpoint {path} doesn't fit this model: {_cause(error)}. Use its settings.") from None
    for bad in damaged if set_aside else []:
        ranks.on_main(partial(publish, bad, bad.with_suffix(".damaged")))
    return checked(Progress, state["progress"], path / _STATE)


def _path(folder: Path, step: int) -> Path:
    return folder / f"iter_{step:08d}"


def _delete(path: Path) -> None:
    remove(draft_of(path))
    remove(path.rename(draft_of(path)))  # renamed first, so that half of one is never left


def _hash(path: Path, names: list[str], ranks: Ranks) -> dict[str, str]:
    """Ranks share the files, and so do each rank's threads."""

    def digest(name: str) -> tuple[str, str]:
        return name, hash_file(path / name) if (path / name).exists() else ""

    with ThreadPoolExecutor(_n_threads()) as pool:
        shares = ranks.each(lambda: list(pool.map(digest, names[ranks.rank :: ranks.size])))
    return dict(sorted(funcy.cat(shares)))


def _n_threads() -> int:
    return min(4, torch.get_num_threads())


def _write_state(path: Path, progress: Progress, permanent: bool, hashes: dict[str, str]) -> None:
    state = {"format": _FORMAT, "progress": asdict(progress), "permanent": permanent, "files": hashes}
    write_json(path / _STATE, state | {"checksum": fingerprint(state)})


def _update_progress(path: Path, progress: Progress) -> None:
    state = read_json(path / _STATE)
    _write_state(path, progress, state["permanent"], state["files"])


def _read_state(path: Path) -> dict[str, Any] | None:
    """None if it is damaged."""
    try:
        state = read_json(path / _STATE)
    except (UserError, FileNotFoundError):
        return None
    if isinstance(state.get("format"), int):
        check_format(path / _STATE, state["format"], _FORMAT)
    return state if state.pop("checksum", None) == fingerprint(state) else None


def _require_only_tensors(path: Path) -> None:
    """torch unpickles the metadata, and any entry that isn't a tensor, so someone else's run could bring code."""

    class OnlyTensors(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if not _METADATA_CLASSES.fullmatch(f"{module}:{name}"):
                raise UserError(f"{path} would run {module}.{name}, so it isn't loaded. Start from the run's model/.")
            return super().find_class(module, name)

    with (path / ".metadata").open("rb") as file:
        OnlyTensors(file).load()


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return str(error.__context__ if isinstance(error.__context__, OSError) else error)

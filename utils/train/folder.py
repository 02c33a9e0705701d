"""The run folder: who may write it, and whether a command may go on with the run in it."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.files import VERSIONED, checked, is_ours, read_json, refuse_to_replace, remove, write_json
from utils.identity import differences
from utils.train.checkpoints import saved_steps

FORMAT = 2  # of config.json; 1 had no began_in_format, configs or given
PRELOADED = "preloaded"  # the run's own copy of the model that it starts from
STOP_NOTE = ".stopped"  # holds the signal on which a rank has left during the report
_OUTPUTS = (
    "summary.json",
    "checkpoints",
    "model",
    "best",
    PRELOADED,
    "report.html",
    "metrics.jsonl",
    "metrics.csv",
    "tensorboard",
    "progress.json",
    "environment.json",
    "calibration.json",
    STOP_NOTE,
)
_OF_ITS_END = ("summary.json", "model", "report.html", "calibration.json", STOP_NOTE)
FINISHED = ("complete", "early_stopped")
_WAYS_OUT = "Use a new out_dir, or add --overwrite=True to discard that run."


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """`run` in config.json."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    launch: str | None = field(default_factory=lambda: _launch())
    n_steps: int
    decay_iters: int
    started_from: dict[str, Any] | None
    identity: dict[str, Any]
    hub_revisions: dict[str, str] = field(default_factory=dict)
    began_in_format: int = 1
    configs: list[str] | None = None  # the shipped ones that its commands have named; None: unknown
    given: list[str] = field(default_factory=list)  # in order


class RunFolder:
    """Used by the main rank alone. Only `begin` and `write_summary` change anything."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def saved_run(self) -> RunRecord | None:
        path = self.path / "config.json"
        if not is_ours(path, VERSIONED + b'.*"run":'):
            return None
        return checked(RunRecord, read_json(path, FORMAT)["run"], path)

    def kept_run(self, overwrite: bool) -> RunRecord | None:
        """The saved run, unless it has nothing to lose or is to be discarded."""
        saved = self.saved_run()
        has_work = self._has_checkpoint() or (self.path / "model").exists() or (self.path / "best").exists()
        if saved is None or not has_work:
            return None
        is_own_work = is_restart() and saved.launch == _launch()  # of a requeued job, which keeps it
        return None if overwrite and not is_own_work else saved

    def resumed_run(
        self, new: RunRecord, has_own_decay: bool, resume: str | bool, overwrite: bool, eval_only: bool
    ) -> RunRecord | None:
        """The record of the run that this command goes on with. None if it starts the `new` one."""
        if self.saved_run() is None:
            refuse_to_replace(self.path / name for name in (*_OUTPUTS, "config.json"))
        if resume is True and not self._has_checkpoint():
            raise UserError(f"resume=True, but {self.path} has no checkpoint. Check out_dir, or use --resume=auto.")
        saved = self.kept_run(overwrite)
        if saved is None:
            return None
        ways_out = f"Use a new out_dir, with --preload_checkpoint={self.path}." if eval_only else _WAYS_OUT
        if eval_only and not self._has_checkpoint():
            raise UserError(f"{self.path} holds a run with no checkpoint to evaluate. {ways_out}")
        if resume is False and not overwrite:
            raise UserError(f"resume=False, but {self.path} already holds a run. {ways_out}")
        decay_iters = new.decay_iters if has_own_decay else saved.decay_iters
        before, now = saved.identity, new.identity
        if new.n_steps <= saved.n_steps:  # only a longer run may change these
            before = before | {"max_iters": saved.n_steps, "lr_decay_iters": saved.decay_iters}
            now = now | {"max_iters": new.n_steps, "lr_decay_iters": decay_iters}
        if changes := differences(before, now):
            raise UserError(f"{self.path} holds a run with other settings: {changes}. {ways_out}")
        if not (self._has_checkpoint() or (self.path / "model").exists()):  # it died before its first checkpoint
            return None
        configs = None if saved.configs is None else sorted({*saved.configs, *(new.configs or ())})
        return replace(
            new, id=saved.id, decay_iters=decay_iters, began_in_format=saved.began_in_format, configs=configs
        )

    def is_complete(self, n_steps: int) -> bool:
        saved = self.saved_run()
        return saved is not None and saved.n_steps == n_steps and has_finished(self.path)

    def begin(self, record: RunRecord, resumes: bool, settings: Mapping[str, Any], environment: dict[str, Any]) -> None:
        for name in _OF_ITS_END if resumes else _OUTPUTS:
            remove(self.path / name)
        write_json(self.path / "config.json", {"format": FORMAT, **settings, "run": asdict(record)})
        write_json(self.path / "environment.json", {"format": 1, **environment})

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format": 1, **summary})

    def _has_checkpoint(self) -> bool:
        return bool(saved_steps(self.path / "checkpoints"))


def has_finished(run: Path) -> bool:
    summary = run / "summary.json"
    return (run / "model").exists() and summary.exists() and read_json(summary).get("status") in FINISHED


def is_restart() -> bool:
    return any(int(os.environ.get(name, 0)) for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def _launch() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")

"""All that a run writes in its folder, besides checkpoints: its settings, metrics, models and summary."""

import csv
import math
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import funcy

from ..errors import UserError, require
from ..files import atomic, write_json, write_jsonl
from ..model_files import FINISHED
from ..resuming import append_lines, read_lines
from . import hardware
from .checkpoints import Progress
from .folder import PRELOADED, RunFolder, RunRecord, is_restart
from .parallel import ParallelModel
from .ranks import Ranks
from .task import Task

_Row = dict[str, Any]
_METRICS = "metrics.jsonl"
_EVENTS_SUFFIX = ".nanopref"
_SHOWN = {
    "train/loss": "loss {:.4f}",
    "train/reward": "reward {:.4f}",
    "train/length": "length {:.1f}",
    "train/reward_accuracy": "accuracy {:.0%}",
    "train/clipped_share": "clipped {:.0%}",
    "val/loss": "val loss {:.4f}",
    "val/reward": "val reward {:.4f}",
    "val/eval_reward": "val eval_reward {:.4f}",
    "val/distinct": "distinct {:.0%}",
    "val/reward_accuracy": "val accuracy {:.1%}",
    "val/accuracy": "val accuracy {:.1%}",
    "full_val/loss": "full val loss {:.4f}",
    "full_val/bits_per_character": "{:.3f} bits/char",
    "lr": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
}


@dataclass
class Recorder:
    """Every rank calls each method, and the main rank writes.

    Metrics go to metrics.jsonl, which is the record, and to the console and the other outputs.
    """

    folder: Path
    ranks: Ranks
    task: Task
    record: RunRecord
    resumes: bool
    settings: dict[str, Any]  # only written down
    _: KW_ONLY
    eval_only: bool
    csv_log: bool
    tensorboard_log: bool
    wandb_log: bool
    wandb_project: str
    wandb_run_name: str | None
    wandb_dir: str | None
    evaluation: dict[str, float] = field(default_factory=dict)  # the latest, for the summary
    has_begun: bool = False
    _wandb: Any = None
    _events: Any = None  # TensorBoard's writer
    _columns: list[str] = field(default_factory=list)  # of metrics.csv
    _latest: _Row = field(default_factory=dict)  # for progress.json

    def begin(self, step: int) -> None:
        """The first change to the folder: a mistake found before this leaves it as it was."""

        def write() -> None:
            if self.wandb_log:
                self._start_wandb()
            environment = hardware.environment(self.ranks.device, self.ranks.size, self.ranks.n_nodes)
            RunFolder(self.folder).begin(self.record, self.resumes, self.settings, environment)
            self._rewind(step)
            preloaded = self.task.preloaded
            if preloaded and preloaded.keep and not self.eval_only and not (self.folder / PRELOADED).exists():
                preloaded.keep(self.folder / PRELOADED)

        self.ranks.on_main(write)
        self.has_begun = True

    def log(self, row: dict[str, float], seconds_left: float | None = None) -> None:
        if not self.ranks.is_main:
            return
        stored = {name: value if math.isfinite(value) else None for name, value in row.items()}
        append_lines(self.folder / _METRICS, [stored])  # on disk at once: a checkpoint must never be ahead of it
        if self.csv_log and row.keys() - self._columns:
            self._write_csv(list(read_lines(self.folder / _METRICS)))
        elif self.csv_log:
            with (self.folder / "metrics.csv").open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(stored)
        if self._events:
            self._add_events(stored)
        self._tell_wandb(lambda run: run.log(row))
        self._latest |= stored
        self._write_progress("running", seconds_left)
        shown = [form.format(row[name]) for name, form in _SHOWN.items() if name in row]
        shown += [f"{name.split('/')[1]} {row[name]:.1%}" for name in row if name.endswith("/top_1")]
        left = [] if seconds_left is None else [f"{timedelta(seconds=round(seconds_left))} left"]
        print(" | ".join([f"iter {row['iter']}/{self.record.n_steps}", *shown, *left]), flush=True)

    def rewind(self, step: int) -> None:
        self.ranks.on_main(lambda: self._rewind(step))

    def write_model(self, name: str, live: ParallelModel) -> None:
        weights = live.weights_on_main(self.task.model.writes_frozen_weights)

        def write() -> None:
            with atomic(self.folder / name) as draft:
                draft.mkdir()
                self.task.model.write(draft, weights)

        self.ranks.on_main(write)

    def end(self, status: str, progress: Progress, epochs: float, error: str | None = None) -> None:
        if not self.ranks.is_main or not self.has_begun:
            return
        summary = {
            "format": 1,
            "status": status,
            **({"error": error} if error else {}),
            "iter": progress.iter,
            "n_params": self.task.model.n_parameters(),
            "n_tokens": progress.n_tokens,
            "n_cropped_tokens": progress.n_cropped_tokens,
            "epochs": epochs,
            "started_from": self.record.started_from,
            "best_val_loss": progress.best_loss,
            "best_iter": progress.best_iter,
            "n_skipped_steps": progress.n_skipped,
            "rollbacks": progress.rollbacks,
            **{name: value if math.isfinite(value) else None for name, value in self.evaluation.items()},
        }
        try:
            write_json(self.folder / "summary.json", summary)
            self._tell_wandb(lambda run: run.finish(exit_code=int(status in ("failed", "interrupted"))))
            if self._events:
                self._events.close()
            self._write_progress(status)
        except OSError as second_error:
            if status != "failed":
                raise
            print(f"warning: the run's end wasn't recorded: {second_error}")  # the first error is the one to show
        if status in FINISHED and (self.folder / "model").exists():
            print(f"done: the model is in {self.folder / 'model'}", flush=True)

    def _start_wandb(self) -> None:
        """A new run stops if wandb can't start, while someone is there to see. One that is going on does without."""
        import wandb  # takes a second, which runs without it needn't spend

        folder = Path(self.wandb_dir or self.folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._wandb = wandb.init(
                project=self.wandb_project,
                name=self.wandb_run_name or self.folder.name,
                dir=folder,
                id=self.record.id,
                resume="allow",
                config=self.settings,
            )
        except Exception as error:  # its own classes, and those of sockets and asyncio
            if not self.resumes and not is_restart():
                raise UserError(f"wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
            print(f"warning: wandb didn't start ({error}); metrics.jsonl goes on", flush=True)
            return
        # wandb drops rows whose own step isn't its highest, which a resumed run's may not be.
        self._wandb.define_metric("*", step_metric="iter")

    def _tell_wandb(self, action: Callable[[Any], None]) -> None:
        """Preemption also ends wandb's helper process, and the run must still get to its checkpoint."""
        try:
            if self._wandb:
                action(self._wandb)
        except Exception as error:  # its own classes, and those of sockets and asyncio
            print(f"warning: wandb has stopped ({error!r}); metrics.jsonl goes on", flush=True)
            self._wandb = None

    def _rewind(self, step: int) -> None:
        """Forget rows from `step` on, since they will be logged again. The other files are rebuilt from the record."""
        rows = [row for row in read_lines(self.folder / _METRICS) if row["iter"] < step]
        write_jsonl(self.folder / _METRICS, rows)
        if self.csv_log:
            self._write_csv(rows)
        if self.tensorboard_log:
            if self._events:
                self._events.close()
            for old in (self.folder / "tensorboard").glob(f"events.out.tfevents.*{_EVENTS_SUFFIX}"):
                old.unlink()
            writer = require("torch.utils.tensorboard", "tensorboard_log").SummaryWriter
            self._events = writer(self.folder / "tensorboard", flush_secs=10, filename_suffix=_EVENTS_SUFFIX)
            for row in rows:
                self._add_events(row)
        self._latest = funcy.merge({}, *rows) | {"iter": step}
        self._write_progress("running")

    def _write_csv(self, rows: list[_Row]) -> None:
        self._columns = funcy.ldistinct(funcy.cat([["iter"], *rows]))
        with atomic(self.folder / "metrics.csv") as draft, draft.open("w", encoding="utf-8", newline="") as file:
            table = csv.DictWriter(file, self._columns)
            table.writeheader()
            table.writerows(rows)

    def _add_events(self, row: _Row) -> None:
        for name, value in row.items():
            if name != "iter" and value is not None:
                self._events.add_scalar(name, value, row["iter"])

    def _write_progress(self, status: str, seconds_left: float | None = None) -> None:
        state = {"status": status, "iter": self._latest.get("iter"), "n_steps": self.record.n_steps}
        clock = {"seconds_left": seconds_left, "updated_at": time.time()}
        write_json(self.folder / "progress.json", {"format": 1, **state, **clock, "metrics": self._latest})

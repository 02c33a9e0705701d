"""Measure the model on a fixed subset of the validation split, on all of it, and on benchmarks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.order import shuffled
from .checkpoints import Progress
from .order import BatchSampler
from .parallel import ParallelModel
from .ranks import Ranks, StopSignals
from .step import Sums, divide
from .task import ExampleSource, Fits, Mean, Task

Measure = Callable[[Any], Mapping[str, Mean]]  # a validation batch -> metrics, among them "loss" or "reward"


@dataclass(frozen=True, kw_only=True)
class Validation:
    """The same rows every time and on any layout, each counted once. Every rank must call each method together."""

    task: Task
    model: ParallelModel
    signals: StopSignals  # heeded between batches
    subset_size: int | None
    eval_interval: int
    is_full: bool  # whether it also reads every row, after each epoch and at the end
    early_stopping_patience: int | None
    early_stopping_min_delta: float

    def whatever_is_due(self, measure: Measure, step: int, ends_epoch: bool, is_end: bool) -> dict[str, float]:
        is_full = self.is_full and (is_end or ends_epoch)
        if not (is_end or is_full or (self.eval_interval and step % self.eval_interval == 0)):
            return {}
        row = self._of_each_set(measure, "", self.subset_size)
        return row | self.full(measure, row) if is_full else row

    @property
    def n_judging_rows(self) -> int:
        """Those that choose best/."""
        n_rows = len(self.task.data.val["val"])
        return n_rows if self.early_stopping_patience else min(n_rows, self.subset_size or n_rows)

    def judging_loss(self, measure: Measure) -> float:
        return self._loss(self._losses(measure, self.task.data.val["val"], "val", self.n_judging_rows), "val")

    def is_best(self, row: Mapping[str, float], progress: Progress) -> bool:
        """If it is, `progress` records that."""
        loss = self._loss(row, "full_val" if self.early_stopping_patience else "val")
        if not loss < (math.inf if progress.best_loss is None else progress.best_loss):
            return False
        progress.best_loss, progress.best_iter = loss, progress.iter
        return True

    def has_stalled(self, row: Mapping[str, float], progress: Progress, epoch: int) -> bool:
        """Ask at an epoch's end. A resumed run may judge an epoch again, which changes nothing."""
        if not self.early_stopping_patience:
            return False
        loss = self._loss(row, "full_val")
        if loss < (math.inf if progress.gain_loss is None else progress.gain_loss - self.early_stopping_min_delta):
            progress.gain_loss, progress.gain_epoch = loss, epoch
        return epoch - progress.gain_epoch >= self.early_stopping_patience

    def full(self, measure: Measure, subset: Mapping[str, float]) -> dict[str, float]:
        """`subset` is the subset's row for these weights, if there is one: it may have read every row."""
        if subset and len(self.task.data.val["val"]) <= (self.subset_size or math.inf):
            row = {f"full_{name}": value for name, value in subset.items()}
        else:
            row = self._of_each_set(measure, "full_", None)
        for prefix, (examples, per_batch, judge) in self.task.data.benchmarks.items():
            row |= self._means(lambda batch, judge=judge: judge(self.model(batch), batch), examples, prefix, per_batch)  # type: ignore[misc]
        return row

    def _loss(self, row: Mapping[str, float], prefix: str) -> float:
        return -row.get(f"{prefix}/reward", math.nan) if self.task.is_online else row.get(f"{prefix}/loss", math.nan)

    def _of_each_set(self, measure: Measure, prefix: str, limit: int | None) -> dict[str, float]:
        row: dict[str, float] = {}
        for name, val in self.task.data.val.items():
            if len(val):
                row |= self._losses(measure, val, prefix + name, limit)
        return row

    def _losses(self, measure: Measure, val: ExampleSource, prefix: str, limit: int | None) -> dict[str, float]:
        row = self._means(measure, val, prefix, self.task.data.examples_per_batch, limit)
        if self.task.is_likelihood:
            row[f"{prefix}/perplexity"] = math.exp(min(row[f"{prefix}/loss"], 700))
        return row

    def _means(
        self, measure: Measure, examples: ExampleSource, prefix: str, per_batch: int, limit: int | None = None
    ) -> dict[str, float]:
        def unless_stopped(batch: Any) -> Mapping[str, Mean]:
            self.signals.stop_if_asked(self.model.ranks)
            return measure(batch)

        with self.model.inference():
            sums = summed_metrics(unless_stopped, examples, per_batch, self.model.ranks, limit, self.task.data.fits)
        return divide(sums, prefix)


def summed_metrics(
    measure: Measure,
    examples: ExampleSource,
    per_batch: int,
    ranks: Ranks,
    limit: int | None = None,
    fits: Fits | None = None,
) -> dict[str, tuple[float, float]]:
    """Each metric's total and weight, over the examples or a fixed `limit` of them. evaluate.py uses this too."""
    sums = Sums()
    chosen = shuffled(np.arange(min(len(examples), limit or len(examples))), len(examples), 0, 0)
    for indices in BatchSampler(ranks.rank, ranks.size, per_batch, fits).micro_batches(
        chosen, examples.sizes(chosen, 0)
    ):
        sums.add(measure(examples.batch(indices).to(ranks.device)))
    return sums.reduce(ranks)

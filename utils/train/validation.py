"""Measure the model on a fixed subset of the validation split, on all of it, and on benchmarks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import funcy
import numpy as np

from utils.data.order import shuffled
from utils.train.interfaces import Examples, Mean, TaskData
from utils.train.meters import Sums, divide
from utils.train.order import BatchSampler
from utils.train.parallel import ParallelModel
from utils.train.progress import Progress
from utils.train.signals import StopSignals

Measure = Callable[[Any], Mapping[str, Mean]]  # a validation batch -> metrics, among them "loss" or "reward"


@dataclass(frozen=True, kw_only=True)
class Validation:
    """The same rows every time and on any layout, each counted once. Every rank must call each method together."""

    data: TaskData
    model: ParallelModel
    signals: StopSignals  # heeded between batches
    is_likelihood: bool
    is_online: bool
    subset_size: int | None
    interval: int  # steps; 0: none
    is_full: bool  # whether it also reads every row, after each epoch and at the end
    patience: int | None  # epochs with no gain, before the run stops early
    min_delta: float

    def whatever_is_due(self, measure: Measure, step: int, ends_epoch: bool, is_end: bool) -> dict[str, float]:
        is_full = self.is_full and (is_end or ends_epoch)
        if not (is_end or is_full or (self.interval and step % self.interval == 0)):
            return {}
        row = self._subset(measure)
        return row | self.full(measure, row) if is_full else row

    @property
    def n_judging_rows(self) -> int:
        """Those that choose best/."""
        n_rows = len(self.data.val["val"])
        return n_rows if self.patience else min(n_rows, self.subset_size or n_rows)

    def judging_loss(self, measure: Measure) -> float:
        return self._loss(self._losses(measure, self.data.val["val"], "val", self.n_judging_rows), "val")

    def is_best(self, row: Mapping[str, float], progress: Progress) -> bool:
        """If it is, `progress` records that."""
        loss = self._loss(row, "full_val" if self.patience else "val")
        if not loss < (math.inf if progress.best_loss is None else progress.best_loss):
            return False
        progress.best_loss, progress.best_iter = loss, progress.iter
        return True

    def has_stalled(self, row: Mapping[str, float], progress: Progress, epoch: int) -> bool:
        """Ask at an epoch's end."""
        if not self.patience:
            return False
        return progress.has_stalled(self._loss(row, "full_val"), epoch, self.patience, self.min_delta)

    def full(self, measure: Measure, subset: Mapping[str, float]) -> dict[str, float]:
        """`subset` is the subset's row for these weights, if there is one: it may have read every row."""
        row: dict[str, float] = {}
        if subset and len(self.data.val["val"]) <= (self.subset_size or math.inf):
            row = {f"full_{name}": value for name, value in subset.items()}
        else:
            for prefix, val in funcy.select_values(len, dict(self.data.val)).items():
                row |= self._losses(measure, val, f"full_{prefix}", None)
        for prefix, (examples, per_batch, judge) in self.data.benchmarks.items():
            row |= self._means(lambda batch, judge=judge: judge(self.model(batch), batch), examples, prefix, per_batch)  # type: ignore[misc]
        return row

    def _loss(self, row: Mapping[str, float], prefix: str) -> float:
        return -row.get(f"{prefix}/reward", math.nan) if self.is_online else row.get(f"{prefix}/loss", math.nan)

    def _subset(self, measure: Measure) -> dict[str, float]:
        sets = funcy.select_values(len, dict(self.data.val))
        return funcy.merge({}, *(self._losses(measure, val, prefix, self.subset_size) for prefix, val in sets.items()))

    def _losses(self, measure: Measure, val: Examples, prefix: str, limit: int | None) -> dict[str, float]:
        row = self._means(measure, val, prefix, self.data.examples_per_batch, limit)
        if self.is_likelihood:
            row[f"{prefix}/perplexity"] = math.exp(min(row[f"{prefix}/loss"], 700))
        return row

    def _means(
        self, measure: Measure, examples: Examples, prefix: str, per_batch: int, limit: int | None = None
    ) -> dict[str, float]:
        ranks, sums = self.model.ranks, Sums()
        chosen = shuffled(np.arange(min(len(examples), limit or len(examples))), len(examples), 0, 0)
        sampler = BatchSampler(ranks.rank, ranks.size, per_batch, self.data.fits)
        with self.model.inference():
            for indices in sampler.micro_batches(chosen, examples.sizes(chosen, 0)):
                self.signals.stop_if_asked(ranks)
                sums.add(measure(examples.batch(indices).to(ranks.device)))
        return divide(sums.reduce(ranks), prefix)

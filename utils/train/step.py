"""One optimizer step: micro-batches add up sums, and the gradient is divided once, by the whole step's weight."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from utils.train.feeder import Feeder
from utils.train.interfaces import Mean
from utils.train.meters import Speed, Sums, divide
from utils.train.optimizer import Optimizer
from utils.train.parallel import ParallelModel
from utils.train.ranks import Ranks


@dataclass
class Step:
    iter: int
    learning_rate: float
    _part_rates: dict[str, float]
    _loss_scale: float
    _debug_gradients: bool
    _feeder: Feeder
    _model: ParallelModel
    _optimizer: Optimizer
    _ranks: Ranks
    _speed: Speed
    _sums: Sums = field(default_factory=Sums)
    _objectives: list[Tensor] = field(default_factory=list)  # each micro-batch's total and weight
    # set by `update`
    metrics: dict[str, float] = field(default_factory=dict)
    objective: float | None = None  # None if the step had no weight
    is_finite: bool = True
    n_targets: int = 0
    n_cropped: int = 0

    def micro_batches(self) -> Iterator[Any]:
        is_last = False
        while not is_last:
            with self._speed.waiting_for_data():
                batch, flops, is_last = self._feeder.take()
            self._speed.n_positions += batch.n_positions if batch.n_targets else 0
            self._speed.flops += flops
            self._sums.add({"_counts": Mean(batch.n_targets, batch.n_cropped)})
            with self._model.gradient_sync(enabled=is_last):
                yield batch

    def backward(self, loss: Mean, metrics: Mapping[str, Mean]) -> None:
        assert isinstance(loss.total, Tensor) and isinstance(loss.weight, Tensor)
        (loss.total * self._loss_scale).backward()
        self._objectives.append(torch.stack([loss.total.detach(), loss.weight.to(loss.total.dtype)]))
        self._sums.add(metrics)

    def update(self) -> None:
        """Apply the gradient, unless the step has no weight or isn't finite: either makes its norm not finite."""
        total, weight = self._ranks.sum_on_device(torch.stack(self._objectives).sum(dim=0))
        scale = self._ranks.size / (weight * self._loss_scale)  # DDP and FSDP have averaged over the ranks
        by_layer = self._optimizer.norms_by_layer(scale) if self._debug_gradients else {}
        norm = self._optimizer.step(scale.where(total.isfinite(), torch.nan), self.learning_rate, self._part_rates)
        self._optimizer.zero_grad()

        # All of the step's work is queued, so the device can now be asked for results.
        sums = self._sums.reduce(self._ranks)
        n_targets, n_cropped = sums.pop("_counts")
        self.metrics = divide(sums, "train") | {"lr": self.learning_rate, "grad_norm": float(norm) if weight else 0.0}
        self.metrics |= {f"lr/{part}": rate for part, rate in self._part_rates.items()}
        self.metrics |= {f"grad_norm/{name}": float(value) for name, value in by_layer.items() if weight}
        self.is_finite = math.isfinite(total) and math.isfinite(self.metrics["grad_norm"])
        if weight and self.is_finite:
            self.objective, self.n_targets, self.n_cropped = float(total / weight), int(n_targets), int(n_cropped)

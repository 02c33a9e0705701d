"""One optimizer step: micro-batches add up sums, and the gradient is divided once, by the whole step's weight."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from utils.train.interfaces import Mean, Task
from utils.train.meters import Speed, Sums, divide
from utils.train.optimizer import Optimizer
from utils.train.parallel import ParallelModel
from utils.train.ranks import Ranks


@dataclass
class Step:
    iter: int
    learning_rate: float
    _epoch: int
    _hand: list[np.ndarray]  # this rank's examples for each micro-step
    _loss_scale: float
    _debug_gradients: bool
    _task: Task
    _model: ParallelModel
    _optimizer: Optimizer
    _ranks: Ranks
    _speed: Speed
    _sums: Sums = field(default_factory=Sums)
    # set by `update`
    metrics: dict[str, float] = field(default_factory=dict)
    objective: float | None = None  # None if the step had no weight
    is_finite: bool = True
    n_targets: int = 0

    def micro_batches(self) -> Iterator[Any]:
        for i, examples in enumerate(self._hand, 1):
            with self._speed.waiting_for_data():
                batch = self._task.train.batch(examples, self._epoch).to(self._ranks.device)
            self._speed.n_positions += batch.n_positions if len(examples) else 0
            self._speed.flops += self._task.flops(batch)
            self._sums.add({"_targets": Mean(batch.n_targets, 1)})
            with self._model.gradient_sync(enabled=i == len(self._hand)):
                yield batch

    def backward(self, loss: Mean, metrics: Mapping[str, Mean]) -> None:
        assert isinstance(loss.total, Tensor)
        (loss.total * self._loss_scale).backward()
        self._sums.add({"_objective": loss, **metrics})

    def update(self) -> None:
        """Apply the gradient, unless the step has no weight or isn't finite."""
        sums = self._sums.reduce(self._ranks)
        (total, weight), (n_targets, _) = sums.pop("_objective"), sums.pop("_targets")
        self.metrics = divide(sums, "train") | {"lr": self.learning_rate, "grad_norm": 0.0}
        self.is_finite = math.isfinite(total)
        if weight and self.is_finite:
            self.objective = total / weight
            scale = self._ranks.size / (weight * self._loss_scale)  # DDP and FSDP have averaged over the ranks
            if self._debug_gradients:
                self.metrics |= {f"grad_norm/{name}": x for name, x in self._optimizer.norms_by_layer(scale).items()}
            self.metrics["grad_norm"] = self._optimizer.step(scale, self.learning_rate)
            self.is_finite = math.isfinite(self.metrics["grad_norm"])
            self.n_targets = int(n_targets) if self.is_finite else 0
        self._optimizer.zero_grad()

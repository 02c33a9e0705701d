"""One optimizer step: micro-batches add up sums, and the gradient is divided once, by the whole step's weight."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batch import to_device
from .hardware import memory_figures
from .optimizer import Optimizer
from .order import BatchIndices
from .parallel import ParallelModel
from .ranks import Ranks
from .task import ExampleSource, Mean

_BATCHES_AHEAD = 2


class Sums:
    def __init__(self) -> None:
        self._means: dict[str, list[Any]] = {}

    def add(self, means: Mapping[str, Mean]) -> None:
        """Tensors stay on their device until `reduce`, so this doesn't wait for it."""
        for name, mean in means.items():
            parts = [x.detach() if isinstance(x, Tensor) else x for x in mean]
            self._means[name] = (
                [a + b for a, b in zip(self._means[name], parts, strict=True)] if name in self._means else parts
            )

    def reduce(self, ranks: Ranks) -> dict[str, tuple[float, float]]:
        """Each name's total and weight over all ranks, which must have added the same names.

        This is one all-reduce, and one wait for the device.
        """
        parts = [part for mean in self._means.values() for part in mean]
        precision = np.float32 if ranks.device.type == "mps" else np.float64  # MPS has no float64
        numbers = to_device(np.array([0 if isinstance(x, Tensor) else x for x in parts], precision), ranks.device)
        on_device = [x.to(numbers) if isinstance(x, Tensor) else numbers[i] for i, x in enumerate(parts)]
        flat = ranks.sum_on_device(torch.stack(on_device)).tolist() if parts else []
        return dict(zip(self._means, zip(flat[::2], flat[1::2], strict=True), strict=True))


def divide(sums: Mapping[str, tuple[float, float]], prefix: str) -> dict[str, float]:
    """A mean of nothing is 0."""
    return {f"{prefix}/{name}": total / weight if weight else 0.0 for name, (total, weight) in sums.items()}


class Speed:
    """Measures the steps since the last report. Evaluation and saving aren't counted."""

    def __init__(self, ranks: Ranks, peak_flops: float | None) -> None:
        self._ranks, self._peak_flops = ranks, peak_flops
        self.seconds = self.waiting = self.n_positions = self.flops = 0.0

    def report(self) -> dict[str, float]:
        ranks, own = self._ranks, [self.seconds, self.waiting, self.n_positions, self.flops]
        self.seconds = self.waiting = self.n_positions = self.flops = 0.0
        amounts, memory = zip(*ranks.gather((own, memory_figures(ranks.device))), strict=True)
        seconds, waiting, n_positions, flops = np.sum(amounts, axis=0).tolist()
        rate = n_positions / (seconds / ranks.size)
        return {
            "tokens_per_second": rate,
            "tokens_per_second_per_node": rate / ranks.n_nodes,
            "flops_per_second": flops / (seconds / ranks.size),
            "data_wait_share": waiting / seconds,
            **({"mfu": flops / seconds / self._peak_flops} if self._peak_flops else {}),
            **{name: max(figures[name] for figures in memory) for name in memory[0]},
        }


def prefetched(
    examples: ExampleSource, indices: Iterator[BatchIndices], device: torch.device
) -> Generator[tuple[Any, bool], None, None]:
    """Each micro-batch, on the device, and whether it is a step's last. A thread builds the coming ones meanwhile."""

    def build(one: BatchIndices) -> tuple[Any, bool]:
        batch = examples.batch(one.examples, one.epoch)
        if device.type == "cuda":
            with torch.cuda.device(device):  # a new thread would claim GPU 0
                batch = batch.pinned()
        return batch, one.is_last

    with ThreadPoolExecutor(1) as pool:
        coming = deque(pool.submit(build, next(indices)) for _ in range(_BATCHES_AHEAD))
        while True:  # `indices` never ends
            batch, is_last = coming.popleft().result()
            batch = batch.to(device)
            coming.append(pool.submit(build, next(indices)))
            yield batch, is_last


@dataclass
class Step:
    iter: int
    learning_rate: float
    _part_rates: dict[str, float]
    _loss_scale: float
    _debug_gradients: bool
    _batches: Iterator[tuple[Any, bool]]  # of this step and the later ones
    _model: ParallelModel
    _optimizer: Optimizer
    _speed: Speed
    _own_requests: Callable[[], dict[str, bool]]  # what this rank would have all do after the step
    _sums: Sums = field(default_factory=Sums)
    # set by `update`
    metrics: dict[str, float] = field(default_factory=dict)
    objective: float | None = None  # None if the step had no weight
    is_finite: bool = True
    n_targets: int = 0
    n_cropped: int = 0
    requests: set[str] = field(default_factory=set)  # of any rank

    def inputs(self) -> Iterator[Any]:
        """The step's batches, for a trainer that makes others of them. It gives those to `micro_batches`."""
        return (batch for batch, _ in self._own_batches())

    def micro_batches(self, made: Sequence[Any] | None = None) -> Iterator[Any]:
        batches = self._own_batches() if made is None else ((batch, batch is made[-1]) for batch in made)
        for batch, is_last in batches:
            self._speed.n_positions += batch.n_positions if batch.n_targets else 0
            self._speed.flops += self._model.module.flops(batch)
            self._sums.add({"_counts": Mean(batch.n_targets, batch.n_cropped)})  # two sums, and never divided
            with self._model.gradient_sync(enabled=is_last):
                yield batch

    def backward(self, loss: Mean, metrics: Mapping[str, Mean]) -> None:
        assert isinstance(loss.total, Tensor)
        (loss.total * self._loss_scale).backward()
        self._sums.add({"_objective": loss, **metrics})

    def update(self) -> None:
        """Apply the gradient, unless the step has no weight or isn't finite. Of several updates, the last is logged."""
        ranks, requests = self._model.ranks, self._own_requests()
        norms = {"grad_norm": self._optimizer.gradient_norm()}
        if self._debug_gradients:
            norms |= {f"grad_norm/{layer}": norm for layer, norm in self._optimizer.norms_by_layer().items()}
        # All that the ranks must tell each other goes into one all-reduce.
        self._sums.add({name: Mean(norm, 1) for name, norm in norms.items()})
        self._sums.add({name: Mean(is_asked, 1) for name, is_asked in requests.items()})
        sums = self._sums.reduce(ranks)
        self._sums = Sums()
        self.requests = {name for name in requests if sums.pop(name)[0]}
        total, weight = sums.pop("_objective")
        n_targets, n_cropped = sums.pop("_counts")

        # The one division: by the whole step's tokens, or in DPO its pairs.
        scale = ranks.size / (weight * self._loss_scale) if weight else 0.0  # DDP and FSDP have averaged over ranks
        scaled = {name: sums.pop(name)[0] / ranks.size * scale for name in norms}
        if not weight:
            scaled = {"grad_norm": 0.0}
        is_finite = math.isfinite(total) and math.isfinite(scaled["grad_norm"])
        self.is_finite &= is_finite
        if weight and is_finite:
            self._optimizer.step(scale, scaled["grad_norm"], self.learning_rate, self._part_rates)
            self.objective = total / weight
            self.n_targets += int(n_targets)
            self.n_cropped += int(n_cropped)
        else:
            self._optimizer.zero_grad()
        self.metrics = divide(sums, "train") | {"lr": self.learning_rate} | scaled
        self.metrics |= {f"lr/{part}": rate for part, rate in self._part_rates.items()}

    def _own_batches(self) -> Iterator[tuple[Any, bool]]:
        is_last = False
        while not is_last:
            started = time.perf_counter()
            batch, is_last = next(self._batches)
            self._speed.waiting += time.perf_counter() - started
            yield batch, is_last

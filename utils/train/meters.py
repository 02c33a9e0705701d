"""Add up metrics and timings over micro-batches and ranks."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from utils.train.hardware import memory_figures
from utils.train.interfaces import Mean
from utils.train.ranks import Ranks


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
        """Each name's total and weight over all ranks, which must have added the same names."""
        flat = ranks.sum([float(part) for mean in self._means.values() for part in mean])
        return dict(zip(self._means, zip(flat[::2], flat[1::2], strict=True), strict=True))


def divide(sums: Mapping[str, tuple[float, float]], prefix: str) -> dict[str, float]:
    """A mean of nothing is 0."""
    return {f"{prefix}/{name}": total / weight if weight else 0.0 for name, (total, weight) in sums.items()}


class Speed:
    """Measures the steps since the last report. Evaluation and saving aren't counted."""

    def __init__(self, ranks: Ranks, peak_flops: float | None) -> None:
        self._ranks, self._peak_flops = ranks, peak_flops
        self.seconds = self.waiting = self.n_positions = self.flops = 0.0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.waiting += time.perf_counter() - start

    def report(self) -> dict[str, float]:
        ranks = self._ranks
        seconds, waiting, n_positions, flops = ranks.sum([self.seconds, self.waiting, self.n_positions, self.flops])
        self.seconds = self.waiting = self.n_positions = self.flops = 0.0
        rate = n_positions / (seconds / ranks.size)
        memory = ranks.gather(memory_figures(ranks.device))
        return {
            "tokens_per_second": rate,
            "tokens_per_second_per_node": rate / ranks.n_nodes,
            "flops_per_second": flops / (seconds / ranks.size),
            "data_wait_share": waiting / seconds,
            **({"mfu": flops / seconds / self._peak_flops} if self._peak_flops else {}),
            **{name: max(figures[name] for figures in memory) for name in memory[0]},
        }

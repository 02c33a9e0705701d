"""Which examples each step reads, and which of them go to each rank."""

import bisect
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..data.order import shuffled
from .task import ExampleSource, Fits

_SCAN = 1 << 16


@dataclass
class Order:
    """A step takes the next `per_step` examples. An epoch's last step is short."""

    n_examples: int
    per_step: int
    steps_per_epoch: int
    seed: int | None  # None: stored order

    def locate(self, data_step: int) -> tuple[int, int]:
        """The epoch, and the step within it."""
        return divmod(data_step, self.steps_per_epoch)

    def first_step(self, epoch: int) -> int:
        return epoch * self.steps_per_epoch

    def examples(self, data_step: int) -> tuple[int, np.ndarray]:
        epoch, step = self.locate(data_step)
        return epoch, self._between(*self._bounds(epoch, step), epoch)

    def epochs_at(self, data_step: int) -> float:
        epoch, step = self.locate(data_step)
        return epoch + step / (self.first_step(epoch + 1) - self.first_step(epoch))

    def steps_for(self, epochs: float) -> int:
        start, stop = self.first_step(int(epochs)), self.first_step(math.ceil(epochs))
        return start + math.ceil(round(epochs % 1 * (stop - start), 6))

    def _bounds(self, epoch: int, step: int) -> tuple[int, int]:
        return step * self.per_step, (step + 1) * self.per_step

    def _between(self, start: int, stop: int, epoch: int) -> np.ndarray:
        positions = np.arange(start, min(stop, self.n_examples))
        return positions if self.seed is None else shuffled(positions, self.n_examples, self.seed, epoch)


class PackedOrder(Order):
    """A step takes the next examples for as long as their positions fit in `per_step`.

    Epochs then differ in length, and each costs one pass over the index.
    """

    def __init__(self, train: ExampleSource, per_step: int, seed: int | None, longest: Callable[[int], int]) -> None:
        """`longest` turns this node's steps in an epoch into the most of any node. Ranks call it together."""
        super().__init__(len(train), per_step, 0, seed)
        self._train, self._longest, self._first_steps = train, longest, [0]
        self._edges = lru_cache(2)(self._find_edges)
        self.steps_per_epoch = self.first_step(1)

    def locate(self, data_step: int) -> tuple[int, int]:
        while self._first_steps[-1] <= data_step:
            self.first_step(len(self._first_steps))
        epoch = bisect.bisect_right(self._first_steps, data_step) - 1
        return epoch, data_step - self._first_steps[epoch]

    def first_step(self, epoch: int) -> int:
        for earlier in range(len(self._first_steps) - 1, epoch):
            self._first_steps.append(self._first_steps[-1] + self._longest(len(self._edges(earlier)) - 1))
        return self._first_steps[epoch]

    def _bounds(self, epoch: int, step: int) -> tuple[int, int]:
        edges = self._edges(epoch)
        return (edges[step], edges[step + 1]) if step + 1 < len(edges) else (0, 0)

    def _find_edges(self, epoch: int) -> "array[int]":
        edges, room = array("q", [0]), self.per_step
        for start in range(0, self.n_examples, _SCAN):
            totals = self._train.sizes(self._between(start, start + _SCAN, epoch), epoch).cumsum()
            while totals[-1] > room:  # no example is larger than a step, so each step gets one
                n_fit = int(np.searchsorted(totals, room, side="right"))
                edges.append(start + n_fit)
                room = self.per_step + (totals[n_fit - 1] if n_fit else 0)
            room -= totals[-1]
        edges.append(self.n_examples)
        return edges


class BatchIndices(NamedTuple):
    """A micro-batch that is yet to be read."""

    epoch: int
    examples: np.ndarray
    is_last: bool  # of its step


@dataclass(frozen=True)
class BatchSampler:
    """Splits a step's examples into the micro-batches of all ranks, or with staged data, of one node's."""

    rank: int
    size: int
    per_batch: int
    fits: Fits | None = None

    def micro_batches(
        self, examples: np.ndarray, sizes: np.ndarray, n_micro_steps: int | None = None
    ) -> list[np.ndarray]:
        """This rank's micro-batches. All ranks get equally many, so some may be empty.

        Under a budget there are as many as it takes, each of similar sizes.
        """
        if self.fits is None:
            n_batches = self.size * (n_micro_steps or math.ceil(len(examples) / (self.per_batch * self.size)))
            return [examples[part] for part in _balanced(sizes, n_batches)[self.rank :: self.size]]
        by_rank = [self._within_budget(part, sizes) for part in _balanced(sizes, self.size)]
        n_empty = max(map(len, by_rank)) - len(by_rank[self.rank])
        return [examples[batch] for batch in by_rank[self.rank]] + [examples[:0]] * n_empty

    def _within_budget(self, places: np.ndarray, sizes: np.ndarray) -> list[list[int]]:
        assert self.fits
        batches: list[list[int]] = [[]]
        for place in places[np.argsort(-sizes[places], kind="stable")]:
            if batches[-1] and (len(batches[-1]) == self.per_batch or not self.fits(sizes[[*batches[-1], place]])):
                batches.append([])
            batches[-1].append(place)
        return batches


def _balanced(sizes: np.ndarray, n_parts: int) -> list[np.ndarray]:
    """Places in `sizes`, in parts of like totals, so that no rank waits long for another.

    From the longest down, they go to the parts in turn: forwards, then backwards, and so on.
    """
    by_size = np.argsort(np.argsort(-sizes, kind="stable"))
    sweep, part = np.divmod(by_size, max(1, n_parts))
    owners = np.where(sweep % 2, n_parts - 1 - part, part)
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=n_parts)))[:n_parts]

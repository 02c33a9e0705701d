"""All that the machinery knows about a trainer: its model, its data, and what a resumed run must agree on."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn

from .preloading import Preloaded

WeightOf = Callable[[str, torch.Size], Tensor]  # a parameter's whole value
Fits = Callable[[np.ndarray], bool]  # whether examples of these sizes keep to a micro-batch's budget


class ExampleSource(Protocol):
    def __len__(self) -> int: ...
    def batch(self, indices: Iterable[int], epoch: int = 0) -> Any:
        """With n_positions, n_targets, n_cropped, `pinned` and `to`. With no indices, one that has no weight."""

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        """Each example's positions, at most, without reading it; or whatever else its budget counts."""


class Mean(NamedTuple):
    """A mean that is yet to be divided, so that micro-batches and ranks can be added up first."""

    total: Tensor | float
    weight: Tensor | float

    @classmethod
    def of(cls, values: Tensor, where: Tensor | None = None) -> "Mean":
        return cls(values.sum(), len(values)) if where is None else cls(values.where(where, 0).sum(), where.sum())


class Benchmark(NamedTuple):
    """Measured with each full validation."""

    examples: ExampleSource
    per_batch: int
    measure: Callable[[Any, Any], Mapping[str, Mean]]  # the model's output, and its batch


@dataclass(frozen=True, kw_only=True)
class TaskModel:
    # On the meta device, or as a library has loaded it. It has the methods `flops(batch)`, of a forward and backward
    # pass, and `activation_bytes(batch, bytes_per_value, grad_checkpointing)`.
    module: Any
    blocks: list[nn.Module]  # the units that are sharded, compiled and recomputed
    weight_of: WeightOf | None  # at the start, for a module on the meta device
    write: Callable[[Path, Mapping[str, Tensor]], None]
    read: Callable[[Path], WeightOf]  # of a folder that `write` filled
    identity: dict[str, Any]  # what a resumed run must agree on, `weights` among it: see utils/resuming.py
    part_rates: dict[str, float] = field(default_factory=dict)  # peak learning rates, by the name of a module's child
    tuned_blocks: list[nn.Module] | None = None  # if only some are to be compiled and recomputed
    writes_frozen_weights: bool = True

    def n_parameters(self, only_trained: bool = False) -> int:
        return sum(weight.numel() for weight in self.module.parameters() if weight.requires_grad or not only_trained)


@dataclass(frozen=True, kw_only=True)
class TaskData:
    train: ExampleSource  # this node's share, if `is_staged`
    val: Mapping[str, ExampleSource]  # by the prefix of their metrics: "val" is the whole split
    seed: int
    examples_per_batch: int
    identity: dict[str, Any]  # likewise
    positions_per_batch: int | None = None  # if given, this budget takes the place of the count in training
    fits: Fits | None = None  # if given, a step has as many micro-batches as this takes
    benchmarks: dict[str, Benchmark] = field(default_factory=dict)  # by the prefix of their metrics
    is_staged: bool = False

    def largest_batch(self) -> Any:
        if self.fits:
            sizes = self.train.sizes(np.arange(len(self.train)), 0)
            largest = np.argsort(-sizes)[: self.examples_per_batch]
            return self.train.batch(i for n, i in enumerate(largest, 1) if self.fits(sizes[largest[:n]]))
        budget = self.positions_per_batch or 0
        overshoot = budget // self.examples_per_batch  # one rank may get a row more than its share
        return cast(Any, self.train).largest_batch(self.examples_per_batch, budget + overshoot)


@dataclass(frozen=True)
class Task:
    model: TaskModel
    data: TaskData
    preloaded: Preloaded | None
    not_compared: Collection[str]  # settings: a resumed run compares what they led to, in the two identities
    is_likelihood: bool  # whether the loss is a cross-entropy, and so has a perplexity
    is_online: bool = False  # it samples its rows, so validation is slow and gives a reward in place of a loss
    spike_floor: float = 0.0  # a loss near 0 jumps by large factors, so it counts as at least this

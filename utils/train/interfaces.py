"""All that the machinery knows about a trainer's model and data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn


class Packed(Protocol):
    """A micro-batch."""

    @property
    def n_positions(self) -> int: ...
    @property
    def n_targets(self) -> int: ...
    def pinned(self) -> Self: ...
    def to(self, device: torch.device) -> Self: ...


class Examples(Protocol):
    def __len__(self) -> int: ...
    def batch(self, indices: Iterable[int], epoch: int = 0) -> Any:
        """A `Packed` batch. With no indices, one that runs through the model and has no weight."""

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        """Each example's positions, at most, without reading it."""

    def largest_batch(self, n: int) -> Any: ...


class Mean(NamedTuple):
    """A mean that is yet to be divided, so that micro-batches and ranks can be added up first."""

    total: Tensor | float
    weight: Tensor | float


@dataclass(frozen=True)
class Task:
    model: nn.Module  # on the meta device
    blocks: list[nn.Module]  # the units that are sharded, compiled and recomputed
    weight_of: Callable[[str, torch.Size], Tensor]  # a parameter's whole starting value
    write_model: Callable[[Path, Mapping[str, Tensor]], None]
    flops: Callable[[Any], float]  # of a batch, forward and backward
    activation_bytes: Callable[[Any, int, bool], int]  # batch, bytes per value, grad_checkpointing
    train: Examples  # this node's share, if `is_staged`
    val: dict[str, Examples]  # by the prefix of their metrics: "val" is the whole split
    examples_per_batch: int
    identity: dict[str, Any]  # what a resumed run must agree on, besides settings: data, weights, architecture
    covered_settings: frozenset[str]  # those that `identity` stands for
    preloaded_from: Path | None
    is_staged: bool = False

"""The keys and values of the sequences that are being sampled, each in a row of its own.

Position p lies in column p. In a layer with a sliding window it lies in column p % window, over a key that has left.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.batch import Segment, to_device
from .attention import Attend, SegmentAttention


class Prefill:
    """One pass over some prompts, whose keys and values it keeps for all of their samples."""

    def __init__(self, model: Any, prompts: Sequence[np.ndarray], device: torch.device) -> None:
        self.lengths = np.array([len(prompt) for prompt in prompts])
        self.starts = self.lengths.cumsum() - self.lengths
        self.layers: list[Tensor] = []  # (2, positions, heads, d_head)
        self._attention = SegmentAttention(tuple(Segment(int(n)) for n in self.lengths if n))
        if self.lengths.any():
            position_ids = np.concatenate([np.arange(n) for n in self.lengths])
            model.hidden(to_device(np.concatenate(prompts), device), to_device(position_ids, device), self)

    def of_layer(self, layer: int, window: int | None, d_head: int, device: torch.device) -> Attend:
        return partial(self._keep, self._attention.of_layer(layer, window, d_head, device))

    def _keep(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.layers.append(torch.stack([k, v]))
        return attend(q, k, v)


class KVCache:
    def __init__(self, config: Any, n_rows: int, n_columns: int, dtype: torch.dtype, device: torch.device) -> None:
        self.n_columns = n_columns
        self._device = device
        self._windows = [config.window(layer) for layer in range(config.n_layer)]
        shapes = [(2, n_rows, config.n_kv_head, _within(window, n_columns), config.d_head) for window in self._windows]
        self._layers = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]

    def grow(self, n_columns: int) -> None:
        for layer, (kv, window) in enumerate(zip(self._layers, self._windows, strict=True)):
            self._layers[layer] = F.pad(kv, (0, 0, 0, _within(window, n_columns) - kv.shape[3]))
        self.n_columns = n_columns

    def fill(self, rows: np.ndarray, prefill: Prefill, prompts: np.ndarray) -> None:
        """Start each of `rows` with the prompt of that place in `prefill`."""
        lengths = prefill.lengths[prompts]
        owners = np.repeat(np.arange(len(rows)), lengths)
        positions = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
        places = {}
        for window in set(self._windows):
            columns = positions % (window or self.n_columns)
            listed = np.stack([rows[owners], columns, prefill.starts[prompts][owners] + positions])
            places[window] = to_device(listed[:, lengths[owners] - positions <= (window or np.inf)], self._device)
        for kv, window, computed in zip(self._layers, self._windows, prefill.layers, strict=False):
            into_rows, into_columns, sources = places[window]
            kv.transpose(2, 3)[:, into_rows, into_columns] = computed[:, sources]

    def move(self, sources: np.ndarray, targets: np.ndarray, n_columns: int) -> None:
        source_rows, target_rows = to_device(np.stack([sources, targets]), self._device)
        for kv in self._layers:
            used = kv[:, :, :, :n_columns]
            used.index_copy_(1, target_rows, used.index_select(1, source_rows))

    def at(self, positions: Tensor, n_columns: int) -> "_Step":
        """The attention of the first rows, each at its position. All of those lie below `n_columns`."""
        rows = torch.arange(len(positions), device=self._device)
        is_unseen = torch.arange(n_columns, device=self._device) > positions[:, None, None, None]
        mask = torch.zeros_like(is_unseen, dtype=self._layers[0].dtype).masked_fill_(is_unseen, -torch.inf)
        places = {window: (positions % (window or n_columns), mask[..., :window]) for window in set(self._windows)}
        layers = [kv[:, : len(rows), :, :n_columns] for kv in self._layers]
        return _Step([_Layer(kv, rows, *places[window]) for kv, window in zip(layers, self._windows, strict=True)])


def _within(window: int | None, n_columns: int) -> int:
    return min(window or n_columns, n_columns)


class _Layer(NamedTuple):
    kv: Tensor  # (2, rows, heads, columns, d_head)
    rows: Tensor
    columns: Tensor  # where each row's new key goes
    mask: Tensor  # (rows, 1, 1, columns)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.kv.transpose(2, 3)[:, self.rows, self.columns] = torch.stack([k, v])
        grouped = q.unflatten(1, (k.shape[1], -1))  # the heads that share keys act as several queries
        return F.scaled_dot_product_attention(grouped, self.kv[0], self.kv[1], self.mask).flatten(1, 2)


class _Step(NamedTuple):
    layers: list[Any]

    def of_layer(self, layer: int, window: int | None, d_head: int, device: torch.device) -> Attend:
        return self.layers[layer]

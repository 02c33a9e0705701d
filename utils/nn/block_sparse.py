"""The attention of utils/nn/attention.py as one flex_attention kernel over the whole batch, for compiled CUDA runs."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from utils.data.batch import Segment

_TILE = 128


class BlockSparseAttention:
    """Masks are made here, once for all layers, so that a compiled block has no break in its graph."""

    def __init__(self, segments: tuple[Segment, ...], windows: Iterable[int | None], device: torch.device) -> None:
        self.masks = {window: _block_mask(_visible_keys(segments, window), device) for window in set(windows)}

    @staticmethod
    def suits(n_positions: int, d_head: int) -> bool:
        """The kernel needs heads of 16 features, and fewer positions would compile another one, for decoding."""
        return n_positions > _TILE and d_head >= 16

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, layer: int) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # (1, heads, positions, d_head)
        attended = flex_attention(q, k, v, block_mask=self.masks[window], enable_gqa=True)
        assert isinstance(attended, Tensor)
        return attended[0].transpose(0, 1)


def _visible_keys(segments: tuple[Segment, ...], window: int | None) -> np.ndarray:
    """(3, positions). A query sees the keys from `first` to itself, except [gap, gap_end): its branch's other side."""
    parts, start = [], 0
    for trunk, shared, branch in segments:
        position = np.concatenate([np.arange(trunk), shared + np.arange(branch)])
        is_branch = np.arange(trunk + branch) >= trunk
        earliest = np.maximum(0, position + 1 - (window or trunk + branch))
        first = earliest + (trunk - shared) * (is_branch & (earliest >= shared))
        parts.append(start + np.stack([first, shared * is_branch, trunk * is_branch]))
        start += trunk + branch
    return np.concatenate(parts, axis=1).astype(np.int32)


def _block_mask(visible: np.ndarray, device: torch.device) -> BlockMask:
    """Tiles are sorted from each query's bounds: `create_block_mask` would try every pair of positions."""
    n = visible.shape[1]
    bounds = torch.from_numpy(
        np.pad(np.vstack([visible, np.arange(n, dtype=np.int32)]), ((0, 0), (0, -n % _TILE)), "edge")
    )
    bounds = bounds.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else bounds
    first, gap, gap_end, last = bounds[:, :, None]  # each (queries, 1)
    tile = torch.arange(0, n, _TILE, device=device)

    def in_each_tile(start: Tensor, stop: Tensor) -> Tensor:
        return (stop.minimum(tile + _TILE) - start.maximum(tile)).clamp(min=0)

    n_seen = in_each_tile(first, last + 1) - in_each_tile(gap.maximum(first), gap_end)
    n_seen = n_seen.unflatten(0, (-1, _TILE)).sum(dim=1)[None, None]  # (1, 1, query tiles, key tiles)
    is_full = n_seen == _TILE * _TILE

    def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
        return tiles.sum(dim=-1).int(), tiles.int().argsort(dim=-1, descending=True, stable=True).int()

    firsts, gaps, gap_ends = (row.clone() for row in bounds[:3])  # the compiler takes no views of one tensor

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (firsts[query] <= key) & (key <= query) & ((key < gaps[query]) | (gap_ends[query] <= key))

    return BlockMask.from_kv_blocks(*listed((n_seen > 0) & ~is_full), *listed(is_full), _TILE, is_visible, (n, n))

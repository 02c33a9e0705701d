"""Causal attention within the segments of a flat batch, with no queries x keys mask but for short segments.

CUDA in 16 bits has a variable-length kernel. Elsewhere, a branch or a sliding window is computed a tile of queries at a
time, against just the keys that the tile sees. Every tile's mask is a corner of one band, so memory is linear.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import funcy
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.batch import Segment, to_device

# q, k, v -> the attended values. Each is (positions, heads, d_head); k and v may have fewer heads.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_MIN_QUERIES, _MAX_QUERIES = 64, 512  # in a tile; half a window, if that lies between
_MAX_SEQUENCES = 65_535  # in one call of a CUDA kernel. A depth decoder has one for each frame
_SHORT_SEGMENT = 128  # positions; on a CPU, padding such a one costs less than a call of its own
_FEW_SHAPES = 4  # equal segments share a call, so with this few kinds there is nothing to save


class Attention(Protocol):
    """Where a pass's keys lie: in its own segments, or in a cache."""

    def of_layer(self, layer: int, window: int | None, d_head: int, device: torch.device) -> Attend: ...


class SegmentAttention:
    """Serves one pass. What a batch needs is made here, outside the blocks, so that one compiled block serves all."""

    def __init__(self, segments: tuple[Segment, ...]) -> None:
        self._segments = segments
        self._by_window: dict[int | None, Attend] = {}

    def of_layer(self, layer: int, window: int | None, d_head: int, device: torch.device) -> Attend:
        if window not in self._by_window:
            if _has_flash(device, d_head) and sum(1 + len(one.branches) for one in self._segments) <= _MAX_SEQUENCES:
                self._by_window[window] = _VarlenAttention.of(self._segments, window, device)  # type: ignore[assignment]
            elif device.type == "cpu" and _are_short_and_uneven(self._segments):
                self._by_window[window] = _PaddedAttention(self._segments, window)
            else:
                self._by_window[window] = TiledAttention(self._segments, window)
        return self._by_window[window]


def _has_flash(device: torch.device, d_head: int) -> bool:
    """FlashAttention takes 16-bit values, on Ampere or later."""
    if device.type != "cuda" or not torch.is_autocast_enabled("cuda"):
        return False
    return torch.cuda.get_device_capability(device)[0] >= 8 and d_head % 8 == 0 and d_head <= 192


class _VarlenAttention(NamedTuple):
    """One FlashAttention call for the batch. A branch is a sequence whose keys start with the prefix that it shares."""

    kernel: Callable[..., Any]
    key_places: Tensor  # each sequence's keys, end to end
    query_bounds: Tensor  # (sequences + 1,)
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    n_earlier: int  # keys that a query sees before its own

    @classmethod
    def of(cls, segments: tuple[Segment, ...], window: int | None, device: torch.device) -> "_VarlenAttention":
        n_queries, keys, offset = [], [], 0
        for segment in segments:
            for shared, start, stop in segment.runs():
                n_queries.append(stop - start)
                keys.append(offset + np.concatenate([np.arange(shared), np.arange(start, stop)]))
            offset += segment.n_positions
        n_keys = [len(places) for places in keys]
        return cls(
            kernel=_varlen_kernel(),
            key_places=to_device(np.concatenate(keys), device),
            query_bounds=to_device(np.cumsum([0, *n_queries], dtype=np.int32), device),
            key_bounds=to_device(np.cumsum([0, *n_keys], dtype=np.int32), device),
            most_queries=max(n_queries),
            most_keys=max(n_keys),
            n_earlier=window - 1 if window else max(n_keys),
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The kernel takes a sequence's queries to be the last of its keys' positions."""
        k, v = k.index_select(0, self.key_places), v.index_select(0, self.key_places)
        bounds = (self.query_bounds, self.key_bounds, self.most_queries, self.most_keys)
        return self.kernel(q, k, v, *bounds, window_size=(self.n_earlier, 0))


@cache
def _varlen_kernel() -> Callable[..., Any]:
    from torch.nn.attention.varlen import varlen_attn  # imports the compiler, which takes seconds

    if "enable_gqa" not in inspect.signature(varlen_attn).parameters:  # torch 2.11 groups queries unasked
        return varlen_attn
    return partial(varlen_attn, enable_gqa=True)


def _never_compiled(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Its shapes change with every batch. torch.compiler.disable would import the compiler, which takes seconds."""
    disabled = torch._disable_dynamo(method)
    return lambda *arguments: (disabled if torch.compiler.is_compiling() else method)(*arguments)


def _are_short_and_uneven(segments: tuple[Segment, ...]) -> bool:
    shapes = set(segments)
    return len(shapes) > _FEW_SHAPES and max(shape.n_positions for shape in shapes) <= _SHORT_SEGMENT


class _PaddedAttention:
    """One call for the batch, with its segments side by side."""

    def __init__(self, segments: tuple[Segment, ...], window: int | None) -> None:
        lengths = np.array([segment.n_positions for segment in segments])
        columns = np.arange(lengths.max())
        is_real = columns < lengths[:, None]  # (segments, columns)
        self._places = torch.from_numpy((lengths.cumsum()[:, None] - lengths[:, None] + columns) * is_real)
        self._real = torch.from_numpy(np.flatnonzero(is_real))

        n_shared, starts = np.zeros((2, *is_real.shape, 1), np.int64)  # of each query's run
        for i, segment in enumerate(segments):
            for shared, start, _ in segment.runs():
                n_shared[i, start:], starts[i, start:] = shared, start
        is_seen = (columns < n_shared) | ((columns >= starts) & (columns <= columns[:, None]))
        if window:
            positions = n_shared + columns[:, None] - starts
            is_seen &= positions - positions.swapaxes(1, 2) < window
        self._mask = torch.where(torch.from_numpy(is_seen[:, None]), 0.0, -torch.inf)

    @_never_compiled
    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        def padded(x: Tensor) -> Tensor:
            """(segments, heads, columns, d_head)."""
            return x.float().index_select(0, self._places.flatten()).unflatten(0, self._places.shape).transpose(1, 2)

        with torch.autocast("cpu", enabled=False):  # on short rows, the kernel is several times slower in bfloat16
            attended = F.scaled_dot_product_attention(padded(q), padded(k), padded(v), self._mask, enable_gqa=True)
        return attended.transpose(1, 2).flatten(0, 1).index_select(0, self._real).type_as(q)


class _Tile(NamedTuple):
    """The same places in each of `n` equal segments, which lie end to end in `span`."""

    span: slice
    n: int
    queries: slice
    keys: list[slice]  # the queries are the last of them
    is_masked: bool  # or else plainly causal

    def of(self, x: Tensor, places: slice) -> Tensor:
        """A view: (positions, heads, d_head) -> (n, heads, places, d_head)."""
        return x[self.span].unflatten(0, (self.n, -1))[:, places].transpose(1, 2)

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def at_keys(x: Tensor) -> Tensor:
            parts = [self.of(x, places) for places in self.keys]
            return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)

        return self.of(q, self.queries), at_keys(k), at_keys(v)


class TiledAttention:
    def __init__(self, segments: tuple[Segment, ...], window: int | None) -> None:
        self._segments, self._window = segments, window
        self._band: Tensor | None = None
        self.tiles: list[_Tile] = []

    @_never_compiled
    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self.tiles:
            self.tiles = list(_tiles(self._segments, self._window, is_fused=_has_fused_kernel(q)))
            self._band = _band(self.tiles, self._window, q)
        return _Tiled.apply(q, k, v, self)

    def mask(self, tile: _Tile, q: Tensor, k: Tensor) -> Tensor | None:
        return self._band[-q.shape[2] :, -k.shape[2] :] if self._band is not None and tile.is_masked else None


def _tiles(segments: tuple[Segment, ...], window: int | None, is_fused: bool) -> Iterator[_Tile]:
    """A kernel that `is_fused` takes a causal run of any length whole."""
    size = min(_MAX_QUERIES, max(_MIN_QUERIES, window // 2)) if window else _MAX_QUERIES
    start = 0
    groups = (funcy.chunks(_MAX_SEQUENCES, equal) for _, equal in itertools.groupby(segments))
    for segment, *others in funcy.cat(groups):
        n = 1 + len(others)
        span = slice(start, start + n * segment.n_positions)
        start = span.stop
        for n_prefix, first, end in segment.runs():
            n_plain = 0 if n_prefix else min(end - first, window or end, end if is_fused else size)
            if n_plain:
                opening = slice(first, first + n_plain)
                yield _Tile(span, n, opening, [opening], is_masked=False)
            for query in range(first + n_plain, end, size):
                stop = min(query + size, end)
                n_earlier = window - 1 if window else end
                n_of_prefix = min(n_prefix, n_earlier - (query - first))
                keys = [slice(n_prefix - n_of_prefix, n_prefix)] if n_of_prefix > 0 else []
                keys.append(slice(max(first, query - n_earlier), stop))
                yield _Tile(span, n, slice(query, stop), keys, is_masked=True)


def _band(tiles: list[_Tile], window: int | None, like: Tensor) -> Tensor | None:
    """0 where a query sees a key, and else -inf. Its last row and its last column are the same position."""
    masked = [tile for tile in tiles if tile.is_masked]
    if not masked:
        return None
    n_queries = max(tile.queries.stop - tile.queries.start for tile in masked)
    n_keys = max(sum(places.stop - places.start for places in tile.keys) for tile in masked)
    own = n_keys - n_queries  # the diagonal of each query's own key
    band = like.new_full((n_queries, n_keys), -torch.inf).triu_(own + 1)
    return band + like.new_full(band.shape, -torch.inf).tril_(own - window) if window else band


class _Tiled(torch.autograd.Function):
    """Keeps q, k and v once. Autograd would keep each tile's own keys, and on MPS its scores."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, attention: TiledAttention) -> Tensor:
        attended, log_totals = torch.empty_like(q), []
        for tile in attention.tiles:
            inputs = tile.inputs(q, k, v)
            mask = attention.mask(tile, *inputs[:2])
            if _has_fused_kernel(q):
                kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
                output, log_total = kernel(*inputs, is_causal=mask is None, attn_mask=mask)
                log_totals.append(log_total)
            else:
                output = _any_device(*inputs, mask)
            tile.of(attended, tile.queries).copy_(output)
        ctx.attention = attention
        ctx.save_for_backward(q, k, v, attended, *log_totals)
        return attended

    @staticmethod
    def backward(ctx: Any, d_attended: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, attended, *log_totals = ctx.saved_tensors
        d_q = torch.empty_like(q)
        d_k, d_v = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))  # many tiles add to a key
        for tile, log_total in itertools.zip_longest(ctx.attention.tiles, log_totals):
            inputs, d_output = tile.inputs(q, k, v), tile.of(d_attended, tile.queries)
            mask = ctx.attention.mask(tile, *inputs[:2])
            if log_total is None:
                with torch.enable_grad():
                    leaves = [x.detach().requires_grad_() for x in inputs]
                    gradients = torch.autograd.grad(_any_device(*leaves, mask), leaves, d_output)  # type: ignore[call-arg]
            else:
                kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
                # In bfloat16 this kernel is no faster on long tiles, and several times slower on short ones.
                values = (x.float() for x in (d_output, *inputs, tile.of(attended, tile.queries)))
                mask = None if mask is None else mask.float()
                gradients = kernel(*values, log_total, 0.0, mask is None, attn_mask=mask)
            tile.of(d_q, tile.queries).copy_(gradients[0])
            lengths = [places.stop - places.start for places in tile.keys]
            for total, gradient in zip((d_k, d_v), gradients[1:], strict=True):
                for places, part in zip(tile.keys, gradient.split(lengths, dim=2), strict=True):
                    tile.of(total, places).add_(part)
        return d_q, d_k, d_v, None


def _has_fused_kernel(q: Tensor) -> bool:
    """The CPU's takes a mask and grouped queries, and keeps no scores. Elsewhere, backward repeats each tile."""
    return q.is_cpu


def _any_device(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    mask = None if mask is None else mask.clone()  # CUDA needs an aligned address, and a corner of the band has none
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)

"""Causal attention within the segments of a flat batch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from utils.data.batch import Segment


class SegmentAttention:
    """One kernel call for each run of equal segments, and one for each branch. Serves all layers of a pass."""

    def __init__(self, segments: tuple[Segment, ...]) -> None:
        self._runs = [(segment, len(list(equal))) for segment, equal in itertools.groupby(segments)]
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    @torch.compiler.disable  # its shapes change with every batch
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, layer: int) -> Tensor:
        """q is (positions, heads, d_head), as is the result; k and v may have fewer heads."""
        sizes = [n * (segment.trunk + segment.branch) for segment, n in self._runs]
        outputs = []
        # split, unlike slicing, has a backward pass that fills each gradient once.
        for (segment, n), *qkv in zip(self._runs, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
            q, k, v = (x.unflatten(0, (n, -1)) for x in qkv)  # (n, length, heads, d_head)
            if not segment.branch:
                outputs.append(self._attend(q, k, v, window).flatten(0, 1))
                continue
            lengths = [segment.trunk, segment.branch]
            (q, branch_q), (k, branch_k), (v, branch_v) = (x.split(lengths, dim=1) for x in (q, k, v))
            branch_k = torch.cat([k[:, : segment.shared], branch_k], dim=1)
            branch_v = torch.cat([v[:, : segment.shared], branch_v], dim=1)
            both = [self._attend(q, k, v, window), self._attend(branch_q, branch_k, branch_v, window)]
            outputs.append(torch.cat(both, dim=1).flatten(0, 1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        """The queries are the last of the keys' positions."""
        n_queries, n_keys = q.shape[1], k.shape[1]
        mask = None
        if n_queries < n_keys or (window and window < n_keys):
            key = (n_queries, n_keys, window)
            if key not in self._masks:
                self._masks[key] = _mask(n_queries, n_keys, window, q)
            mask = self._masks[key]
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if q.is_cuda and (mask is not None or not _has_flash(q)):  # CUDA's other fused kernel doesn't group queries
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True).transpose(1, 2)


def _has_flash(q: Tensor) -> bool:
    return q.dtype != torch.float32 and torch.cuda.get_device_capability(q.device)[0] >= 8


def _mask(n_queries: int, n_keys: int, window: int | None, like: Tensor) -> Tensor:
    keys = torch.arange(n_keys, device=like.device)
    distance = keys[n_keys - n_queries :, None] - keys
    return like.new_zeros(distance.shape).masked_fill((distance < 0) | (distance >= (window or n_keys)), -torch.inf)

"""Cross-entropy of the scored positions, with bounded memory for logits."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_LOGITS = 1 << 25  # held at once


class Head(NamedTuple):
    weight: Tensor  # (padded vocabulary, n_embd)
    n_ids: int  # ids from here on are filler or padding, and get no probability

    def logits(self, hidden: Tensor) -> Tensor:
        bias = None
        if self.n_ids < len(self.weight):
            bias = self.weight.new_zeros(len(self.weight))
            bias[self.n_ids :] = -torch.inf
        return F.linear(hidden, self.weight, bias).float()


def sum_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64


def summed_cross_entropy(
    hidden: Tensor, heads: Mapping[str, Head], targets: Mapping[str, Tensor], n_rows: int, z_loss_scale: float
) -> Tensor:
    """(rows, streams). The z-loss adds only its gradient, so that reported losses stay comparable."""
    keep = sum(listed.shape[1] * len(heads[stream].weight) for stream, listed in targets.items()) <= MAX_LOGITS
    exact, device = sum_dtype(hidden.device), hidden.device.type
    is_mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if is_mixed else hidden.dtype
    sums = []
    for stream, (positions, ids, rows) in targets.items():
        scored, (weight, n_ids) = hidden.index_select(0, positions).to(dtype), heads[stream]
        losses = _CrossEntropy.apply(scored, weight.to(dtype), ids[:, None], n_ids, z_loss_scale, keep)
        sums.append(hidden.new_zeros(n_rows, dtype=exact).index_add(0, rows, losses[:, 0].to(exact)))
    return torch.stack(sums, dim=1)


class _CrossEntropy(torch.autograd.Function):
    """Works in place on one chunk of logits at a time. Unless it may `keep` them, backward makes them again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, n_ids: int, z_scale: float, keep: bool
    ) -> Tensor:
        losses, log_totals = (torch.empty_like(ids, dtype=torch.float32) for _ in range(2))  # (positions, 1)
        for part, logits in _chunks_of_logits(hidden, weight, n_ids):
            picked = logits.gather(1, ids[part])
            losses[part] = -torch.log_softmax(logits, dim=1, out=logits).gather(1, ids[part])
            log_totals[part] = picked + losses[part]
        ctx.n_ids = n_ids
        ctx.save_for_backward(hidden, weight, ids, 1 + 2 * z_scale * log_totals, logits if keep else None)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, ids, z_factor, kept = ctx.saved_tensors
        d_hidden, d_weight = torch.empty_like(hidden), torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for part, logits in _chunks_of_logits(hidden, weight, ctx.n_ids) if kept is None else [(slice(0, None), kept)]:
            # Kept log-probabilities have the same softmax as their logits.
            d_logits = torch.softmax(logits, dim=1, out=logits).mul_(d_losses[part] * z_factor[part])
            d_logits = d_logits.scatter_add_(1, ids[part], -d_losses[part]).to(weight.dtype)
            torch.mm(d_logits, weight, out=d_hidden[part])
            if d_weight is not None:
                torch.addmm(d_weight, d_logits.T, hidden[part], beta=1 if part.start else 0, out=d_weight)
        return d_hidden, d_weight, None, None, None, None


def _chunks_of_logits(hidden: Tensor, weight: Tensor, n_ids: int) -> Iterator[tuple[slice, Tensor]]:
    """Each overwrites the last. Fresh tensors would fragment a CPU's heap, until it was as large as all the logits."""
    size = max(1, MAX_LOGITS // len(weight))
    products = hidden.new_empty(min(size, len(hidden)), len(weight))
    in_float32 = products.float()  # the same tensor, unless precision is mixed
    for i, chunk in enumerate(hidden.split(size)):
        logits = in_float32[: len(chunk)].copy_(torch.mm(chunk, weight.T, out=products[: len(chunk)]))
        logits[:, n_ids:] = -torch.inf
        yield slice(i * size, (i + 1) * size), logits

"""Cross-entropy of the scored positions, with bounded memory for logits."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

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
    """(rows, streams). Past the bound, logits are made in chunks, and made again in the backward pass."""
    n_logits = sum(listed.shape[1] * len(heads[stream].weight) for stream, listed in targets.items())
    recompute = torch.is_grad_enabled() and n_logits > MAX_LOGITS
    exact = sum_dtype(hidden.device)
    sums = []
    for stream, (positions, ids, rows) in targets.items():
        head = heads[stream]
        size = max(1, MAX_LOGITS // len(head.weight))
        losses = []
        for chunk in zip(hidden.index_select(0, positions).split(size), ids.split(size), strict=True):
            arguments = (*chunk, head, z_loss_scale)
            losses.append(checkpoint(_losses, *arguments, use_reentrant=False) if recompute else _losses(*arguments))
        sums.append(hidden.new_zeros(n_rows, dtype=exact).index_add(0, rows, torch.cat(losses).to(exact)))
    return torch.stack(sums, dim=1)


def _losses(hidden: Tensor, ids: Tensor, head: Head, z_loss_scale: float) -> Tensor:
    logits = head.logits(hidden)
    losses = F.cross_entropy(logits, ids, reduction="none")
    if z_loss_scale:
        z_loss = z_loss_scale * logits.logsumexp(dim=-1).square()
        losses = losses + (z_loss - z_loss.detach())  # only its gradient: reported losses stay comparable
    return losses

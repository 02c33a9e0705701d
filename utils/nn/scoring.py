"""Cross-entropy of the scored positions, with bounded memory for logits."""

from collections.abc import Iterator, Mapping, Sequence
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


def product_dtype(x: Tensor) -> torch.dtype:
    """What autocast would make of `x` in a matrix product."""
    device = "cpu" if x.is_meta else x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def cross_entropies(
    hidden: Tensor, heads: Mapping[str, Head], targets: Mapping[str, Tensor], z_loss_scale: float = 0.0
) -> Tensor:
    """(targets,), stream after stream. The z-loss adds only its gradient, so that reported losses stay comparable."""
    chunks = list(_chunks([heads[stream] for stream in targets], list(targets.values())))
    return _CrossEntropy.apply(hidden, chunks, z_loss_scale, *(heads[stream].weight for stream in targets))


def summed_cross_entropy(
    hidden: Tensor, heads: Mapping[str, Head], targets: Mapping[str, Tensor], n_rows: int, z_loss_scale: float
) -> Tensor:
    """(rows, streams)."""
    return summed_by_row(cross_entropies(hidden, heads, targets, z_loss_scale), targets, n_rows)


def summed_by_row(losses: Tensor, targets: Mapping[str, Tensor], n_rows: int) -> Tensor:
    cells = torch.cat([rows * len(targets) + stream for stream, (_, _, rows) in enumerate(targets.values())])
    sums = losses.new_zeros(n_rows * len(targets), dtype=sum_dtype(losses.device))
    sums = sums.index_add(0, cells, losses.to(sums.dtype))
    return sums.view(n_rows, len(targets)).clone()  # FSDP warns of an output that is a view


class _Chunk(NamedTuple):
    """As many of a stream's targets as MAX_LOGITS allows."""

    stream: int
    positions: Tensor  # (n,)
    ids: Tensor  # (n, 1)
    n_ids: int
    width: int  # of the padded vocabulary

    @property
    def n_logits(self) -> int:
        return len(self.ids) * self.width


def _chunks(heads: list[Head], targets: list[Tensor]) -> Iterator[_Chunk]:
    """A stream with no targets still has one, so that its head gets a gradient."""
    for stream, ((weight, n_ids), listed) in enumerate(zip(heads, targets, strict=True)):
        for positions, ids, _ in listed.split(max(1, MAX_LOGITS // len(weight)), dim=1):
            yield _Chunk(stream, positions, ids[:, None], n_ids, len(weight))


class _CrossEntropy(torch.autograd.Function):
    """Each target's loss. Logits are worked on in place, and if there are too many to keep, backward makes them again.

    Only the products are in autocast's precision: gradients add up over chunks and streams in float32.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, chunks: list[_Chunk], z_scale: float, *weights: Tensor) -> Tensor:
        dtype = product_dtype(hidden)
        hidden, weights = hidden.to(dtype), tuple(weight.to(dtype) for weight in weights)
        keep = sum(chunk.n_logits for chunk in chunks) <= MAX_LOGITS
        losses, z_factors, kept = [], [], []
        for chunk, logits in zip(chunks, _logits(hidden, weights, chunks, keep), strict=True):
            picked = logits.gather(1, chunk.ids)
            losses.append(-torch.log_softmax(logits, dim=1, out=logits).gather(1, chunk.ids))
            z_factors.append(1 + 2 * z_scale * (picked + losses[-1]))
            if keep:  # log-probabilities have the same softmax as their logits
                kept.append(logits)
        ctx.chunks, ctx.n_streams = chunks, len(weights)
        ctx.save_for_backward(hidden, torch.cat(z_factors), *weights, *kept)
        return torch.cat(losses)[:, 0]

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, z_factors, *rest = ctx.saved_tensors
        weights, kept = rest[: ctx.n_streams], rest[ctx.n_streams :]
        sizes = [len(chunk.ids) for chunk in ctx.chunks]
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weights: list[Tensor | None] = [None] * len(weights)
        each_logits = kept or _logits(hidden, weights, ctx.chunks, keep=False)
        for chunk, logits, d_loss, z_factor in zip(
            ctx.chunks, each_logits, d_losses[:, None].split(sizes), z_factors.split(sizes), strict=True
        ):
            d_logits = torch.softmax(logits, dim=1, out=logits).mul_(d_loss * z_factor)
            d_logits = d_logits.scatter_add_(1, chunk.ids, -d_loss).to(hidden.dtype)
            d_hidden.index_add_(0, chunk.positions, (d_logits @ weights[chunk.stream]).float())
            if ctx.needs_input_grad[3 + chunk.stream]:
                scored = hidden.index_select(0, chunk.positions)
                d_weights[chunk.stream] = _add_product(d_weights[chunk.stream], d_logits.T, scored)
        return d_hidden, None, None, *d_weights


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)


def _logits(hidden: Tensor, weights: Sequence[Tensor], chunks: list[_Chunk], keep: bool) -> Iterator[Tensor]:
    """In float32. Unless they are to be kept, each overwrites the last: fresh ones would fragment a CPU's heap."""
    products = hidden.new_empty(0 if keep else max(chunk.n_logits for chunk in chunks))
    in_float32 = products if hidden.dtype == torch.float32 else torch.empty_like(products, dtype=torch.float32)
    for chunk in chunks:
        scored, weight = hidden.index_select(0, chunk.positions), weights[chunk.stream]
        if keep:
            logits = (scored @ weight.T).float()
        else:
            raw = torch.mm(scored, weight.T, out=products[: chunk.n_logits].view(-1, chunk.width))
            logits = in_float32[: chunk.n_logits].view_as(raw).copy_(raw)
        logits[:, chunk.n_ids :] = -torch.inf
        yield logits

"""The terms of the decision loss, each for every row."""

import torch
import torch.nn.functional as F
from torch import Tensor


def is_right(logits: Tensor, targets: Tensor) -> Tensor:
    """Whether the top answer is the target's, or one of several that tie there."""
    return targets.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0] == targets.amax(dim=1)


def loss_terms(logits: Tensor, confidence: Tensor, targets: Tensor, is_ordered: Tensor) -> dict[str, Tensor]:
    """`logits` and `targets` are (rows, options). Options that tie for the target's top share the hard label."""
    log_p = logits.log_softmax(dim=1)
    p, hard = log_p.exp(), F.normalize((targets == targets.amax(dim=1, keepdim=True)).to(log_p.dtype), p=1)
    places = torch.arange(logits.shape[1], device=logits.device, dtype=log_p.dtype)
    distances = hard @ (places[:, None] - places).abs()  # of each option from the hard label
    return {
        "soft": -(targets * log_p).sum(dim=1),
        "hard": -(hard * log_p).sum(dim=1),
        "brier": (p - targets).square().sum(dim=1),
        "ord": (p * distances).sum(dim=1) * is_ordered,
        "conf": F.binary_cross_entropy_with_logits(
            confidence, is_right(logits, targets).to(confidence.dtype), reduction="none"
        ),
    }

"""Preference losses, as pure functions of log-probabilities. Each gives one value for each pair.

h = (log p(chosen) - log ref(chosen)) - (log p(rejected) - log ref(rejected))
"""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from utils.errors import UserError

LossType = Literal["ipo", "sigmoid"]


def ipo_loss(h: Tensor, beta: float) -> Tensor:
    """Azar et al. 2023, equation 17."""
    return (h - 1 / (2 * beta)) ** 2


def sigmoid_loss(h: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """Rafailov et al. 2023, equation 7. A share `label_smoothing` of the labels is taken to be flipped."""
    return -(1 - label_smoothing) * F.logsigmoid(beta * h) - label_smoothing * F.logsigmoid(-beta * h)


def preference_loss(loss_type: LossType, logp: Tensor, ref_logp: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """`logp` and `ref_logp` are (pairs, 2): rejected, chosen."""
    rejected, chosen = (logp - ref_logp).unbind(dim=1)
    h = chosen - rejected
    return ipo_loss(h, beta) if loss_type == "ipo" else sigmoid_loss(h, beta, label_smoothing)


def check_loss_settings(loss_type: LossType, label_smoothing: float) -> None:
    if label_smoothing and loss_type != "sigmoid":
        raise UserError(f"loss_type={loss_type} ignores label_smoothing. Leave it out, or use --loss_type=sigmoid.")
    if label_smoothing >= 0.5:
        raise UserError(
            f"label_smoothing={label_smoothing} would prefer neither side, or the wrong one. Keep it below 0.5."
        )


def log_probabilities(losses: Tensor, counts: Tensor, weights: Tensor, reduction: Literal["mean", "sum"]) -> Tensor:
    """Each stream's mean cross-entropy and number of targets, (rows, streams) -> (pairs, 2): rejected, chosen."""
    return -((losses * counts if reduction == "sum" else losses) @ weights).view(-1, 2)

"""A pair's log-probabilities, and the preference losses as pure functions of them. Each gives a value for each pair.

A side's ratio is log p - log ref, and h is the chosen side's ratio minus the rejected side's.
"""

from typing import Any, Literal, NamedTuple, assert_never

import torch
import torch.nn.functional as F
from torch import Tensor

from utils.errors import UserError
from utils.train.interfaces import Mean

LossType = Literal["ipo", "sigmoid", "hinge", "robust", "apo_zero", "simpo", "orpo"]
REFERENCE_FREE = ("simpo", "orpo")
_DEFAULT_SIMPO_GAMMA = 0.5
_ROUNDING = 1e-6  # relative: a margin this small is float32's noise, and counts as a tie on every layout


def _ipo(h: Tensor, beta: float) -> Tensor:
    """Azar et al. 2023, equation 17."""
    return (h - 1 / (2 * beta)) ** 2


def _sigmoid(h: Tensor, beta: float, flipped: float) -> Tensor:
    """Rafailov et al. 2023, equation 7, with the labels smoothed by the share `flipped`."""
    return -(1 - flipped) * F.logsigmoid(beta * h) - flipped * F.logsigmoid(-beta * h)


def _hinge(h: Tensor, beta: float) -> Tensor:
    """Liu et al. 2023 (RSO), equation 10: SLiC's hinge on ratios."""
    return F.relu(1 - beta * h)


def _robust(h: Tensor, beta: float, flipped: float) -> Tensor:
    """Chowdhury et al. 2024, the rDPO loss: unbiased when the share `flipped` of the labels is wrong."""
    return (-(1 - flipped) * F.logsigmoid(beta * h) + flipped * F.logsigmoid(-beta * h)) / (1 - 2 * flipped)


def _apo_zero(chosen_ratio: Tensor, rejected_ratio: Tensor, beta: float) -> Tensor:
    """D'Oosterlinck et al. 2024, equation 7, plus 1: the chosen side goes up and the rejected side down."""
    return 1 - torch.sigmoid(beta * chosen_ratio) + torch.sigmoid(beta * rejected_ratio)


def _simpo(chosen: Tensor, rejected: Tensor, beta: float, gamma: float) -> Tensor:
    """Meng et al. 2024, equation 6, on mean log-probabilities."""
    return -F.logsigmoid(beta * (chosen - rejected) - gamma)


def _orpo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Hong et al. 2024, equations 6 and 7, on mean log-probabilities. beta is the paper's lambda."""

    def log_odds(logp: Tensor) -> Tensor:
        return logp - torch.log(-torch.expm1(logp.clamp(max=-1e-7)))  # certainty has infinite odds

    return -chosen - beta * F.logsigmoid(log_odds(chosen) - log_odds(rejected))


def preference_loss(
    loss_type: LossType, logp: Tensor, ref_logp: Tensor, beta: float, label_smoothing: float, gamma: float | None = None
) -> Tensor:
    """`logp` and `ref_logp` are (pairs, 2): rejected, chosen. A reference-free loss has a `ref_logp` of 0."""
    rejected, chosen = (logp - ref_logp).unbind(dim=1)
    match loss_type:
        case "ipo":
            return _ipo(chosen - rejected, beta)
        case "sigmoid":
            return _sigmoid(chosen - rejected, beta, label_smoothing)
        case "hinge":
            return _hinge(chosen - rejected, beta)
        case "robust":
            return _robust(chosen - rejected, beta, label_smoothing)
        case "apo_zero":
            return _apo_zero(chosen, rejected, beta)
        case "simpo":
            return _simpo(chosen, rejected, beta, _DEFAULT_SIMPO_GAMMA if gamma is None else gamma)
        case "orpo":
            return _orpo(chosen, rejected, beta)
    assert_never(loss_type)


def usual_settings(loss_type: str, reduction: str | None) -> dict[str, Any]:
    """The beta and the reduction that go with a loss. A margin of sums is far larger, and so takes a smaller beta."""
    reduction = reduction or ("mean" if loss_type in ("ipo", *REFERENCE_FREE) else "sum")
    beta = {"ipo": 5.0, "orpo": 0.1}.get(loss_type, 2.0 if reduction == "mean" else 0.1)
    return {"dpo_beta": beta, "logp_reduction": reduction}


def check_loss_settings(loss_type: LossType, reduction: str, label_smoothing: float, gamma: float | None) -> None:
    if label_smoothing and loss_type not in ("sigmoid", "robust"):
        raise UserError(f"loss_type={loss_type} ignores label_smoothing. Leave it out, or use sigmoid or robust.")
    if label_smoothing >= 0.5:
        raise UserError(f"label_smoothing={label_smoothing} prefers neither side, or the wrong one. Keep it below 0.5.")
    if gamma is not None and loss_type != "simpo":
        raise UserError(f"loss_type={loss_type} ignores simpo_gamma. Leave it out, or use --loss_type=simpo.")
    if loss_type in REFERENCE_FREE and reduction != "mean":
        raise UserError(f"loss_type={loss_type} is defined on mean log-probabilities. Use --logp_reduction=mean.")


class ScoredPairs(NamedTuple):
    logp: Tensor  # (pairs, 2): rejected, chosen
    ref_logp: Tensor
    chosen_loss: Tensor  # (pairs,): the policy's mean cross-entropy

    @classmethod
    def of(cls, losses: Tensor, ref_losses: Tensor, counts: Tensor, weights: Tensor, reduction: str) -> "ScoredPairs":
        """From each stream's mean cross-entropy and number of targets, (rows, streams). Row 2i + 1 is chosen."""

        def log_probabilities(means: Tensor) -> Tensor:
            return -((means * counts if reduction == "sum" else means) @ weights).view(-1, 2)

        return cls(log_probabilities(losses), log_probabilities(ref_losses), losses[1::2] @ weights)

    def is_likelier(self) -> Tensor:
        """Whether the policy prefers the chosen side."""
        return self.logp[:, 1] > self.logp[:, 0]

    def is_rewarded_more(self) -> Tensor:
        """Whether it has come to prefer the chosen side more than the reference did. A tie counts as wrong."""
        rejected, chosen = (self.logp.detach() - self.ref_logp).unbind(dim=1)
        return chosen - rejected > _ROUNDING * self.ref_logp.abs().sum(dim=1)

    def metrics(self, beta: float) -> dict[str, Mean]:
        rejected, chosen = (beta * (self.logp.detach() - self.ref_logp)).unbind(dim=1)
        values = {
            "chosen_loss": self.chosen_loss,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "reward_margin": chosen - rejected,
            "reward_accuracy": self.is_rewarded_more(),
        }
        return {name: Mean.of(value) for name, value in values.items()}

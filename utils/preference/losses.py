"""A pair's log-probabilities, and the preference losses as pure functions of them. Each gives a value for each pair.

A loss gets each side's ratio, log p - log ref, in which log ref is 0 if it has no reference. To add one, write such a
function and give it a line in `LOSSES`.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import funcy
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError
from ..train.task import Mean

_ROUNDING = 1e-6  # relative: a margin this small is float32's noise, and counts as a tie on every layout


def _ipo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Azar et al. 2023, equation 17."""
    return (chosen - rejected - 1 / (2 * beta)) ** 2


def _sigmoid(chosen: Tensor, rejected: Tensor, beta: float, label_smoothing: float = 0.0) -> Tensor:
    """Rafailov et al. 2023, equation 7, with smoothed labels."""
    margin = beta * (chosen - rejected)
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def _hinge(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Liu et al. 2023 (RSO), equation 10: SLiC's hinge on ratios."""
    return F.relu(1 - beta * (chosen - rejected))


def _robust(chosen: Tensor, rejected: Tensor, beta: float, label_smoothing: float = 0.0) -> Tensor:
    """Chowdhury et al. 2024, the rDPO loss: unbiased when the share `label_smoothing` of the labels is wrong."""
    margin, flipped = beta * (chosen - rejected), label_smoothing
    return (-(1 - flipped) * F.logsigmoid(margin) + flipped * F.logsigmoid(-margin)) / (1 - 2 * flipped)


def _apo_zero(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """D'Oosterlinck et al. 2024, equation 7, plus 1: the chosen side goes up and the rejected side down."""
    return 1 - torch.sigmoid(beta * chosen) + torch.sigmoid(beta * rejected)


def _simpo(chosen: Tensor, rejected: Tensor, beta: float, simpo_gamma: float = 0.5) -> Tensor:
    """Meng et al. 2024, equation 6."""
    return -F.logsigmoid(beta * (chosen - rejected) - simpo_gamma)


def _orpo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Hong et al. 2024, equations 6 and 7. beta is the paper's lambda."""

    def log_odds(logp: Tensor) -> Tensor:
        return logp - torch.log(-torch.expm1(logp.clamp(max=-1e-7)))  # certainty has infinite odds

    return -chosen - beta * F.logsigmoid(log_odds(chosen) - log_odds(rejected))


class _Loss(NamedTuple):
    function: Callable[..., Tensor]
    reduction: str = "sum"  # the usual one
    beta: float | None = None  # the usual one; None: 0.1 on sums, whose margins are far larger, and 2 on means
    has_reference: bool = True  # one that has none is defined on mean log-probabilities


LOSSES = {
    "ipo": _Loss(_ipo, "mean", beta=5.0),
    "sigmoid": _Loss(_sigmoid),
    "hinge": _Loss(_hinge),
    "robust": _Loss(_robust),
    "apo_zero": _Loss(_apo_zero),
    "simpo": _Loss(_simpo, "mean", has_reference=False),
    "orpo": _Loss(_orpo, "mean", beta=0.1, has_reference=False),
}
LossType: TypeAlias = Literal[*LOSSES]  # type: ignore[valid-type]


def preference_loss(
    *,
    loss_type: str,
    dpo_beta: float,
    logp_reduction: str,
    label_smoothing: float = 0.0,
    simpo_gamma: float | None = None,
) -> Callable[[Tensor], Tensor]:
    """The loss that these settings name: (pairs, 2) of ratios, rejected and chosen -> (pairs,)."""
    loss = LOSSES[loss_type]
    options = funcy.select_values(
        funcy.notnone, {"label_smoothing": label_smoothing or None, "simpo_gamma": simpo_gamma}
    )
    if ignored := options.keys() - inspect.signature(loss.function).parameters.keys():
        raise UserError(f"loss_type={loss_type} ignores {min(ignored)}. Leave it out, or use another loss.")
    if label_smoothing >= 0.5:
        raise UserError(f"label_smoothing={label_smoothing} prefers neither side, or the wrong one. Keep it below 0.5.")
    if not loss.has_reference and logp_reduction != "mean":
        raise UserError(f"loss_type={loss_type} is defined on mean log-probabilities. Use --logp_reduction=mean.")
    return lambda ratios: loss.function(ratios[:, 1], ratios[:, 0], dpo_beta, **options)


def usual_settings(loss_type: str, logp_reduction: str | None = None) -> dict[str, Any]:
    """The beta and the reduction that go with a loss."""
    reduction = logp_reduction or LOSSES[loss_type].reduction
    return {"dpo_beta": LOSSES[loss_type].beta or (2.0 if reduction == "mean" else 0.1), "logp_reduction": reduction}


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

"""Fit a temperature for each type of question, and measure how far the probabilities can be trusted."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import funcy
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .model import NO_OPTION, is_right

MIN_ROWS = 20  # of a type, to fit it
_N_BINS = 15
_COVERAGES = (0.5, 0.8, 0.9, 0.95)  # shares of the rows that are answered


class Scored(NamedTuple):
    """What the model made of a row, before calibration."""

    type: str
    logits: list[float]
    confidence: float  # a logit
    target: list[float] | None
    label: str | None  # the name of the target's top option
    is_cut: bool


class Calibration(NamedTuple):
    temperature: float = 1.0
    # The confidence head has seen only training rows, where the model is right more often.
    confidence_scale: float = 1.0
    confidence_shift: float = 0.0

    def apply(self, logits: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities, and the chance that the top answer is right."""
        return (logits / self.temperature).log_softmax(dim=-1), (
            self.confidence_scale * confidence + self.confidence_shift
        ).sigmoid()


class Outcomes(NamedTuple):
    """Of one type's rows, after a calibration."""

    log_p: Tensor  # (rows, options)
    confidence: Tensor
    targets: Tensor
    is_right: Tensor

    @classmethod
    def of(cls, rows: Sequence[Scored], calibration: Calibration) -> "Outcomes":
        logits, confidence, targets = _stacked(rows)
        return cls(*calibration.apply(logits, confidence), targets, is_right(logits, targets).double())

    def accuracy_by_coverage(self) -> dict[str, Tensor]:
        """Of the surest 1, 2, ... rows, by each measure of sureness."""
        n_answered = torch.arange(1, len(self.is_right) + 1)
        return {
            name: self.is_right[sureness.argsort(descending=True, stable=True)].cumsum(dim=0) / n_answered
            for name, sureness in (("confidence", self.confidence), ("probability", self.top_answers()[0]))
        }

    def top_answers(self) -> tuple[Tensor, Tensor]:
        """The probability of each row's top answer, and the share of the target that lies on it."""
        log_p, top = self.log_p.max(dim=1, keepdim=True)
        return log_p[:, 0].exp(), self.targets.gather(1, top)[:, 0]


def by_type(rows: Sequence[Scored]) -> dict[str, list[Scored]]:
    return dict(sorted(funcy.group_by(lambda row: row.type, (row for row in rows if row.target)).items()))


def fit(rows: Sequence[Scored]) -> Calibration:
    """By the least log loss. As in Platt's method, targets are softened by one row's worth, so that a fit on rows
    that are all answered right doesn't claim certainty."""
    logits, confidence, targets = _stacked(rows)
    is_option, doubt = (logits > NO_OPTION).double(), 1 / (len(rows) + 2)
    softened = targets.lerp(F.normalize(is_option, p=1), doubt)
    rightness = is_right(logits, targets).double() * (1 - 2 * doubt) + doubt
    (log_temperature,) = _minimise(lambda x: F.cross_entropy(logits / x[0].clamp(-4, 4).exp(), softened), [0.0])
    line = _minimise(lambda x: F.binary_cross_entropy_with_logits(x[0] * confidence + x[1], rightness), [1.0, 0.0])
    return Calibration(float(np.exp(np.clip(log_temperature, -4, 4))), *line)


def measures(rows: Sequence[Scored], calibrations: Mapping[str, Calibration]) -> dict[str, Any]:
    """For each type: its figures before and after calibration, and its accuracy for each label."""
    results = {}
    for kind, own in by_type(rows).items():
        before, after = (Outcomes.of(own, one) for one in (Calibration(), calibrations.get(kind, Calibration())))
        by_label = funcy.group_values(zip((row.label for row in own), after.is_right.tolist(), strict=True))
        results[kind] = {
            "rows": len(own),
            "before": _figures(before, kind),
            "after": _figures(after, kind),
            "accuracy_by_coverage": {
                name: {str(share): float(curve[math.ceil(share * len(curve)) - 1]) for share in _COVERAGES}
                for name, curve in after.accuracy_by_coverage().items()
            },
            "accuracy_of_always_the_commonest_label": max(map(len, by_label.values())) / len(own),
            "by_label": {name: {"rows": len(x), "accuracy": float(np.mean(x))} for name, x in sorted(by_label.items())},
        }
    return results


def reliability(claimed: Tensor, observed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each of the equal bins that has rows: their share of all, their mean claim, and the mean outcome."""
    bins = (claimed * _N_BINS).long().clamp(max=_N_BINS - 1)
    counts, claims, outcomes = (bins.bincount(weights) for weights in (torch.ones_like(claimed), claimed, observed))
    return (counts / len(bins))[counts > 0], (claims / counts)[counts > 0], (outcomes / counts)[counts > 0]


def _figures(outcomes: Outcomes, kind: str) -> dict[str, float | None]:
    log_p, confidence, targets, right = outcomes
    figures = {
        "accuracy": right.mean(),
        "log_loss": -(targets * log_p).sum(dim=1).mean(),
        "brier": (log_p.exp() - targets).square().sum(dim=1).mean(),
        "calibration_error": _calibration_error(*outcomes.top_answers()),
        "confidence_calibration_error": _calibration_error(confidence, right),
        "confidence_auroc": _auroc(confidence, right > 0),
    }
    if kind == "score":
        expected = torch.stack([log_p.exp(), targets]) @ torch.arange(targets.shape[1]).double()
        figures["ordinal_error"] = (expected[0] - expected[1]).abs().mean()
        figures["correlation"] = expected.corrcoef()[0, 1] if len(targets) > 1 else torch.tensor(torch.nan)
    return {name: float(value) if value.isfinite() else None for name, value in figures.items()}


def _calibration_error(claimed: Tensor, observed: Tensor) -> Tensor:
    shares, claims, outcomes = reliability(claimed, observed)
    return shares @ (claims - outcomes).abs()


def _auroc(scores: Tensor, is_positive: Tensor) -> Tensor:
    """The chance that a positive scores above a negative, with a tie as a half."""
    negatives, positives = scores[~is_positive].sort().values, scores[is_positive]
    below = sum(torch.searchsorted(negatives, positives, right=side) for side in (False, True))
    return torch.as_tensor(below).double().mean() / 2 / len(negatives)


def _stacked(rows: Sequence[Scored]) -> tuple[Tensor, Tensor, Tensor]:
    logits = pad_sequence([torch.tensor(row.logits, dtype=torch.float64) for row in rows], True, NO_OPTION)
    targets = pad_sequence([torch.tensor(row.target, dtype=torch.float64) for row in rows], True)
    return logits, torch.tensor([row.confidence for row in rows], dtype=torch.float64), targets


@torch.enable_grad()
def _minimise(loss: Callable[[Tensor], Tensor], start: list[float]) -> list[float]:
    x = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([x], max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss(x)).backward()
        return value

    optimizer.step(closure)
    return x.tolist()

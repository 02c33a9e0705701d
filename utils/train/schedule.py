"""The learning rate at each step."""

import math
from dataclasses import dataclass, replace
from typing import Self

from utils.errors import UserError

_STABLE_SHARE = 0.8


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """utils/train/settings.py explains the fields."""

    kind: str
    peak: float
    min_lr: float | None
    target_lr: float | None
    warmup_iters: int
    warmup_ratio: float | None  # if given, it takes the place of `warmup_iters`
    stable_iters: int | None
    decay_iters: int  # shares are of this, so a run that is extended keeps its schedule

    def check(self) -> None:
        if self.kind != "constant" and (self.min_lr or 0) > self.peak:
            raise UserError(f"min_lr={self.min_lr:g} is above learning_rate={self.peak:g}. Lower min_lr.")
        if (self.kind == "converging") != (self.target_lr is not None):
            raise UserError("lr_schedule=converging and target_lr need each other. Give both, or neither.")
        if self.kind != "wsd" and self.stable_iters is not None:
            raise UserError(f"lr_schedule={self.kind} ignores stable_iters. Leave it out, or use --lr_schedule=wsd.")

    def with_peak(self, peak: float) -> Self:
        """For a part of the model with a rate of its own, whose floor keeps its proportion."""
        has_floor = self.min_lr is not None and self.peak > 0
        return replace(self, peak=peak, min_lr=peak * ((self.min_lr or 0) / self.peak) if has_floor else None)

    @property
    def floor(self) -> float:
        if self.target_lr is not None:
            return self.target_lr
        if self.kind == "constant":
            return self.peak
        return self.peak / 10 if self.min_lr is None else self.min_lr

    @property
    def ends_at_zero(self) -> bool:
        return self.floor == 0 < self.peak

    @property
    def warmup(self) -> int:
        if self.warmup_ratio is None:
            return self.warmup_iters
        return math.ceil(round(self.warmup_ratio * self.decay_iters, 6))

    @property
    def decay_start(self) -> int:
        if self.kind == "wsd" and self.stable_iters is None:
            return self.warmup + int(_STABLE_SHARE * max(0, self.decay_iters - self.warmup))
        return self.warmup + (self.stable_iters or 0)

    def rate(self, step: int) -> float:
        if step < self.warmup:
            return self.peak * (step + 1) / (self.warmup + 1)
        if step < self.decay_start:
            return self.peak
        if step >= self.decay_iters:
            return self.floor
        done = (step - self.decay_start) / (self.decay_iters - self.decay_start)
        left = (1 + math.cos(math.pi * done)) / 2 if self.kind in ("cosine", "converging") else 1 - done
        return self.floor + (self.peak - self.floor) * left

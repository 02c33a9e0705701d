"""The learning rate at each step."""

import math
from dataclasses import dataclass
from typing import Self

from configurator import Config
from utils.errors import UserError

_STABLE_SHARE = 0.8


@dataclass(frozen=True)
class Schedule:
    is_cosine: bool
    peak: float
    floor: float
    warmup_iters: int
    decay_start: int
    decay_iters: int

    @classmethod
    def of(cls, config: Config, decay_iters: int, own_peak: float | None = None) -> Self:
        """Shares are of `decay_iters`, so a run that is extended keeps its schedule. `own_peak` is a part's."""
        kind, peak, warmup = config.lr_schedule, config.learning_rate, config.warmup_iters
        floor = peak if kind == "constant" else peak / 10 if config.min_lr is None else config.min_lr
        if floor > peak:
            raise UserError(f"min_lr={floor:g} is above learning_rate={peak:g}. Lower min_lr.")
        if own_peak is not None:
            peak, floor = own_peak, own_peak * (floor / peak if peak else 0.1)
        if (kind == "converging") != (config.target_lr is not None):
            raise UserError("lr_schedule=converging and target_lr need each other. Give both, or neither.")
        if kind == "converging":
            floor = config.target_lr
        if uses_warmup_ratio(config):
            warmup = math.ceil(round(config.warmup_ratio * decay_iters, 6))
        if kind != "wsd" and config.stable_iters is not None:
            raise UserError(f"lr_schedule={kind} ignores stable_iters. Leave it out, or use --lr_schedule=wsd.")
        stable = config.stable_iters
        if stable is None:
            stable = int(_STABLE_SHARE * max(0, decay_iters - warmup)) * (kind == "wsd")
        return cls(kind in ("cosine", "converging"), peak, floor, warmup, warmup + stable, decay_iters)

    def rate(self, step: int) -> float:
        if step < self.warmup_iters:
            return self.peak * (step + 1) / (self.warmup_iters + 1)
        if step < self.decay_start:
            return self.peak
        if step >= self.decay_iters:
            return self.floor
        done = (step - self.decay_start) / (self.decay_iters - self.decay_start)
        return self.floor + (self.peak - self.floor) * (
            (1 + math.cos(math.pi * done)) / 2 if self.is_cosine else 1 - done
        )


def uses_warmup_ratio(config: Config) -> bool:
    """Of the two ways to give the warm-up, the later one counts, so that a flag overrides a config file."""
    stated = [name for name in config.given if name in ("warmup_iters", "warmup_ratio") and config[name] is not None]
    return stated[-1:] == ["warmup_ratio"]

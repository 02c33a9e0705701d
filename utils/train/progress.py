"""All that a checkpoint holds besides tensors, and the rules for early stopping, spikes and the loss scale."""

import math
from dataclasses import dataclass, field

_SPIKE_GRACE_STEPS = 300  # after the warm-up
_FAST, _SLOW = 0.9, 0.99
_STEPS_TO_DOUBLE_SCALE = 200


@dataclass
class Progress:
    """The data position and the random state follow from the seed and these counts."""

    iter: int = 0  # steps made
    n_tokens: int = 0
    n_cropped_tokens: int = 0
    best_loss: float | None = None
    best_iter: int | None = None
    n_judging_rows: int | None = None  # on which best_loss was measured
    gain_loss: float | None = None  # the last full validation loss that early stopping took for a gain
    gain_epoch: int = 0
    # Losses are sums, so this starts far below GradScaler's value, and is folded into the step's one division.
    loss_scale: float = 256.0
    n_finite_in_a_row: int = 0
    n_skipped_in_a_row: int = 0
    n_skipped: int = 0
    fast_loss: float | None = None
    slow_loss: float | None = None
    best_slow_loss: float | None = None
    rollbacks: list[list[int]] = field(default_factory=list)  # each: from, to

    @property
    def data_step(self) -> int:
        """Each rollback skips the data of the steps that it undid."""
        return self.iter + sum(start - end for start, end in self.rollbacks)

    @property
    def lr_factor(self) -> float:
        return 0.5 ** len(self.rollbacks)

    def count_step(self, is_finite: bool) -> None:
        self.n_finite_in_a_row = self.n_finite_in_a_row + 1 if is_finite else 0
        self.n_skipped_in_a_row = 0 if is_finite else self.n_skipped_in_a_row + 1
        self.n_skipped += not is_finite
        if not is_finite:
            self.loss_scale /= 2
        elif self.n_finite_in_a_row % _STEPS_TO_DOUBLE_SCALE == 0:
            self.loss_scale = min(2 * self.loss_scale, 65_536.0)

    def has_stalled(self, loss: float, epoch: int, patience: int, min_delta: float) -> bool:
        """A resumed run may judge an epoch again, which changes nothing."""
        if loss < (math.inf if self.gain_loss is None else self.gain_loss - min_delta):
            self.gain_loss, self.gain_epoch = loss, epoch
        return epoch - self.gain_epoch >= patience

    def is_spike(self, loss: float, factor: float, warmup_iters: int) -> bool:
        """Add a step's loss to the moving averages, and say whether the fast one has jumped."""
        self.fast_loss = loss if self.fast_loss is None else _FAST * self.fast_loss + (1 - _FAST) * loss
        self.slow_loss = loss if self.slow_loss is None else _SLOW * self.slow_loss + (1 - _SLOW) * loss
        self.best_slow_loss = min(self.slow_loss, self.best_slow_loss or self.slow_loss)
        return self.iter >= warmup_iters + _SPIKE_GRACE_STEPS and self.fast_loss > factor * self.best_slow_loss

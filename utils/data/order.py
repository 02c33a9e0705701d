"""The data order: a pure function of seed, epoch and position, which needs no table of the rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_ROUNDS = 6


def shuffled(positions: np.ndarray, n: int, seed: int, epoch: int) -> np.ndarray:
    """The examples at `positions` of a keyed permutation of range(n).

    A Feistel network permutes a range of 4^k >= n numbers. One that lands outside range(n) goes through again.
    """
    half = np.uint64(max(2, ((n - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.random.SeedSequence([seed, epoch]).generate_state(_ROUNDS, np.uint64)
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (scramble(right + key) & mask)
        values[pending] = left << half | right
        pending = values >= n
    return values.astype(np.int64)


def uniform(numbers: np.ndarray, n_draws: int, seed: int, epoch: int) -> np.ndarray:
    """(n_draws, len(numbers)) from [0, 1): each number's draws depend on it, the seed and the epoch alone."""
    keys = np.random.SeedSequence([seed, epoch, 1]).generate_state(n_draws, np.uint64)
    return (scramble(scramble(numbers.astype(np.uint64)) + keys[:, None]) >> np.uint64(11)) / 2.0**53


def scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: every bit of the input affects every bit of the output."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@dataclass(frozen=True)
class Mix:
    """An epoch draws so many examples of each part. It goes on where the last one stopped, so none is starved."""

    lengths: list[int]
    counts: list[int]
    seed: int

    def __len__(self) -> int:
        return sum(self.counts)

    def draws(self, indices: np.ndarray, epoch: int) -> Iterator[tuple[np.ndarray, int, np.ndarray, int]]:
        """Some places in `indices`, their part, and their examples and epoch there."""
        start = 0
        for part, (length, count) in enumerate(zip(self.lengths, self.counts, strict=True)):
            places = np.flatnonzero((start <= indices) & (indices < start + count))
            own_epochs, positions = np.divmod(epoch * count + indices[places] - start, max(1, length))
            for own_epoch in np.unique(own_epochs).tolist():
                own = positions[own_epochs == own_epoch]
                own = shuffled(own, length, self.seed, own_epoch) if count % length else own
                yield places[own_epochs == own_epoch], part, own, own_epoch
            start += count

"""Which rows go together: in the validation split, and in pairs."""

from collections.abc import Sequence

import numpy as np

from utils.data.links import NONE, families
from utils.data.order import mix
from utils.files import fingerprint


def hold_out(groups: np.ndarray, datasets: np.ndarray, val_fraction: float, seed: int) -> np.ndarray:
    """Which rows go to validation, as whole groups. Each data set gives its share, and keeps a group at least."""
    held = np.zeros(len(groups), bool)
    for dataset in np.unique(datasets) if val_fraction else ():
        rows = np.flatnonzero(datasets == dataset)
        distinct, sizes = np.unique(groups[rows], return_counts=True)
        # By hash, so that data sets with a group in common agree on its turn.
        order = np.argsort(mix(distinct + np.random.SeedSequence(seed).generate_state(1, np.uint64)))
        wanted = round(val_fraction * len(rows))
        order = order[sizes[order] <= max(2 * wanted, sizes.min())]  # one large group mustn't take most of the data
        n_groups = np.searchsorted(np.cumsum(sizes[order]), wanted) + 1
        held |= np.isin(groups, distinct[order[: min(int(n_groups), len(distinct) - 1)]])
    return held


def hold_out_groups(groups: np.ndarray, fraction: float) -> np.ndarray:
    return hold_out(groups.astype(np.uint64), np.zeros(len(groups)), fraction, 0)


def joined_by(groups: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Merge the groups that a chain of `links` connects: (rows, any number) of other rows, or NONE."""
    labels = groups
    for column in links.T:
        labels = families(column, labels)
    lowest = np.full(len(groups), np.iinfo(np.uint64).max)
    np.minimum.at(lowest, labels, groups)
    return lowest[labels]


def first_with_the_same(hashes: np.ndarray) -> np.ndarray:
    """(rows, sides) -> for each side, the first row that has it too. A hash of 0 is no side."""
    _, firsts, inverse = np.unique(hashes.ravel(), return_index=True, return_inverse=True)
    return np.where(hashes == 0, NONE, (firsts[inverse] // hashes.shape[1]).reshape(hashes.shape))


def pair_by_score(scores: Sequence[float], min_margin: float = 0.0) -> list[tuple[int, int]]:
    """Places of (better, worse): the best with the worst, the next best with the next worst... Ties make no pair."""
    places = range(len(scores))
    pairs = zip(sorted(places, key=lambda i: -scores[i]), sorted(places, key=scores.__getitem__), strict=True)
    return [
        (high, low) for high, low in pairs if scores[high] > scores[low] and scores[high] - scores[low] >= min_margin
    ]


def group_of(text: str) -> int:
    """A number that rows with this text share, and that fits an index."""
    return int(fingerprint(text)[:15], 16)

"""Choose the validation rows so that related rows stay on one side."""

import numpy as np

from utils.data.order import mix
from utils.errors import UserError

MIN_GROUPS = 100  # with fewer prompts, holding out whole ones would hold out whole classes


def hold_out(
    topics: np.ndarray, datasets: np.ndarray, val_fraction: float, seed: int, group_by: str | None
) -> tuple[np.ndarray, list[str]]:
    """Which rows go to validation, and how they were chosen. Each data set gives its share."""
    held, notes = np.zeros(len(topics), bool), set()
    if val_fraction == 0:
        return held, []
    groups = topics.copy()
    for dataset in np.unique(datasets):
        rows = np.flatnonzero(datasets == dataset)
        if not group_by and len(np.unique(topics[rows])) < MIN_GROUPS:
            groups[rows] = rows
            notes.add(f"split row by row, since there are fewer than {MIN_GROUPS} distinct prompts")
        else:
            notes.add(f"split by {group_by or 'prompt'}: rows that share one stay on one side")
        distinct, sizes = np.unique(groups[rows], return_counts=True)
        # By hash, so that data sets with a group in common agree on its turn.
        order = np.argsort(mix(distinct + np.random.SeedSequence(seed).generate_state(1, np.uint64)))
        n_groups = np.searchsorted(np.cumsum(sizes[order]), round(val_fraction * len(rows))) + 1
        held |= np.isin(groups, distinct[order[: min(int(n_groups), len(distinct) - 1)]])
    if group_by and len(topics) and not held.any():
        raise UserError(f"Every row has the same {group_by}, so none can be held out. Choose another group_by.")
    return held, sorted(notes)

"""Which split each record goes to. It holds a few numbers for each, and no record."""

from array import array

import numpy as np

from utils.data.links import NONE
from utils.errors import UserError
from utils.prepare.splitting import first_with_the_same, hold_out, joined_by

TRAIN, VAL, TEST, UNSTATED, LEFT_OUT = range(5)
CODES = {"train": TRAIN, "val": VAL, "test": TEST, None: UNSTATED}
_FEW_ROWS = 10


class Placement:
    def __init__(self) -> None:
        self.splits = array("b")
        self.datasets = array("i")
        self._topics = array("Q")  # hashes: of the prompt, or of the column in group_by
        self._sides = array("Q")  # two for each record: of its clips, or of a pair's answers; 0 for none

    def add(self, split: str | None, dataset: int, topic: int, sides: list[int]) -> None:
        self.splits.append(CODES[split])
        self.datasets.append(dataset)
        self._topics.append(topic)
        self._sides.extend([*sides, 0, 0][:2])

    @property
    def codes(self) -> np.ndarray:
        """`splits`, to be changed in place."""
        return np.frombuffer(self.splits, np.int8)

    def hold_out(
        self, rows: np.ndarray, originals: np.ndarray, fraction: float, seed: int, group_by: str | None, are_clips: bool
    ) -> list[str]:
        """Split the records at `rows`, and say how. `originals` has the row that each is a cover of, among `rows`."""
        topics, datasets = np.array(self._topics)[rows], np.array(self.datasets)[rows]
        self.codes[rows] = TRAIN
        if not fraction or not len(rows):
            return []
        how = f"split by {group_by or 'prompt'}: rows that share one stay on one side"
        if not group_by and (topics == topics[0]).all():
            topics, how = np.arange(len(rows), dtype=np.uint64), "split row by row, since all have one prompt"
        groups = joined_by(topics, originals[:, None])
        if (originals != NONE).any():
            how += "; a cover stays with its original"
        linked = joined_by(groups, first_with_the_same(np.array(self._sides).reshape(-1, 2)[rows]))
        if not are_clips:  # a stock answer, such as a "No." that many pairs reject, relates them in no other way
            _, inverse, sizes = np.unique(linked, return_inverse=True, return_counts=True)
            most = min(max(_FEW_ROWS, len(rows) // 4), len(rows) - 1)
            linked = np.where(sizes[inverse] > most, groups, linked)
        if (linked != groups).any():
            groups, how = linked, f"{how}; so do those that share {'a clip' if are_clips else 'an answer'}"
        held = hold_out(groups, datasets, fraction, seed)
        self.codes[rows[held]] = VAL
        if not held.any() and (originals != NONE).any():
            raise UserError("Covers and shared groups link every row, so none can be held out. Add a split column.")
        if not held.any() and group_by:
            raise UserError(f"Every row has the same {group_by}, so none can be held out. Choose another group_by.")
        if not held.any() or (len(held) * fraction > 10 and not fraction / 2 < held.mean() < fraction * 2):
            how += f"; the groups are so uneven that {held.mean():.1%} of the rows are held out"
        return [how]

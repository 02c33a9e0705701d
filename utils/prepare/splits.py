"""Which split a row goes to: by a column, by the name of its file, or with the rows that it is related to."""

import os
import re
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.conditioning import NONE, families
from ..data.order import scramble
from ..errors import UserError
from ..files import fingerprint

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
_FILLERS = {"of", "part", "shard", "set", "split", "data", "metadata", "v"}
_FILLERS |= {"clean", "other"}  # LibriSpeech's
TRAIN, VAL, TEST, UNSTATED, LEFT_OUT = range(5)
CODES = {"train": TRAIN, "val": VAL, "test": TEST, None: UNSTATED}
_FEW_ROWS = 10


class _Name(NamedTuple):
    split: str | None
    other_words: tuple[str, ...]
    leads: bool  # the split is its first word


def split_mentioned(name: str) -> str | None:
    """By any word of the name."""
    return _read(name).split


def names_of(files: Sequence[Path]) -> dict[Path, list[str]]:
    """Of each file, without its ending, and then of each folder up to the one that holds them all."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    names = {}
    for file in files:
        *folders, name = file.absolute().relative_to(root).parts
        names[file] = [Path(name.lower().removesuffix(".gz")).stem, *reversed(folders)]
    return names


def splits_of_files(files: Sequence[Path]) -> dict[Path, str]:
    return splits_by_name(names_of(files))


def splits_by_name(names: Mapping[Path, Sequence[str]]) -> dict[Path, str]:
    """Each file's split, by the first of its names that gives one. Empty if that would set no file apart.

    A name gives a split if it says nothing else, as `test-00001` does, or if it differs from another in just that
    word, as `hh_test` does from `hh_train`. So `driving_test` is a title, and is trained on; but beside `train`
    it could be either, and is refused.
    """
    read = {name: _read(name) for own in names.values() for name in own}
    variants: dict[tuple[str, ...], set[str | None]] = {}
    for split, other_words, _ in read.values():
        variants.setdefault(other_words, set()).add(split)

    def split_of(own: Sequence[str]) -> str:
        stating = (read[name] for name in own if read[name].split)
        return next((str(split) for split, rest, _ in stating if not rest or len(variants[rest]) > 1), "train")

    splits = {file: split_of(own) for file, own in names.items()}
    trains = [name for name in read.values() if name.split == "train"]
    for file in (file for file, split in splits.items() if split == "train"):
        own = [read[name] for name in names[file] if read[name].split]
        may_be_held_out = own and all(name.split != "train" for name in own)
        if may_be_held_out and any(not train.other_words or (train.leads and own[0].leads) for train in trains):
            raise UserError(
                f"{file} may be a {own[0].split} split, by its name. If it is, put it in a folder named "
                f"{own[0].split}. If it is to be trained on, rename it, or add --split_by_name=False."
            )
    return splits if len(set(splits.values())) > 1 else {}


def _read(name: str) -> _Name:
    words = re.findall(r"[^\W\d_]+", re.sub(r"-[0-9a-f]{16}$", "", name.lower()))  # the hub adds such a hash
    splits = {SPLITS[word] for word in words if word in SPLITS}
    split = None if "train" in splits and len(splits) > 1 else min(splits, default=None)
    return _Name(
        split,
        tuple(word for word in words if word not in SPLITS and word not in _FILLERS),
        bool(words) and words[0] in SPLITS,
    )


def hold_out(groups: np.ndarray, datasets: np.ndarray, val_fraction: float, seed: int) -> np.ndarray:
    """Which rows go to validation, as whole groups. Each data set gives its share, and keeps a group at least."""
    held = np.zeros(len(groups), bool)
    for dataset in np.unique(datasets) if val_fraction else ():
        rows = np.flatnonzero(datasets == dataset)
        distinct, sizes = np.unique(groups[rows], return_counts=True)
        # By hash, so that data sets with a group in common agree on its turn.
        order = np.argsort(scramble(distinct + np.random.SeedSequence(seed).generate_state(1, np.uint64)))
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


def group_of(text: str) -> int:
    """A number that rows with this text share, and that fits an index."""
    return int(fingerprint(text)[:15], 16)


class Placement:
    """It holds a few numbers for each record, and no record."""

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

"""A file of records: one pass that checks every row and gives it a split, before anything is written."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from utils.audio.recordings import probe
from utils.data.records import Record, read_records
from utils.errors import UserError
from utils.progress_bar import progress_bar

_MIN_GROUPS = 100  # with fewer prompts, holding out whole ones would hold out whole classes
_DROPPED, _TRAIN, _VAL, _UNSTATED = range(4)
_CODES = {"train": _TRAIN, "val": _VAL, None: _UNSTATED}


class TableFile:
    def __init__(self, path: Path, encoding: str | None, val_fraction: float, seed: int) -> None:
        self._path, self._encoding = path, encoding
        self.dropped: dict[str, list[str]] = {}  # reason -> places
        self.sample_rates: Counter[int] = Counter()
        fates, topics, first = array("b"), array("Q"), None
        for record in progress_bar(read_records(path, encoding), "checking", "rows"):
            first = first or record
            if (record.split is None) != (first.split is None):
                raise UserError(f"{record.origin}: only some rows have a split. Give every row one, or none.")
            if reason := self._reason_to_drop(record):
                self.dropped.setdefault(reason, []).append(record.origin)
            fates.append(_DROPPED if reason else _CODES[record.split])
            topics.append(int.from_bytes(hashlib.blake2b(record.topic.encode(), digest_size=8).digest()))
        if first is None:
            raise UserError(f"{path} holds no rows. Check the path.")
        self.first = first
        self._fates = np.array(fates)
        if first.split is None:
            kept = self._fates == _UNSTATED
            self._fates[kept] = np.where(_hold_out(np.array(topics)[kept], val_fraction, seed), _VAL, _TRAIN)
        if not self.count("train"):
            why = ", ".join(self.dropped) or "all are marked for validation"
            raise UserError(f"{path} leaves no row to train on ({why}). Check the file.")

    def count(self, split: str) -> int:
        return int((self._fates == _CODES[split]).sum())

    def records(self, split: str) -> Iterator[Record]:
        for fate, record in zip(self._fates, read_records(self._path, self._encoding), strict=True):
            if fate == _CODES[split]:
                yield record

    def _reason_to_drop(self, record: Record) -> str | None:
        if record.is_audio:
            rates, lengths = zip(*(probe(path, record.origin) for path in record.sides), strict=True)
            self.sample_rates.update(rates)
            if min(lengths) == 0:
                return "empty recording"
        if len(record.sides) == 2 and record.sides[0] == record.sides[1]:
            return "identical sides"
        return None


def _hold_out(topics: np.ndarray, val_fraction: float, seed: int) -> np.ndarray:
    """Which rows go to validation. Rows of one topic stay together, where there are enough topics."""
    distinct, group = np.unique(topics, return_inverse=True)
    if len(distinct) < _MIN_GROUPS:
        group = np.arange(len(topics))
    if val_fraction == 0 or len(topics) < 2:
        return np.zeros(len(topics), bool)
    sizes = np.bincount(group)
    order = np.random.default_rng(seed).permutation(len(sizes))
    n_groups = np.searchsorted(np.cumsum(sizes[order]), round(val_fraction * len(topics))) + 1
    return np.isin(group, order[: min(int(n_groups), len(sizes) - 1)])

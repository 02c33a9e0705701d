"""Which rows belong together: those of one artist, and a cover with its original. Each is an array by row number."""

import json

import numpy as np

from utils.data.folder import Data
from utils.errors import UserError
from utils.files import read_json

NONE = -1


def read_artists(data: Data, split: str) -> np.ndarray:
    """A number for each row's `artist`, or else its `speaker`, within its data set."""
    path, datasets = data.notes.get(split, {}).get("metas"), data.splits[split].index["dataset"]
    artists, numbers = np.full(len(datasets), NONE), dict[tuple[int, str], int]()
    if path is None:
        return artists
    with path.open("rb") as file:
        try:
            for row, (line, dataset) in enumerate(zip(filter(bytes.strip, file), datasets, strict=True)):
                meta = json.loads(line)
                names = (str(meta[key]).strip() for key in ("artist", "speaker") if meta.get(key) is not None)
                if name := next(filter(None, names), None):
                    artists[row] = numbers.setdefault((int(dataset), name), len(numbers))
        except (ValueError, AttributeError):
            raise UserError(f"{path} doesn't hold one JSON object for each row. Prepare the data again.") from None
    return artists


def read_originals(data: Data, split: str) -> np.ndarray:
    """The row that each row is a cover of."""
    path, originals = data.notes.get(split, {}).get("info"), np.full(len(data.splits[split]), NONE)
    if path is None or "covers" not in data.datasets.values():
        return originals
    try:
        for entry in (entry for entry in read_json(path).values() if entry.get("task") == "covers"):
            for original, covers in entry.get("idx_map", {}).items():
                originals[[cover for cover in covers if cover != int(original)]] = range(len(originals))[int(original)]
    except (AttributeError, IndexError, TypeError, ValueError):
        raise UserError(f"{path} has an idx_map that isn't one of row numbers. Prepare the data again.") from None
    return originals


def families(originals: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """A label for each row, shared by rows that are linked by any chain of covers and equal `groups`."""
    _, members = np.unique(np.arange(len(originals)) if groups is None else groups, return_inverse=True)
    labels, covers = np.arange(len(originals)), np.flatnonzero(originals != NONE)
    ours, theirs = members[covers], members[originals[covers]]
    while (labels[ours] != labels[theirs]).any():
        np.minimum.at(labels, ours, labels[theirs])
        np.minimum.at(labels, theirs, labels[ours])
    return labels[members]

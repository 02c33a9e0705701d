"""Which split a column's value, or the name of a file or folder, stands for."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
_FILLERS = {"of", "part", "shard", "set", "split", "data", "metadata"}
_FILLERS |= {"clean", "other"}  # LibriSpeech's


class _Name(NamedTuple):
    split: str | None
    other_words: tuple[str, ...]


def split_mentioned(name: str) -> str | None:
    """By any word of the name."""
    return _read(name).split


def names_below(root: Path, file: Path) -> list[str]:
    """Of the file, without its ending, and then of each folder up to `root`."""
    *folders, name = file.absolute().relative_to(root).parts
    return [Path(name.lower().removesuffix(".gz")).stem, *reversed(folders)]


def common_folder(files: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([file.absolute().parent for file in files]))


def splits_of_files(files: Sequence[Path]) -> dict[Path, str]:
    root = common_folder(files)
    return splits_by_name({file: names_below(root, file) for file in files})


def splits_by_name(names: Mapping[Path, Sequence[str]]) -> dict[Path, str]:
    """Each file's split, by the first of its names that gives one. Empty if that would set no file apart.

    A name gives a split if it says nothing else, as `test-00001` does, or if it differs from another in just that
    word, as `hh_test` does from `hh_train`. So `driving_test` is a title, and is trained on.
    """
    read = {name: _read(name) for own in names.values() for name in own}
    variants: dict[tuple[str, ...], set[str | None]] = {}
    for split, other_words in read.values():
        variants.setdefault(other_words, set()).add(split)

    def split_of(own: Sequence[str]) -> str:
        stating = (read[name] for name in own if read[name].split)
        return next((str(split) for split, rest in stating if not rest or len(variants[rest]) > 1), "train")

    splits = {file: split_of(own) for file, own in names.items()}
    return splits if len(set(splits.values())) > 1 else {}


def _read(name: str) -> _Name:
    words = re.findall(r"[^\W\d_]+", name.lower())
    splits = {SPLITS[word] for word in words if word in SPLITS}
    split = None if "train" in splits and len(splits) > 1 else min(splits, default=None)
    return _Name(split, tuple(word for word in words if word not in SPLITS and word not in _FILLERS))

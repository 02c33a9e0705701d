"""Which split a column's value, or the name of a file or folder, stands for."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from utils.errors import UserError

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
_FILLERS = {"of", "part", "shard", "set", "split", "data", "metadata", "v"}
_FILLERS |= {"clean", "other"}  # LibriSpeech's


class _Name(NamedTuple):
    split: str | None
    other_words: tuple[str, ...]
    leads: bool  # the split is its first word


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

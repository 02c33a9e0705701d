"""Which rows a run draws, and how often: those that fit, `filtered_indices_path` and `weights_multiplier`."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from ..errors import UserError
from ..files import check_format, checked, read_json
from .batch import RowLayout
from .examples import Examples, Mixture, Rows, Windows
from .folder import Data
from .order import Mix

FILTER_FORMAT = 1
LongRows = Literal["auto", "leave_out", "cut", "force"]
_MOST_LEFT_OUT = 0.05


def examples_of(data: Data, split: str, layout: RowLayout, paired: bool) -> Rows | Windows:
    """All of a split, with nothing drawn at random."""
    if data.kind == "corpus":
        return Windows(data.splits[split], layout)
    return Rows(data.splits[split], layout, "pairs" if paired else "chosen" if data.kind == "pairs" else "rows")


@dataclass(frozen=True)
class _Filter:
    train: list[int]
    format: int = FILTER_FORMAT  # one that a user wrote needs none


def read_filter(path: Path, data: Data) -> np.ndarray:
    """For each training row, whether it is kept."""
    form = 'It must be {"train": [row, ...]}, with at least one row. Validation is never filtered.'
    listed = read_json(path)
    check_format(path, listed.get("format", FILTER_FORMAT), FILTER_FORMAT)
    rows = checked(_Filter, listed, path, form).train
    if not rows:
        raise UserError(f"{path} lists no row. {form}")
    n_rows = len(data.splits["train"])
    if outside := [row for row in rows if not 0 <= row < n_rows]:
        raise UserError(f"{path} lists the row {outside[0]}, and {data.path} has rows 0 to {n_rows - 1}. Correct it.")
    is_kept = np.zeros(n_rows, bool)
    is_kept[rows] = True
    if data.kind == "pairs" and (is_half := is_kept[::2] != is_kept[1::2]).any():
        row = 2 * is_half.argmax()
        raise UserError(f"{path} keeps half a pair: rows {row} and {row + 1} belong together. List both or neither.")
    return is_kept


def describe_filter(is_kept: np.ndarray, data: Data) -> str:
    sets = data.splits["train"].index["dataset"]
    left, had = (np.bincount(numbers, minlength=len(data.datasets)) for numbers in (sets[is_kept], sets))
    lines, by_task = [f"the filter keeps {left.sum():,} of {had.sum():,} training rows"], Counter[str]()
    for (name, task), n_left, n_had in zip(data.datasets.items(), left, had, strict=True):
        lines.append(f"  data set {name}: {n_left:,} of {n_had:,}")
        by_task[task] += n_left
    return "\n".join([*lines, *(f"  task {task}: {n:,}" for task, n in by_task.items())])


def parse_weights(text: str | None, names: list[str]) -> list[float]:
    """One for each data set. A set of pairs whose sides were listed apart, `a+b`, also answers to either name."""
    weights: dict[str, float] = {}
    for entry in filter(str.strip, re.split("[;,]", text or "")):
        key, _, number = (part.strip() for part in entry.rpartition(":"))
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not key or not 0 <= weight < math.inf:
            raise UserError(
                f"weights_multiplier: '{entry}' isn't name:weight, with a weight of 0 or more. Write 'a:2;b:0.5'."
            )
        matches = [name for name in names if key == name] or [name for name in names if key in name.split("+")]
        if not matches:
            raise UserError(f"weights_multiplier names '{key}', which is no data set. Choose from {', '.join(names)}.")
        for name in matches:
            if weights.setdefault(name, weight) != weight:
                raise UserError(f"weights_multiplier gives the data set {name} two weights. Give it one.")
    return [weights.get(name, 1.0) for name in names]


def select(examples: Rows | Windows, is_kept: np.ndarray | None, weights: list[float], seed: int) -> Examples:
    """`is_kept` is by original row number, so it also holds for a node's share."""
    index = examples.split.index
    if set(weights) <= {1.0}:
        return examples if is_kept is None else examples.only(is_kept[index["number"]])
    kept = True if is_kept is None else is_kept[index["number"]]
    parts: list[Examples] = [examples.only(kept & (index["dataset"] == number)) for number in range(len(weights))]
    lengths = list(map(len, parts))
    counts = [max(1, round(n * weight)) if n * weight else 0 for n, weight in zip(lengths, weights, strict=True)]
    return Mixture(examples.split, examples.layout, parts, Mix(lengths, counts, seed))


def without_misfits(
    examples: Rows | Windows, rule: str, frame_rate: float | None
) -> tuple[Rows | Windows, Counter[str]]:
    """Also how many were left out, for each cause. docs/training.md explains each `rule`."""
    causes = Counter[str]()
    if isinstance(examples, Windows):
        return examples, causes
    is_kept = None
    for indices in examples.long_ones():
        for places, index in zip(examples.places(indices), indices, strict=True):
            sides = [examples.split[place] for place in places]
            cause = None if rule == "force" else examples.layout.misfit(sides, rule == "cut", frame_rate)
            if cause := cause or _equal_sides(examples, index):
                is_kept = np.ones(len(examples.split), bool) if is_kept is None else is_kept
                is_kept[places[0] // examples.stride * examples.stride] = False
                causes[cause] += 1
    return examples if is_kept is None else examples.only(is_kept), causes


def tell_of_left_out(causes: Counter[str], n_all: int, what: str, remedy: str, say: Callable[[str], None]) -> None:
    """Past a few percent, stop."""
    if not causes:
        return
    listed = "; ".join(f"{n:,} {cause}" for cause, n in causes.items())
    count = f"{causes.total():,} of {n_all:,} {what}"
    if causes.total() > _MOST_LEFT_OUT * n_all:
        raise UserError(f"{count} would have to be left out, which is over {_MOST_LEFT_OUT:.0%}: {listed}. {remedy}")
    say(f"left out {count}: {listed}")


def _equal_sides(examples: Rows, index: int) -> str | None:
    if not examples.is_paired:
        return None
    rejected, chosen = examples.rows(np.array([index]), 0)
    if np.array_equal(rejected.tokens, chosen.tokens) and np.array_equal(rejected.targets, chosen.targets):
        return f"would have equal sides at block_size={examples.layout.shape.block_size}"
    return None


def by_data_set(examples: Rows | Windows, data: Data) -> dict[str, Rows | Windows]:
    """Nothing, if there is only one."""
    sets = examples.split.index["dataset"]
    return {name: examples.only(sets == i) for i, name in enumerate(data.datasets) if len(data.datasets) > 1}

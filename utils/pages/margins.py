"""Prepared pairs, from the lowest margin up: a file of them, a page to hear the lowest, and a filter without them."""

import shlex
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..audio.clips import with_audio
from ..data.folder import Data
from ..data.samples import Sample, prompt_as_text
from ..data.selection import FILTER_FORMAT
from ..files import write_json, write_jsonl
from ..layouts import layout_of_data, sample_of_row
from .report import Cell, Section, render_page, sound_cell
from .verdict import Answer

MARGIN_FILES = ("margins.jsonl", "keep.json", "report.html")
_FORMAT = 1
_N_SHOWN = 24


def write_filter(path: Path, kept: Iterable[int]) -> None:
    """`kept` are the rejected rows of training pairs."""
    write_json(path, {"format": FILTER_FORMAT, "train": [row for first in sorted(kept) for row in (first, first + 1)]})


def write_margins(
    folder: Path,
    data: Data,
    split: str,
    margins: Mapping[int, float],
    kept: Collection[int],
    settings: Mapping[str, Any],
    given: Collection[str],
) -> str:
    """Return a line to print. In `margins` and `kept`, a pair is known by its rejected row."""
    lowest_first = sorted(margins, key=margins.__getitem__)
    listed = (
        {"rows": [row, row + 1], "margin": margins[row], "chosen": data.metas[split][row + 1]} for row in lowest_first
    )
    write_jsonl(folder / "margins.jsonl", ({"format": _FORMAT, "split": split, **pair} for pair in listed))
    text = "A margin is the chosen side's score minus the rejected side's. Wrong labels gather at the lowest ones."
    command = ""
    if split == "train" and kept:
        write_filter(folder / "keep.json", kept)
        text += f" To train on just the {len(kept):,} pairs that pass, add:"
        command = shlex.quote(f"--filtered_indices_path={folder / 'keep.json'}")
    else:
        (folder / "keep.json").unlink(missing_ok=True)
    n_against = sum(margin < 0 for margin in margins.values())
    headline = f"{n_against:,} of {len(margins):,} pairs have a margin against their label"
    player = layout_of_data(data.streams, data.processor).player
    rows = []
    for row in lowest_first[:_N_SHOWN]:
        sides = with_audio([sample_of_row(data, split, place) for place in (row + 1, row)], player)
        about = f"{margins[row]:+.3g} (rows {row} and {row + 1})"
        rows.append([{"text": prompt_as_text(sides[0]["prompt"])}, {"text": about}, *map(_cell, sides)])
    section = Section("The lowest margins", "", ["Prompt", "Margin", "Chosen", "Rejected"], rows)
    render_page(
        folder, str(data.path), settings, given, Answer("can't tell", headline, text, command=command), [section]
    )
    return f"{headline}: {folder / 'report.html'}"


def _cell(side: Sample) -> Cell:
    if "audio" in side:
        return sound_cell(side["audio"], side["sample_rate"])
    return {"text": side.get("text", f"{len(side.get('codes', ()))} frames of codes")}

"""A data folder of recordings as the input of another: its codes are copied, and its prompts are tokenized anew."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import funcy

from ..data.conditioning import NONE, read_originals
from ..data.folder import TEST_FOLDER, Data, hash_shards, holds_test_rows, open_data
from ..errors import UserError
from ..layouts import layout_of_data
from ..layouts.layout import Layout
from .records import BadRow, Encoded, Record, Stored
from .report import Report

_Row = tuple[int, dict[str, Any]]  # its number and its meta


def open_prepared(folders: list[Path]) -> Data:
    """The first, once it is sure that all can go into one."""
    first, *others = (open_data(folder, hash_shards(folder)) for folder in folders)
    if not first.streams["semantic_n_codebooks"]:
        raise UserError(
            f"{first.path} is prepared data already. Train on it with --data_dir, or see it with --inspect. "
            "For another tokenizer or split of text, prepare it again from its source."
        )
    if published := next(
        (data for data in (first, *others) if layout_of_data(data.streams, data.processor).wraps_prompt), None
    ):
        raise UserError(f"The prompts of {published.path} are laid out for one model. Prepare the recordings again.")
    for other in others:
        if _coding(other) != _coding(first):
            raise UserError(f"{other.path} has another codec than {first.path}. Prepare it with --like={first.path}.")
    return first


def read_prepared(folder: Path, keeps_split: bool) -> Iterator[Record]:
    """A record for each recording, with all its windows and copies, so that a new split can't part them."""
    yield from _records(folder, keeps_split)
    if holds_test_rows(folder / TEST_FOLDER):
        yield from (replace(record, split="test") for record in _records(folder / TEST_FOLDER, keeps_split))


def _records(folder: Path, keeps_split: bool) -> Iterator[Record]:
    data = open_data(folder, "")
    for split in data.splits:
        originals = read_originals(data, split)
        recordings = _recordings(_rows(data, split), data.kind)
        first_rows: dict[int, int] = {}
        if (originals != NONE).any():
            recordings = iter(listed := list(recordings))
            first_rows = {number: rows[0][0] for rows in listed for number, _ in rows}
        for rows in recordings:
            first, meta = rows[0]
            by_side = [rows[:1], rows[1:]] if data.kind == "pairs" else [rows]
            sides = tuple(Stored(folder, split, side) for side in by_side)
            original = None if originals[first] == NONE else Stored.place(folder, split, first_rows[originals[first]])
            stated = split if keeps_split else None
            yield Record(f"{folder}, {split} row {first}", meta["text"], sides, meta, stated, cover_of=original)


@dataclass(frozen=True)
class PreparedRows:
    layout: Layout
    report: Report
    _open: Any = field(default_factory=lambda: cache(open_data))

    def encode(self, records: Iterable[Record], split: str, draft: Path) -> Iterator[list[Encoded] | BadRow]:
        for record in records:
            try:
                yield funcy.lcat(self._side(record, side, split) for side in record.sides)
            except UserError as error:
                yield BadRow(record.origin, str(error))

    def _side(self, record: Record, side: Any, split: str) -> Iterator[Encoded]:
        for number, meta in side.rows:
            if meta.get("augmented_copy") and split != "train":
                self.report.drop("a copy of a recording that is now held out", record.origin)
                continue
            row = self._open(side.folder, "").splits[side.split][number]
            prompt = self.layout.tokenizer.encode_start(meta["text"])
            yield Encoded(
                row.frames, meta | {"dataset": record.meta["dataset"]}, prompt, row.spans, side.path, record.cover_of
            )


def _coding(data: Data) -> Any:
    codec = data.processor.codec
    return codec and codec.fingerprint, funcy.omit(data.streams, ["text_codebook_size"])


def _rows(data: Data, split: str) -> Iterator[_Row]:
    path = data.notes[split]["metas"]
    with path.open("rb") as file:
        try:
            for number, line in zip(range(len(data.splits[split])), file, strict=True):
                if not isinstance((meta := json.loads(line))["text"], str):
                    raise TypeError
                yield number, meta
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} doesn't hold the text of each row. Prepare the recordings again.") from None


def _recordings(rows: Iterator[_Row], kind: str) -> Iterator[list[_Row]]:
    if kind == "pairs":
        yield from funcy.partition(2, rows)
        return
    recording: list[_Row] = []
    for number, meta in rows:
        is_later_part = meta.get("start_seconds") or meta.get("augmented_copy")
        if recording and not (is_later_part and all(meta[k] == recording[0][1][k] for k in ("file_name", "text"))):
            yield recording
            recording = []
        recording.append((number, meta))
    if recording:
        yield recording

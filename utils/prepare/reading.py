"""Read the records of an input: its files, or a data folder of recordings."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import funcy

from ..audio.recordings import AUDIO_SUFFIXES, Clip
from ..data.conditioning import NONE, read_originals
from ..data.folder import TEST_FOLDER, Data, hash_shards, holds_test_rows, open_data
from ..data.tables import COLUMNAR_SUFFIXES, TABLE_SUFFIXES, TAR_SUFFIXES, read_table, suffix_of
from ..errors import UserError
from ..layouts import layout_of_data
from ..text.reading import Fields, text_of
from .archives import read_tar, with_clips
from .inputs import Input, Transcripts
from .recording_lists import form_of_list, read_list
from .records import KNOWN_FIELDS, RECORDING_FIELDS, SYNONYMS, BadRow, Document, Record, Stored
from .report import Report
from .row_forms import lacks_a_prompt, records_of
from .splits import split_mentioned
from .text_rows import measure_text_file

_UNREAD_SUFFIXES = (".xlsx", ".xls", ".docx", ".pdf", ".zip", ".bz2", ".xz", ".zst", ".bin")
_UNLISTED = "passed over {n} recordings that no metadata file lists (the first: {first})"
_UNUSED_TEXTS = "passed over {n} text files that belong to no recording (the first: {first})"
_UNUSED_LINES = "passed over {n} lines of transcripts that have no recording (the first: {first})"
_HELD_OUT = "held out {n} rows by the name of their file or folder (the first: {first}); split_by_name=False pools them"
_TITLED = "training on {n} rows whose file's name mentions a split (the first: {first}): see docs/data.md"
_Row = tuple[int, dict[str, Any]]  # of a data folder: its number and its meta


class InputReader:
    def __init__(self, found: Input, encoding: str | None, renames: dict[str, str], report: Report) -> None:
        self._found = found
        self._encoding = encoding
        self._renames = renames
        self._report = report
        self._transcripts = Transcripts(encoding)
        self._unused = {os.path.abspath(path): path for path in found.companions}
        self._has_found_a_transcript = False

    def records(self) -> Iterator[Record | BadRow]:
        for path in self._found.files:
            is_empty = True
            for record in self._read_file(path):
                is_empty = False
                yield record if isinstance(record, BadRow) else self._placed(record, path)
            if is_empty:
                self._report.drop("empty file", str(path))
        unused_texts = [path for path in self._unused.values() if suffix_of(path) not in AUDIO_SUFFIXES]
        if unused_texts and not self._has_found_a_transcript:
            raise UserError(
                f"No recording has a transcript, and {unused_texts[0]} belongs to none. Name each text file as its "
                "recording is named, or list them in a metadata.csv. If they have no transcripts, give a glob of them."
            )
        for path in self._unused.values():
            self._report.remark(_UNLISTED if suffix_of(path) in AUDIO_SUFFIXES else _UNUSED_TEXTS, path)

    def _placed(self, record: Record, path: Path) -> Record:
        """A row's own split comes before that of its file."""
        if self._unused:
            clips = [side.path for side in record.sides if isinstance(side, Clip)]
            self._use(*clips, *(place for place in record.context or () if isinstance(place, Path)))
        if record.split:
            return record
        split = self._found.splits.get(path)
        if split in (None, "train") and len(self._found.files) > 1:
            self._report.remark(_TITLED, path, _mentions_holding_out(*self._found.names.get(path, ())))
        if split:
            self._report.remark(_HELD_OUT, path, split != "train")
            return replace(record, split=split)
        return record

    def _use(self, *paths: Path) -> None:
        for path in paths:
            self._unused.pop(os.path.abspath(path), None)

    def _read_file(self, path: Path) -> Iterable[Record | BadRow]:
        suffix = suffix_of(path)
        if suffix in _UNREAD_SUFFIXES:
            raise UserError(f"{path}: {suffix} files aren't read. Save it as JSONL, CSV, Parquet, text, WAV or FLAC.")
        if form := form_of_list(path, self._encoding, self._renames):
            return self._read_rows(path, read_list(path, form, self._encoding, self._renames, self._report))
        if suffix in TAR_SUFFIXES:
            return self._read_rows(path, read_tar(path, self._encoding, self._report))
        if suffix in TABLE_SUFFIXES:
            return self._read_rows(
                path, read_table(path, self._encoding, (*KNOWN_FIELDS, *SYNONYMS, *RECORDING_FIELDS, *self._renames))
            )
        if self._renames:
            raise UserError(f"columns would have no effect, because {path} has no named fields. Leave it out.")
        try:
            if suffix in AUDIO_SUFFIXES:
                return [self._read_recording(path)]
            document = Document(path, 0, measure_text_file(path, self._encoding))
            return [Record(str(path), "", (document,), {"file_name": path.name})]
        except UserError as error:
            return [BadRow(str(path), str(error))]

    def _read_rows(self, path: Path, rows: Iterable[tuple[str, Fields | UserError]]) -> Iterator[Record | BadRow]:
        with_prompt = without_prompt = None  # the first row of each sort
        is_columnar = suffix_of(path) in COLUMNAR_SUFFIXES
        folder = path.parent
        for number, (origin, fields) in enumerate(rows):
            try:
                if isinstance(fields, UserError):
                    raise fields
                records = records_of(
                    origin, with_clips(fields, path, number) if is_columnar else fields, folder, self._renames
                )
                is_bare = not self._renames and lacks_a_prompt(fields, records[0])
                if is_bare and with_prompt:
                    raise UserError(f"only some rows have a 'prompt' (compare {with_prompt}). Add it.")
            except UserError as error:
                yield BadRow(origin, str(error))
                continue
            if "prompt" in fields and without_prompt:  # too late to skip the row that is at fault
                raise UserError(f"{without_prompt}: only some rows have a 'prompt' (compare {origin}). Add it.")
            with_prompt = with_prompt or (origin if "prompt" in fields else None)
            without_prompt = without_prompt or (origin if is_bare else None)
            yield from records

    def _read_recording(self, path: Path) -> Record:
        found = self._transcripts.find(path)
        if found is None:
            return Record(str(path), "", (Clip(path),))
        if found.key and os.path.abspath(found.files[0]) in self._unused:
            keys = self._transcripts.lines_without_a_recording(found.files[0])
            self._report.remark(_UNUSED_LINES, f"{funcy.first(keys)} in {found.files[0]}", len(keys))
        self._use(*found.files)
        self._has_found_a_transcript = True
        meta = {"speaker": found.speaker} if found.speaker else {}
        return Record(str(path), text_of(self._transcripts.read(found), "text"), (Clip(path),), meta)


def sound_records(inputs: list[Input], encoding: str | None, renames: dict[str, str], report: Report) -> list[Record]:
    records = []
    for record in funcy.cat(InputReader(found, encoding, renames, report).records() for found in inputs):
        if isinstance(record, BadRow):
            report.bad(record)
        else:
            records.append(record)
    return records


@lru_cache(1)
def _mentions_holding_out(*names: str) -> bool:
    return any(split_mentioned(name) in ("val", "test") for name in names)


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
    yield from _stored_records(folder, keeps_split)
    if holds_test_rows(folder / TEST_FOLDER):
        yield from (replace(record, split="test") for record in _stored_records(folder / TEST_FOLDER, keeps_split))


def _stored_records(folder: Path, keeps_split: bool) -> Iterator[Record]:
    data = open_data(folder, "")
    for split in data.splits:
        originals = read_originals(data, split)
        recordings = _by_recording(_stored_rows(data, split), data.kind)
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


def _coding(data: Data) -> Any:
    codec = data.processor.codec
    return codec and codec.fingerprint, funcy.omit(data.streams, ["text_codebook_size"])


def _stored_rows(data: Data, split: str) -> Iterator[_Row]:
    path = data.notes[split]["metas"]
    with path.open("rb") as file:
        try:
            for number, line in zip(range(len(data.splits[split])), file, strict=True):
                if not isinstance((meta := json.loads(line))["text"], str):
                    raise TypeError
                yield number, meta
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} doesn't hold the text of each row. Prepare the recordings again.") from None


def _by_recording(rows: Iterator[_Row], kind: str) -> Iterator[list[_Row]]:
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

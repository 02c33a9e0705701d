"""Read the rows of a JSONL, JSON, CSV or TSV file as people save them."""

import csv
import itertools
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from utils.errors import UserError

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
MAX_ROW_CHARACTERS = 16_000_000
_MAX_ARRAY_BYTES = 500_000_000  # a JSON array is parsed whole
_MAX_TITLE_LINES = 20

Fields = dict[str, Any]


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). Save it as UTF-8, "
            "or name its encoding, such as --encoding=cp1252 or --encoding=utf-16."
        ) from None


def read_table(path: Path, encoding: str | None, known_fields: Collection[str]) -> Iterator[tuple[str, Fields]]:
    """Yield each row's place, for messages, and its fields by lower-case name.

    A CSV file's header is its first line that holds one of `known_fields`.
    """
    with open_text(path, encoding) as file:
        lines = _bounded_lines(file, path)
        is_csv = path.suffix.lower() in (".csv", ".tsv")
        for place, pairs in _csv_rows(lines, path, known_fields) if is_csv else _json_rows(lines, path):
            fields = {_field_name(name): value for name, value in pairs}
            if len(fields) < len(pairs):
                raise UserError(f"{path}, {place}: two fields have the same name. Rename one.")
            yield f"{path}, {place}", fields


def _field_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number} is over {MAX_ROW_CHARACTERS:,} characters. Put one row on a line.")
        yield line


def _json_rows(lines: Iterator[str], path: Path) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text.rstrip())
        except (json.JSONDecodeError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            raise UserError(
                f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)}). "
                "Write one object on each line, or one array of objects."
            ) from None

    def items(row: Any, place: str) -> tuple[str, list[tuple[str, Any]]]:
        if not isinstance(row, dict):
            raise UserError(f"{path}, {place}: a row must be a JSON object, {{...}}. Correct or remove it.")
        return place, list(row.items())

    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for row_number, (number, line) in enumerate(filled):
        if row_number == 0 and line.lstrip().startswith("["):
            if path.stat().st_size > _MAX_ARRAY_BYTES:
                raise UserError(f"{path} is a JSON array of over {_MAX_ARRAY_BYTES:,} bytes. Save it as JSONL.")
            yield from (items(row, f"item {i}") for i, row in enumerate(parse(line + "".join(lines), number), 1))
        else:
            yield items(parse(line, number), f"line {number}")


def _csv_rows(
    lines: Iterator[str], path: Path, known_fields: Collection[str]
) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    for header_line, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), 1):  # noqa: B007
        headers = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in ",;\t|"}
        known = {mark: sum(_field_name(name) in known_fields for name in names) for mark, names in headers.items()}
        delimiter = max(known, key=known.__getitem__)
        if known[delimiter]:
            break
    else:
        raise UserError(f"{path} has no header line. Start it with the columns' names, such as file_name,text.")
    header = headers[delimiter]
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        place = f"line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(f"{path}, {place}: {error}. Check the quotation marks in that row.") from None
        if cells is None:
            return
        if not "".join(cells).strip():
            continue
        named = list(itertools.zip_longest(header, cells))
        if any(cell is None if name else (cell or "").strip() for name, cell in named if name != ""):
            raise UserError(
                f"{path}, {place} has {len(cells)} cells under {len(header)} column names. "
                f"Fill in every cell, and put text that holds {delimiter!r} in double quotes."
            )
        yield place, [(name, cell) for name, cell in named if name and name.strip()]

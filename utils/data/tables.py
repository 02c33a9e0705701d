"""Read the rows of a JSONL, JSON, CSV, TSV, Parquet or Arrow file, gzipped or not, as people save them."""

import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

from ..errors import UserError, require
from ..text.reading import Fields, field_name, open_text, parse_list

COLUMNAR_SUFFIXES = (".parquet", ".arrow")
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *COLUMNAR_SUFFIXES)
TAR_SUFFIXES = (".tar", ".tgz")
_MAX_LINE = 16_000_000  # characters
_MAX_ARRAY = 500_000_000  # characters: a JSON array is parsed whole
_MAX_TITLE_LINES = 20
_NAMES_A_CLIP = re.compile(r".+\.(wav|flac|ogg|opus|mp3|m4a|npy) *", re.IGNORECASE)
_LIST_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|tool_calls)["']""")
_OPEN_STRUCTURES = ("tools", "functions", "tool_calls", "function_call", "chat_template_kwargs")  # of no fixed keys
_BATCH_ROWS = 32  # each may hold a recording
_LIST_COLUMNS = ("history", "responses", "completions", "candidates", "scores")
_Rows = Iterator[tuple[str, Any]]  # a row's place, and its (name, value) pairs or what is wrong with it


def suffix_of(path: Path) -> str:
    """In lower case, and without .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(path: Path, encoding: str | None, known: Collection[str]) -> Iterator[tuple[str, Fields | UserError]]:
    """Yield each row's place, and its fields by lower-case name or else what is wrong with it.

    A CSV file's header is found by the `known` field names.
    """
    rows: _Rows
    if suffix_of(path) in COLUMNAR_SUFFIXES:
        rows = ((f"row {number + 1}", list(_without_filling(row).items())) for number, row in columnar_rows(path))
    else:
        rows = _text_rows(path, encoding, known)
    for place, pairs in rows:
        if isinstance(pairs, UserError):
            yield f"{path}, {place}", pairs
            continue
        fields = {field_name(name): value for name, value in pairs}
        yield (
            f"{path}, {place}",
            fields if len(fields) == len(pairs) else UserError("two fields have one name. Rename one."),
        )


def _text_rows(path: Path, encoding: str | None, known: Collection[str]) -> _Rows:
    with open_text(path, encoding) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    with open_text(path, encoding) as file:
        if suffix_of(path) in (".csv", ".tsv"):
            yield from _csv_rows(file, path, known)
        else:
            yield from _array_rows(file, path) if is_array else _json_lines(file)


def _json_pairs(row: Any) -> Any:
    if not isinstance(row, dict):
        return UserError("a row must be a JSON object. Correct or remove it.")
    return list(row.items())


def _array_rows(file: IO[str], path: Path) -> _Rows:
    text = file.read(_MAX_ARRAY + 1) if path.stat().st_size <= _MAX_ARRAY else None
    if text is None or len(text) > _MAX_ARRAY:
        raise UserError(f"{path} is a JSON array past the limit of {_MAX_ARRAY:,} characters. Save it as JSONL.")
    try:
        rows = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON: {error}. Write one array of objects, or one object a line."
        ) from None
    yield from ((f"item {number}", _json_pairs(row)) for number, row in enumerate(rows, 1))


def _json_lines(file: IO[str]) -> _Rows:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE + 1), ""), 1):
        if len(line) > _MAX_LINE:
            yield f"line {number}", UserError(f"it is past the limit of {_MAX_LINE:,} characters. Split or remove it.")
            while line and not line.endswith("\n"):
                line = file.readline(_MAX_LINE)
        elif line.strip():
            try:
                pairs = _json_pairs(json.loads(line))
            except (ValueError, RecursionError) as error:
                pairs = UserError(f"not valid JSON ({getattr(error, 'msg', error)}). Write one object on each line.")
            yield f"line {number}", pairs


def columnar_rows(
    path: Path, column: str | None = None, skips: Callable[[int], bool] = lambda stop: False
) -> Iterator[tuple[int, Fields]]:
    """Numbered from 0. Rows up to `stop` aren't read if `skips` says so, when their turn comes."""
    kind = suffix_of(path).removeprefix(".").title()
    arrow = require("pyarrow", kind)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else arrow.memory_map if kind == "Arrow" else open
    path.stat()  # pyarrow's own error doesn't name the file
    try:
        with opener(str(path), "rb") as file:
            start = 0
            for n_rows, batches in _parquet_groups(file, column) if kind == "Parquet" else _arrow_groups(file, column):
                number, start = start, start + n_rows
                for batch in () if skips(start) else batches:
                    if not skips(number + len(batch)):
                        yield from enumerate(batch.to_pylist(), number)
                    number += len(batch)
    except (arrow.ArrowException, OSError, EOFError, zlib.error) as error:
        if getattr(error, "errno", None):  # pyarrow's and gzip's own OSErrors have none
            raise
        raise UserError(f"{path} is not a whole {kind} file ({error}). Copy or save it again.") from None


def _parquet_groups(file: IO[bytes], column: str | None) -> Iterator[tuple[int, Iterator[Any]]]:
    table = require("pyarrow.parquet", "Parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    names = [name for name in table.schema_arrow.names if field_name(name) == column] if column else None
    for i in range(table.num_row_groups):
        yield table.metadata.row_group(i).num_rows, table.iter_batches(_BATCH_ROWS, [i], names, use_threads=False)


def _arrow_groups(file: IO[bytes], column: str | None) -> Iterator[tuple[int, Iterator[Any]]]:
    ipc = require("pyarrow.ipc", "Arrow")
    is_indexed = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = ipc.open_file(file) if is_indexed else ipc.open_stream(file)
    names = [name for name in reader.schema.names if column in (None, field_name(name))]
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_indexed else reader:
        yield len(batch), (batch.select(names).slice(i, _BATCH_ROWS) for i in range(0, len(batch), _BATCH_ROWS))


def _without_filling(value: Any, is_open: bool = False) -> Any:
    """A column gives each object the keys of all the others, as nulls: a call would have every tool's arguments."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_filling(item, is_open) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_filling(item, is_open or key.lower() in _OPEN_STRUCTURES)
        if isinstance(item, list | dict)
        else item
        for key, item in value.items()
        if item is not None or not is_open
    }


def _csv_rows(file: IO[str], path: Path, known: Collection[str]) -> _Rows:
    def lines() -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE + 1), ""), 1):
            if len(line) > _MAX_LINE:
                raise UserError(f"{path}, line {number} is past the limit of {_MAX_LINE:,} characters. Remove it.")
            yield line

    csv.field_size_limit(_MAX_LINE)
    rest = lines()
    top = list(itertools.islice(rest, _MAX_TITLE_LINES))
    n_above, delimiter = _find_header(top, known, path)
    is_spaced = f"{delimiter} " in top[n_above]  # typed by hand; otherwise a reply's leading space is part of it
    reader = csv.reader(
        itertools.chain(top[n_above:], rest), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    n_read = 0  # lines before the row in hand
    try:
        header = next(reader)
        n_read = reader.line_num
        for cells in reader:
            if cells != header and "".join(cells).strip():  # joined files repeat their header
                yield f"line {n_above + n_read + 1}", _name_cells(header, cells, delimiter)
            n_read = reader.line_num
    except csv.Error as error:
        place = f"{path}, line {n_above + n_read + 1}"
        raise UserError(f"{place}: {error}. Put that cell in double quotes, and double those in it.") from None


def _find_header(lines: list[str], known: Collection[str], path: Path) -> tuple[int, str]:
    """Its line and delimiter. A title may hold one known name, so a line with two comes first."""
    for wanted in (2, 1):
        for i, line in enumerate(lines):
            if wanted == 2 and re.search(r'"[^"]*[^\w\s"][^"]*"', re.sub(r'"[\w ]*"', "", line)):
                continue  # a quoted cell of data, whose words could pass for names
            for mark in "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|":
                names = next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
                if sum(field_name(name) in known for name in names) >= wanted:
                    return i, mark
    raise UserError(
        f"{path} has no header line with a known column. Start it with names such as file_name,text or "
        "prompt,chosen,rejected, or map its own with --columns=prompt=THEIR_NAME."
    )


def _name_cells(header: list[str], cells: list[str], delimiter: str) -> Any:
    is_short = any(name.strip() for name in header[len(cells) :])
    if is_short or any(cell.strip() for cell in cells[len(header) :]):
        return UserError(
            f"it has {len(cells)} cells under {len(header)} column names. "
            f"Give every column a cell, and put text that holds {delimiter!r} in double quotes."
        )
    if any(map(_NAMES_A_CLIP.fullmatch, cells)) and any(_holds_a_row(cell, delimiter) for cell in cells):
        return UserError(
            "a double quote opens a cell that runs on over the next rows. Put each cell that holds a quotation mark "
            "in double quotes, and double the marks in it."
        )
    pairs = [(name, cell) for name, cell in zip(header, cells, strict=False) if name.strip()]
    try:
        return [(name, parse_list(cell) if _is_list(name, cell) else cell) for name, cell in pairs]
    except (ValueError, SyntaxError, RecursionError):
        return UserError("a cell holds a list that can't be read. Write it as JSON.")


def _holds_a_row(cell: str, delimiter: str) -> bool:
    lines = [line.split(delimiter) for line in cell.splitlines()]
    return bool(lines[1:]) and any(_NAMES_A_CLIP.fullmatch(part) for line in lines if line[1:] for part in line)


def _is_list(name: str, cell: str) -> bool:
    if field_name(name) == "tags":  # or else they are plain, as in [rock, slow]
        return cell.replace(" ", "").startswith(("['", '["'))
    return bool(_LIST_IN_A_CELL.match(cell)) or (field_name(name) in _LIST_COLUMNS and cell.startswith("["))


def sound_rows(path: Path, encoding: str | None, known: Collection[str]) -> Iterator[tuple[str, Fields]]:
    """As `read_table`, for a reader that skips no row."""
    for origin, fields in read_table(path, encoding, known):
        if isinstance(fields, UserError):
            raise UserError(f"{origin}: {fields}")
        yield origin, fields


def renamed(fields: Fields, renames: dict[str, str]) -> Fields:
    if missing := sorted(renames.keys() - fields.keys()):
        raise UserError(f"it has no '{missing[0]}' field, which --columns names. Its fields are {', '.join(fields)}.")
    kept = {name: value for name, value in fields.items() if name not in renames}
    return kept | {ours: fields[theirs] for theirs, ours in renames.items()}


def take(fields: Fields, name: str) -> Any:
    if name not in fields:
        raise UserError(f"it has no '{name}' field. Add it, or remove the row.")
    return fields.pop(name)

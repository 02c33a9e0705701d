"""Users' text: how a file of it is opened, and how a field's name and value are checked."""

import ast
import gzip
import json
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from ..errors import UserError

Fields = dict[str, Any]
MAX_TEXT = 1_000_000  # characters in a prompt, a reply or a turn
_SURROGATE = re.compile("[\ud800-\udfff]")


def compose_accents(text: str) -> str:
    """Users' text goes through this: a letter and its accent may be saved as one character or as two."""
    return unicodedata.normalize("NFC", text)


@lru_cache(1024)
def field_name(name: str) -> str:
    return re.sub(r"\s+", "_", name.strip('\ufeff \t\n"').lower())


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"Unknown encoding '{encoding}'. Try utf-8, utf-16 or cp1252.") from None


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    check_encoding(encoding)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding or "utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). Save it as UTF-8, "
            "or name its encoding, such as --encoding=cp1252 or --encoding=utf-16."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}). Copy or compress it again.") from None


def parse_list(cell: str) -> Any:
    try:
        return json.loads(cell)
    except ValueError:  # pandas writes lists as Python prints them, and arrays with no commas
        return ast.literal_eval(cell.strip().replace("}\n {", "}, {"))


def text_of(value: Any, name: str, limit: int | None = MAX_TEXT) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"'{name}' must be text, not {value!r:.40}. Write it in quotes.")
    if limit and len(value) > limit:
        raise UserError(f"'{name}' has {len(value):,} characters, and the limit is {limit:,}. Shorten it.")
    if _SURROGATE.search(value):
        raise UserError(f"'{name}' holds half of a \\u surrogate pair, or a byte that isn't UTF-8. Remove it.")
    return compose_accents(value)

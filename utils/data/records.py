"""Turn a user's rows into records: the one form that the rest of preparation knows."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utils.data.tables import Fields, read_table
from utils.errors import UserError

_TURN_MARKER = re.compile(r"(?:^|\n\n)(?:Human|Assistant):")
_SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "dev": "val", "test": "val"}
_KNOWN_FIELDS = ("prompt", "chosen", "rejected", "chosen_audio", "rejected_audio", "file_name", "text")


@dataclass(frozen=True)
class Record:
    origin: str  # file and line, for messages
    prompt: str
    sides: tuple[Any, ...]  # texts or recordings' paths: one, or a pair's (rejected, chosen)
    meta: Fields  # further columns
    split: str | None  # as the row states it

    @property
    def is_audio(self) -> bool:
        return isinstance(self.sides[0], Path)

    @property
    def kind(self) -> str:
        if len(self.sides) == 2:
            return "pairs of recordings" if self.is_audio else "pairs of texts"
        return "recordings" if self.is_audio else "completions"

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if self.is_audio else [self.prompt, *self.sides]

    @property
    def topic(self) -> str:
        """What related rows have in common: the prompt, or a dialogue's first turn."""
        return self.prompt.split("\n\nAssistant:")[0]


def read_records(path: Path, encoding: str | None) -> Iterator[Record]:
    kind = None
    for origin, fields in read_table(path, encoding, _KNOWN_FIELDS):
        record = _record(origin, fields, path.parent)
        kind = kind or record.kind
        if record.kind != kind:
            raise UserError(f"{origin} holds {record.kind}, and earlier rows hold {kind}. Give each its own file.")
        yield record


def split_implicit_prompt(first: str, second: str) -> str:
    """The prompt of two whole texts: up to the last turn marker that they share, or else the last whole word."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071
    if markers := list(_TURN_MARKER.finditer(shared)):
        return shared[: markers[-1].end()]
    return shared[: max(map(shared.rfind, " \n\t")) + 1].rstrip()


def _record(origin: str, fields: Fields, folder: Path) -> Record:
    def text(name: str) -> str:
        if name not in fields:
            raise UserError(f"{origin} has no '{name}' field. Add it, or remove the row.")
        value = fields.pop(name)
        if not isinstance(value, str):
            raise UserError(f"{origin}: '{name}' must be text, not {value!r:.40}. Write it in quotes.")
        if re.search("[\ud800-\udfff]", value):
            raise UserError(f"{origin}: '{name}' holds half of a \\u surrogate pair. Remove that escape.")
        return value

    def recording(name: str) -> Path:
        return folder / text(name).strip().replace("\\", "/")

    sides: tuple[Any, ...]
    if fields.keys() & {"chosen_audio", "rejected_audio"}:
        prompt, sides = text("prompt"), (recording("rejected_audio"), recording("chosen_audio"))
    elif "file_name" in fields:
        prompt, sides = text("prompt" if "prompt" in fields else "text"), (recording("file_name"),)
    elif fields.keys() & {"chosen", "rejected"}:
        sides = (text("rejected"), text("chosen"))
        if "prompt" in fields:
            prompt = text("prompt")
        else:
            _refuse_unread_prompt(origin, fields)
            prompt = split_implicit_prompt(*sides)
            sides = tuple(side[len(prompt) :] for side in sides)
    else:
        raise UserError(
            f"{origin}: the fields ({', '.join(fields)}) match no layout. Use file_name and text; "
            "prompt, chosen and rejected; or prompt, chosen_audio and rejected_audio. See docs/data.md."
        )
    split = str(fields.pop("split", None) or "").strip().lower()
    if split and split not in _SPLIT_NAMES:
        raise UserError(f"{origin}: unknown split '{split}'. Use one of {', '.join(_SPLIT_NAMES)}.")
    return Record(origin, prompt, sides, fields, _SPLIT_NAMES.get(split))


def _refuse_unread_prompt(origin: str, fields: Fields) -> None:
    """Replies would pass for whole dialogues, and train with no prompt at all."""
    for name in ("question", "instruction", "input", "query", "context", "conversations", "messages"):
        if fields.get(name):
            raise UserError(f"{origin} has '{name}' but no 'prompt'. If that is the prompt, rename it.")

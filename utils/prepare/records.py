"""The one form that every kind of input is brought to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from utils.audio.recordings import Clip
from utils.data.chat import Conversation
from utils.data.contexts import Context


class Document(NamedTuple):
    """Text that is scored from start to end: in memory, or characters [start, stop) of a file."""

    text: str | Path
    start: int = 0
    stop: int = 0


class Opening(str):
    """The start that two whole texts share. It is no one's turn."""


class Sampled(NamedTuple):
    """A model's own output, which is stored as it is."""

    ids: list[Any]  # tokens, or frames of codes
    prompt_ids: list[int] | None  # None where the text gives them
    n_context: int
    is_cut: bool  # a limit ended it, and not the model


class Stored(NamedTuple):
    """A recording's rows in a data folder, each with its number and its meta."""

    folder: Path
    split: str
    rows: list[tuple[int, dict[str, Any]]]

    @staticmethod
    def place(folder: Path, split: str, row: int) -> Path:
        """Stands in for the recording's file, by which covers name it."""
        return folder / split / str(row)

    @property
    def path(self) -> Path:
        return self.place(self.folder, self.split, self.rows[0][0])


class Span(NamedTuple):
    """Of a recording, in seconds."""

    offset: float | None
    duration: float | None


Side = str | Conversation | Clip | Document | Sampled | Stored


@dataclass(frozen=True)
class Record:
    origin: str  # file and line, for messages
    prompt: str | Conversation
    sides: tuple[Side, ...]  # one, or a pair's (rejected, chosen)
    meta: dict[str, Any] = field(default_factory=dict)  # further columns
    split: str | None = None  # as the row states it
    score: float | None = None  # of a candidate that is yet to be paired
    context: Context | None = None  # of recordings
    cover_of: Path | None = None
    span: Span | None = None

    @property
    def kind(self) -> str:
        is_pair = len(self.sides) == 2 or self.score is not None
        if isinstance(self.sides[0], Sampled):
            return "sampled pairs"
        if isinstance(self.sides[0], Clip | Stored):
            return "pairs of recordings" if is_pair else "recordings"
        return "pairs of texts" if is_pair else "documents" if isinstance(self.sides[0], Document) else "replies"

    @property
    def topic(self) -> str:
        """What related rows have in common: the prompt, or a dialogue's first turn. Empty if nothing."""
        first = self.sides[0]
        if isinstance(first, Document):
            return first.text if isinstance(first.text, str) else ""
        if isinstance(self.prompt, str):
            return self.prompt.split("\n\nAssistant:")[0]
        turns = self.prompt + (first if isinstance(first, list) else [])
        return next((f"\n\nHuman: {turn['content']}" for turn in turns if turn["role"] == "user"), "")


class Encoded(NamedTuple):
    """A row as it is written."""

    frames: np.ndarray
    meta: dict[str, Any] | None  # None: the row goes on in the next one
    prompt: Any = ()
    spans: Any = None  # None: all but a BOS is scored
    recording: Path | None = None
    cover_of: Path | None = None
    remarks: Sequence[tuple[str, str]] = ()  # for the report, each with the row's origin


class BadRow(NamedTuple):
    origin: str
    problem: str

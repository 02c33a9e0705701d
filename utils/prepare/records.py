"""The one form that every kind of input is brought to, and the names that a row's fields go by."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..audio.recordings import Clip, read_recording, resample
from ..data.contexts import Context
from ..errors import UserError
from ..text.messages import DIALOGUE_MARKER
from ..text.reading import Fields, field_name
from ..text.template import Conversation

CONVERSATIONS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "question")
REPLIES = ("completion", "response", "output", "answer")
CANDIDATES = ("responses", "completions", "candidates")
# Other names for our fields, in a row that lacks ours. They hold for preparing and for prompts, in any container.
SYNONYMS = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
KNOWN_FIELDS = (  # in `columns`, these are our side
    *("prompt", "chosen", "rejected", "chosen_audio", "rejected_audio", "file_name", "text", "system", "input"),
    *("history", "label", "score", "scores", "split", "dataset", *CONVERSATIONS, *QUESTIONS, *REPLIES, *CANDIDATES),
    *("cover_of", *Context._fields),
)
RECORDING_FIELDS = ("audio_filepath", "audio_file", "wav_filename", "transcription", "transcript")  # mark a header too
# Users' files often mean other things by these, so in `columns` they are ours only opposite a name that isn't.
_OPTIONAL_FIELDS = ("speaker", "offset", "duration", "tools", "chat_template_kwargs")


class Document(NamedTuple):
    """Text that is scored from start to end: in memory, or characters [start, stop) of a file."""

    text: str | Path
    start: int = 0
    stop: int = 0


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


def as_replies(record: Record | BadRow) -> Record | BadRow:
    """A document that is a whole dialogue -> its first question, and the turns after that."""
    if isinstance(record, Record) and isinstance(side := record.sides[0], Document) and isinstance(side.text, str):
        question, marker, rest = side.text.partition("\nAssistant:")
        if marker and DIALOGUE_MARKER.match(question):
            return replace(record, prompt=question + marker, sides=(rest,))
    return record


class Change(NamedTuple):
    speed: float
    gain_db: float
    delay: float


class Take(NamedTuple):
    """One row's sound."""

    clip: Clip
    change: Change | None = None
    context: Context | None = None

    def read(self, sample_rate: int) -> np.ndarray:
        wave = read_recording(self.clip, sample_rate)
        if self.change is None:
            return wave
        wave = resample(wave, sample_rate * self.change.speed, sample_rate)
        peak = np.abs(wave).max(initial=1e-9)
        gain = min(10 ** (self.change.gain_db / 20), max(1, 1 / peak))  # never into clipping
        return np.pad(wave * np.float32(gain), (1 + int(self.change.delay * sample_rate), 0))


def renames_of(columns: dict[str, str] | None, known: Collection[str] = KNOWN_FIELDS) -> dict[str, str]:
    """Their name -> ours. Each entry may be written either way round, unless both names are ours."""
    optional = _OPTIONAL_FIELDS if known is KNOWN_FIELDS else ()
    renames: dict[str, str] = {}
    for left, right in ((field_name(left), field_name(right)) for left, right in (columns or {}).items()):
        ours = known if left in known or right in known else optional
        if left not in ours and right not in ours:
            listed = ", ".join([*known, *optional])
            raise UserError(f"columns: neither '{left}' nor '{right}' is one of {listed}. Correct it.")
        renames |= {right: left} if left in ours else {left: right}
    return renames


def first_of(fields: Fields, names: tuple[str, ...]) -> str:
    return next((name for name in names if name in fields), "")


def number_of(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise UserError(f"the {name} {value!r:.40} is not a number. Write it like 0.5, with a point.")


def path_of(value: Any, folder: Path) -> Path | None:
    name = "" if value is None else str(value).strip().replace("\\", "/")
    return folder / name if name else None

"""The names that a row's fields go by, and their values as text, numbers and paths."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from utils.data.contexts import Context
from utils.data.tokenizer import compose_accents
from utils.errors import UserError
from utils.prepare.tables import Fields, field_name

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
MAX_TEXT = 1_000_000  # characters in a prompt, a reply or a turn
_SURROGATE = re.compile("[\ud800-\udfff]")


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


def renamed(fields: Fields, renames: dict[str, str]) -> Fields:
    if missing := sorted(renames.keys() - fields.keys()):
        raise UserError(f"it has no '{missing[0]}' field, which --columns names. Its fields are {', '.join(fields)}.")
    kept = {name: value for name, value in fields.items() if name not in renames}
    return kept | {ours: fields[theirs] for theirs, ours in renames.items()}


def first_of(fields: Fields, names: tuple[str, ...]) -> str:
    return next((name for name in names if name in fields), "")


def take(fields: Fields, name: str) -> Any:
    if name not in fields:
        raise UserError(f"it has no '{name}' field. Add it, or remove the row.")
    return fields.pop(name)


def text_of(value: Any, name: str, limit: int | None = MAX_TEXT) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"'{name}' must be text, not {value!r:.40}. Write it in quotes.")
    if limit and len(value) > limit:
        raise UserError(f"'{name}' has {len(value):,} characters, and the limit is {limit:,}. Shorten it.")
    if value.isascii():
        return value
    if _SURROGATE.search(value):
        raise UserError(f"'{name}' holds half of a \\u surrogate pair, or a byte that isn't UTF-8. Remove it.")
    return compose_accents(value)


def with_tags(text: str, tags: Any) -> str:
    """A recording's prompt: `[tag, tag]`, and its text on the next line. `tags` is a list, or one text."""
    listed = [text_of(tag, "tags").strip() for tag in (tags if isinstance(tags, list) else [tags]) if tag is not None]
    heading = f"[{', '.join(filter(None, listed))}]" if any(listed) else ""
    return "\n".join(filter(None, [heading, text_of(text, "text")]))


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

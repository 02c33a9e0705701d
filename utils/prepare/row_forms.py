"""Tell a row's form from its fields, and make its records. docs/data.md shows each form."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

import funcy

from ..audio.recordings import Clip
from ..data.contexts import Context
from ..data.tables import renamed, take
from ..errors import UserError
from ..text.messages import Opening, as_turns, take_options, text_or_turns, turn, with_options
from ..text.reading import Fields, text_of
from ..text.template import TRAIN, Conversation
from .recording_lists import take_recordings
from .records import (
    CANDIDATES,
    CONVERSATIONS,
    QUESTIONS,
    REPLIES,
    SYNONYMS,
    Document,
    Record,
    Sampled,
    Side,
    first_of,
    number_of,
    path_of,
)
from .splits import SPLITS

_TURN_MARKER = re.compile(r"(?:^|\n\n)(?:Human|Assistant):")
_LABELS = dict.fromkeys(("true", "1", "1.0", "yes", "good"), 1.0)
_LABELS |= dict.fromkeys(("false", "0", "0.0", "no", "bad"), 0.0)
_LATER_TURNS = "turns_after_the_last_reply"  # fields of the meta, which the summary names
_LEFTOVER_REPLY = "leftover_reply"
_Parts = list[tuple[str | Conversation, tuple[Side, ...], float | None]]  # prompt, sides, score


def records_of(origin: str, fields: Fields, folder: Path, renames: dict[str, str]) -> list[Record]:
    """One record, or one for each scored candidate. Fields that the layout doesn't use become its meta."""
    fields = renamed(fields, renames)
    split = str(fields.pop("split", None) or "").strip().lower()
    if split and split not in SPLITS:
        raise UserError(f"unknown split '{split}'. Use one of {', '.join(SPLITS)}.")
    context = take_context(fields, folder)
    original = path_of(fields.get("cover_of"), folder)
    span = None
    parts = _sampled_parts(fields)
    if not parts and (recordings := take_recordings(fields, folder)):
        prompt, clips, span = recordings
        parts = [(prompt, clips, None)]
    parts = parts or _with_options(_text_parts(fields), fields)
    sides = parts[0][1]
    if (context or original) and not isinstance(sides[0], Clip):
        raise UserError("only recordings can have an audio context, or be covers. Remove that field.")
    if original and len(sides) == 2:
        raise UserError("cover_of links single recordings. Give a pair its original as original_audio.")
    meta = {name: str(value) if isinstance(value, Clip) else value for name, value in fields.items()}
    links = (context, original, span)
    return [Record(origin, prompt, sides, meta, SPLITS.get(split), score, *links) for prompt, sides, score in parts]


def take_context(fields: Fields, folder: Path) -> Context | None:
    return Context.of({name: fields.pop(name, None) for name in Context._fields}, folder)


def prompt_of(fields: Fields) -> str | Conversation:
    """Take the prompt out of a row that is to be sampled from."""
    _take_our_names(fields)
    prompt = _prompt(fields, _stated_replies(fields))
    if isinstance(prompt, list):
        if not (asked := _without_its_reply(prompt, [], fields)):
            raise UserError("it has no turn to reply to. Add the user's.")
        return with_options(asked, take_options(fields))
    if prompt is None and "text" not in fields and fields.keys() & {"lyrics", "tags"}:
        return text_of(fields.pop("lyrics", None) or "", "lyrics")
    if prompt is None and "text" not in fields:
        raise UserError(f"it has no 'prompt' field. Its fields are {', '.join(fields)}. Rename one of them.")
    return text_of(fields.pop("text"), "text") if prompt is None else prompt


def lacks_a_prompt(fields: Fields, record: Record) -> bool:
    """Whether a pair of plain texts states no prompt, and has no dialogue that implies one."""
    is_plain_pair = "chosen" in fields and isinstance(record.sides[0], str)
    return is_plain_pair and "prompt" not in fields and not _TURN_MARKER.search(str(record.prompt))


def split_implicit_prompt(first: str, second: str) -> str:
    """The prompt of two whole texts: up to the last turn marker that they share, or else the last whole word."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071
    if markers := list(_TURN_MARKER.finditer(shared)):
        return shared[: markers[-1].end()]
    return shared[: max(map(shared.rfind, " \n\t")) + 1].rstrip()


def _sampled_parts(fields: Fields) -> _Parts:
    """Pairs from rank.py. Their text and WAV files are for people."""
    form = "codes" if "chosen_codes" in fields and "chosen_ids" not in fields else "ids"
    if f"chosen_{form}" not in fields or "coding" not in fields:
        return []
    prompt_ids = take(fields, "prompt_ids") if form == "ids" else fields.pop("prompt_ids", None)
    n_context = fields.pop("context_frames", 0)
    sides = tuple(
        Sampled(take(fields, f"{side}_{form}"), prompt_ids, n_context, bool(fields.pop(f"{side}_is_cut", False)))
        for side in ("rejected", "chosen")
    )
    for name in ("chosen", "rejected", "chosen_codes", "rejected_codes"):
        fields.pop(name, None)
    return [(text_or_turns(take(fields, "prompt"), "prompt"), sides, None)]


def _text_parts(fields: Fields) -> _Parts:
    _take_our_names(fields)
    if fields.keys() & {"chosen", "rejected"}:
        sides = [text_or_turns(take(fields, name), name) for name in ("rejected", "chosen")]
        return [(*_agree(_prompt(fields, sides), sides, fields), None)]
    if name := first_of(fields, CANDIDATES):
        candidates = _candidates(fields, name)
        prompt = _needed(_prompt(fields, [reply for reply, _ in candidates]), name)
        return [(*_agree(prompt, [reply], fields), score) for reply, score in candidates]
    if name := first_of(fields, REPLIES):
        reply = text_or_turns(fields.pop(name), name)
        return [(*_agree(_needed(_prompt(fields, [reply]), name), [reply], fields), _score(fields))]
    if first_of(fields, CONVERSATIONS):
        repeated = {"prompt": fields.pop("prompt")} if "prompt" in fields else {}  # its first turns
        turns = as_turns(_prompt(fields, []), "user")
        fields.update(repeated)
        score = _score(fields)
        n_prompt = 0 if score is None else len(turns) - 1  # a judgement is of the last turn
        return [(turns[:n_prompt], (_with_a_reply(turns[n_prompt:], fields),), score)]
    if "text" in fields and "prompt" not in fields:
        return [("", (Document(text_of(fields.pop("text"), "text", limit=None)),), None)]
    raise UserError(
        f"its fields ({', '.join(fields)}) match no layout in docs/data.md, such as prompt, chosen and rejected. "
        "Map them with --columns=prompt=THEIR_NAME,chosen=THEIR_NAME."
    )


def _prompt(fields: Fields, replies: list[str | Conversation]) -> str | Conversation | None:
    """A `prompt` string stays plain text. Every other way to give a prompt states a conversation."""
    name = first_of(fields, ("prompt", *CONVERSATIONS, *QUESTIONS, "input"))
    if fields.keys() & CONVERSATIONS and isinstance(fields.get("prompt"), str):  # the first turn, repeated
        name = first_of(fields, CONVERSATIONS)
    if not name:
        return None
    prompt = text_or_turns(fields.pop(name), name)
    if name in CONVERSATIONS and replies and isinstance(prompt, list):
        prompt = _without_its_reply(prompt, replies, fields)
    for extra in ("input", "context") if isinstance(prompt, str) else ():
        if fields.get(extra) and name not in QUESTIONS:
            raise UserError(f"it has both '{name}' and '{extra}'. Join them in one field, or remove '{extra}'.")
        if text := fields.pop(extra, None):
            prompt = f"{prompt}\n{text_of(text, extra)}"
    if name == "prompt" and isinstance(prompt, str) and all(fields.get(key) is None for key in ("system", "history")):
        return prompt
    return _earlier_turns(fields) + as_turns(prompt, "user")


def _without_its_reply(turns: Conversation, replies: list[str | Conversation], fields: Fields) -> Conversation:
    """A row with replies may also carry its whole conversation. No reply may stand in another's context."""
    for reply in (as_turns(reply, "assistant") for reply in replies):
        if reply and reply[0]["role"] == "assistant" and turns[-len(reply) :] == reply:
            return turns[: -len(reply)]
    n_kept = len(turns) - funcy.ilen(itertools.takewhile(lambda turn: turn["role"] == "assistant", reversed(turns)))
    if later := turns[n_kept:]:
        fields[_LEFTOVER_REPLY] = later
    return turns[:n_kept]


def _stated_replies(fields: Fields) -> list[str | Conversation]:
    names = [name for name in ("chosen", "rejected", *REPLIES) if isinstance(fields.get(name), str | list | dict)]
    return [text_or_turns(fields[name], name) for name in names] if first_of(fields, CONVERSATIONS) else []


def _earlier_turns(fields: Fields) -> Conversation:
    system, history = fields.pop("system", None), fields.pop("history", None) or []
    if not isinstance(history, list) or any(not isinstance(two, list) or len(two) != 2 for two in history):
        raise UserError("'history' must be a list of [question, answer]. Correct it.")
    exchanges = [turn(role, text) for two in history for role, text in zip(("user", "assistant"), two, strict=True)]
    return ([turn("system", system)] if system else []) + exchanges


def _agree(
    prompt: str | Conversation | None, sides: list[Any], fields: Fields
) -> tuple[str | Conversation, tuple[Side, ...]]:
    """Bring a prompt and its replies to one form. Sides that are whole dialogues give the prompt themselves."""
    if all(isinstance(part, str | None) for part in (prompt, *sides)):
        if isinstance(prompt, str) and _TURN_MARKER.search(prompt):  # which the sides may repeat
            sides = [side.removeprefix(prompt) for side in sides]
        if prompt is not None:
            return prompt, tuple(sides)
        shared = split_implicit_prompt(*sides)
        unused = [name for name, value in fields.items() if isinstance(value, str) and value and name != "dataset"]
        if unused and not _TURN_MARKER.search(shared) and (not shared or any(" " in fields[name] for name in unused)):
            raise UserError(
                f"it has no 'prompt', but has {', '.join(unused)}. Name the prompt with --columns=prompt=NAME, or if "
                "the sides are whole texts, add an empty 'prompt'."
            )
        return Opening(shared), tuple(side[len(shared) :] for side in sides)
    sides = [as_turns(side, "assistant") for side in sides]
    context = as_turns(prompt or _earlier_turns(fields), "user")
    if all(side and side[0]["role"] != "assistant" for side in sides):
        alike = itertools.takewhile(lambda turns: turns[0] == turns[-1], zip(*sides, strict=False))
        n_shared = min(len(list(alike)), *(len(side) - 1 for side in sides))
        own = sides[0][:n_shared]
        if any(turn in own for turn in context if turn["role"] != "system"):  # the sides repeat the prompt
            context = [turn for turn in context if turn["role"] == "system"]
        context, sides = [turn for turn in context if turn not in own] + own, [side[n_shared:] for side in sides]
    return context, tuple(_with_a_reply(side, fields) for side in sides)


def _candidates(fields: Fields, name: str) -> list[tuple[Any, float]]:
    listed = fields.pop(name)
    if not isinstance(listed, list) or not listed:
        raise UserError(f"'{name}' must be a list of replies. Correct it.")
    if "scores" in fields:
        replies, scores = listed, fields.pop("scores")
    elif all(isinstance(item, dict) and "score" in item for item in listed):
        replies = [item.get(first_of(item, ("text", "content", *REPLIES))) for item in listed]
        scores = [item["score"] for item in listed]
        for key in sorted({key for item in listed for key in item} - {"text", "content", "score", *REPLIES}):
            fields[f"{name}.{key}"] = [item.get(key) for item in listed]
    else:
        raise UserError(f"'{name}' has no scores. Add a 'scores' list, or write each as {{text, score}}.")
    if not isinstance(scores, list) or len(scores) != len(replies):
        raise UserError(f"'scores' must be a list as long as '{name}'. Correct it.")
    return [
        (text_or_turns(reply, name), number_of(score, "score")) for reply, score in zip(replies, scores, strict=True)
    ]


def _score(fields: Fields) -> float | None:
    if "score" in fields:
        return number_of(fields.pop("score"), "score")
    if "label" not in fields:
        return None
    label = str(fields.pop("label")).strip().lower()
    if label not in _LABELS:
        raise UserError(f"'label' must be true or false, not {label!r:.40}. For a rating, name the field 'score'.")
    return _LABELS[label]


def _needed(prompt: str | Conversation | None, reply_name: str) -> str | Conversation:
    if prompt is None:
        raise UserError(f"it has '{reply_name}' but no 'prompt'. Add one, or name it with --columns=prompt=THEIR_NAME.")
    return prompt


def _with_a_reply(turns: Conversation, fields: Fields) -> Conversation:
    """Up to the last turn that is trained on: nothing after it could be scored."""
    replies = [i for i, turn in enumerate(turns) if turn["role"] == "assistant" and turn.get(TRAIN, True)]
    if not replies:
        raise UserError("it has no assistant turn to score. Add one, or remove the row.")
    if later := turns[replies[-1] + 1 :]:
        fields[_LATER_TURNS] = later
    return turns[: replies[-1] + 1]


def _with_options(parts: _Parts, fields: Fields) -> _Parts:
    """Plain text has no template to give them to."""
    options = {} if isinstance(parts[0][0], str) else take_options(fields)
    if not options:
        return parts

    def of_turns(prompt: Any, sides: Any) -> tuple[Any, Any]:
        return with_options(prompt, options), sides if prompt else tuple(with_options(side, options) for side in sides)

    return [(*of_turns(prompt, sides), score) for prompt, sides, score in parts]


def _take_our_names(fields: Fields) -> None:
    if isinstance(fields.get("input"), dict) and "messages" in fields["input"]:  # OpenAI's, with tools and more
        fields.update(fields.pop("input"))
    for theirs, ours in SYNONYMS.items():
        if theirs in fields and ours not in fields:
            fields[ours] = fields.pop(theirs)

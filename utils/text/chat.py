"""A conversation -> ids. Each scored turn follows the very ids that the model gets when it is to write that turn."""

import os
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import funcy

from ..errors import UserError
from .template import OPTIONS, THOUGHT, TRAIN, ChatTemplate, Conversation, Turn, mark
from .tokenizer import Tokenizer

THOUGHT_START, THOUGHT_END = "<think>", "</think>"
_OVERLAP = 128  # characters
_LAST_WORDS = re.compile(r".*\w(?= \S+ )", re.DOTALL)
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]]*\Z")
_EMPTY_THOUGHT = re.compile(rf"\A\s*(?:{THOUGHT_START})?\s*{THOUGHT_END}\s*")
_INLINE_THOUGHT = re.compile(rf"(.*{THOUGHT_END}\s*)(.*)", re.DOTALL)
_LEFT_OUT = "not trained on, since the chat template leaves it out: %s, in {n} conversations (the first: {first})"
_KEPT_THOUGHT = (
    "kept the thoughts of {n} conversations, which the chat template would drop, as <think>...</think> at the start "
    "of their turns (the first: {first})"
)
_CLOSED_THOUGHT = (
    "{n} conversations have turns with no thought, where the chat template opens one: they are trained to close it at "
    "once (the first: {first})"
)
_NO_CONTEXT = "{n} conversations open with a reply that nothing prompts, which isn't scored (the first: {first})"
_OUR_KEYS = ("role", "content", "tool_calls", THOUGHT, TRAIN, OPTIONS)
_ANOTHER_TEMPLATE = "Give a template that writes them, as --chat_template=FILE."


class Exchange(NamedTuple):
    context: str
    target: str
    has_end: bool  # whether the template gave it a token to stop at


@dataclass
class ChatRow:
    ids: list[int]
    spans: list[tuple[int, int]] = field(default_factory=list)  # of the scored turns


def encode_chat_prompt(tokenizer: Tokenizer, turns: Conversation) -> list[int]:
    """As transformers' apply_chat_template, with the generation prompt: only the template adds a BOS."""
    return tokenizer.encode_whole(tokenizer.template.render(turns, add_generation_prompt=True))


def rows_of(tokenizer: Tokenizer, exchanges: Iterable[Exchange]) -> list[ChatRow]:
    """A turn joins the row of the turn before, if that row's ids are how its own context starts."""
    rows: list[ChatRow] = []
    text = None  # of the last row, if its ids are those of that text as one string
    ended: list[bool] = []
    for context, target, has_end in exchanges:
        between = _follow(tokenizer, text, context[len(text) :]) if text and context.startswith(text) else None
        if between is None:
            rows.append(ChatRow(tokenizer.encode_whole(context)))
            ended.append(False)
        else:
            rows[-1].ids += between
        ids = _follow(tokenizer, context, target)
        text = None if ids is None else context + target
        if ids is None:  # the model can't change its prompt's last token, so it goes on from there
            ids = _apart(tokenizer, target)
        start = len(rows[-1].ids)
        rows[-1].ids += ids
        rows[-1].spans.append((start, start + len(ids)))
        ended[-1] = has_end
    for row, has_end in zip(rows, ended, strict=True):
        start, stop = row.spans[-1]
        if not has_end and row.ids[start:][-1:] != [tokenizer.end_id]:
            row.ids.append(tokenizer.end_id)
            row.spans[-1] = (start, stop + 1)
    return rows


def as_pieces(exchanges: Iterable[Exchange]) -> tuple[list[str], bool]:
    """One text, cut so that context and scored turns alternate; and whether it ends in a token to stop at."""
    pieces, text = [], ""
    for context, target, has_end in exchanges:  # noqa: B007
        if not context.startswith(text):
            raise UserError("the chat template rewrites earlier turns. Give each reply a row, as its completion.")
        pieces += [context[len(text) :], target]
        text = context + target
    return pieces, has_end


def _follow(tokenizer: Tokenizer, text: str, more: str) -> list[int] | None:
    """The ids that `more` adds to those of `text`, when they are one string. None if it also changes them.

    Only the end of `text` is encoded again: tokenizers merge nothing across a special token, or a word's end.
    """
    start = max(0, len(text) - _OVERLAP)
    if specials := tokenizer.template.specials_in(text, start):
        overlap = text[specials[-1].start() :]
    else:
        words = _LAST_WORDS.match(text, start)
        overlap = text[words.end() :] if words else text
    before = tokenizer.encode_whole(overlap)
    ids = tokenizer.encode_whole(overlap + more)
    return ids[len(before) :] if ids[: len(before)] == before else None


def _apart(tokenizer: Tokenizer, target: str) -> list[int]:
    cut = min((found.start() for found in tokenizer.template.specials_in(target)), default=len(target))
    return tokenizer.encode_continuation(target[:cut]) + tokenizer.encode_whole(target[cut:])


def exchanges_of(
    template: ChatTemplate, prompt: Conversation, reply: Conversation, remarks: set[str], last_only: bool = False
) -> Iterator[Exchange]:
    """Of the assistant's turns in `reply`. Adds to `remarks` what the user should know."""
    turns = prompt + reply
    scored = [
        i for i in range(len(prompt), len(turns)) if turns[i]["role"] == "assistant" and turns[i].get(TRAIN, True)
    ]
    for i in scored[-1:] if last_only else scored:
        try:
            context = template.render(turns[:i], True)
        except UserError:
            if i or len(scored) == 1:
                raise
            remarks.add(_NO_CONTEXT)
            continue
        yield _exchange(template, turns[: i + 1], context, remarks)


def _exchange(template: ChatTemplate, turns: Conversation, context: str, remarks: set[str]) -> Exchange:
    omissions = omissions_of(template, turns)
    remarks.update(_LEFT_OUT % other for other in omissions.others)
    *earlier, turn = turns
    has_thought = THOUGHT in turn or _has_inline_thought(turn)
    turn, dropped = _without_thought(turn) if omissions.thought else (turn, "")
    whole = template.render([*earlier, turn])
    unanswered, written = (
        ("", whole[len(context) :]) if whole.startswith(context) else _realigned(template, earlier, turn)
    )
    if THOUGHT not in turn and written.count(THOUGHT_END) > turn["content"].count(THOUGHT_END) > 0:
        # The template wrote an empty thought before the one in the text, so it wants that under its own key.
        turn, inline = _without_thought(turn)
        inner = inline.strip().removeprefix(THOUGHT_START).removesuffix(THOUGHT_END).strip()
        return _exchange(template, [*earlier, turn | {THOUGHT: inner} if inner else turn], context, remarks)

    prompt_end = context[-20:].rstrip()
    is_thinking = prompt_end.endswith(THOUGHT_START)
    has_thought_already = prompt_end.endswith(THOUGHT_END)
    if has_thought and not is_thinking and (has_thought_already or unanswered.strip()):
        raise UserError(
            f"turn {len(turns)} has a thought, but the chat template prompts for a reply with none. Turn thinking on "
            f'in the row\'s {OPTIONS}, as with {{"enable_thinking": true}}, or remove the thought.'
        )
    if dropped:
        remarks.add(_KEPT_THOUGHT)
        dropped = dropped.lstrip().removeprefix(THOUGHT_START).lstrip() if is_thinking else dropped
        written = dropped + _EMPTY_THOUGHT.sub("", written).lstrip()
    elif has_thought_already:
        written = _EMPTY_THOUGHT.sub("", written)
    elif is_thinking and THOUGHT_END not in written:
        remarks.add(_CLOSED_THOUGHT)
        written = THOUGHT_END + written
    return Exchange(context, *_through_its_end(template, turn, written))


def _realigned(template: ChatTemplate, earlier: Conversation, turn: Turn) -> tuple[str, str]:
    """For a template that writes the earlier turns, or the prompt for this one, otherwise once it is there.

    Both texts are followed from a mark at the end of the turn before, to where they part. Return the rest of each.
    """
    earlier = [*earlier[:-1], *(last | {"content": last["content"] + mark("end")} for last in earlier[-1:])]
    asked = template.render(earlier, True)
    whole = template.render([*earlier, turn])
    if earlier and (mark("end") not in asked or mark("end") not in whole):
        raise UserError(f"the chat template rewrites turn {len(earlier)} when a reply follows. Correct the template.")
    asked = asked.rpartition(mark("end"))[2]
    whole = whole.rpartition(mark("end"))[2]
    shared = os.path.commonprefix([asked, whole])  # noqa: RUF071
    n_shared = len(shared if shared == asked else _OPEN_TAG.sub("", shared))
    if earlier and asked.strip() and not n_shared:
        raise UserError(f"the chat template ends turn {len(earlier)} otherwise when a reply follows. Correct it.")
    return asked[n_shared:], whole[n_shared:]


def _through_its_end(template: ChatTemplate, turn: Turn, written: str) -> tuple[str, bool]:
    ending = template.call_ending if "tool_calls" in turn else template.ending
    if not ending.is_written:
        return written.removesuffix(ending.token) + ending.token, bool(ending.token)
    if written.endswith(ending.token + ending.trailer):
        return written.removesuffix(ending.trailer), True
    if any(found.end() == len(written.rstrip()) for found in template.specials_in(written)):
        return written.rstrip(), True
    raise UserError(f"the chat template doesn't end this reply with {ending.token}, as it ends others. Correct it.")


def _has_inline_thought(turn: Turn) -> bool:
    return THOUGHT_END in _EMPTY_THOUGHT.sub("", turn["content"])


def _without_thought(turn: Turn) -> tuple[Turn, str]:
    """The turn, and its thought as text to go before it."""
    if THOUGHT in turn:
        rest = {key: value for key, value in turn.items() if key != THOUGHT}
        return rest, f"{THOUGHT_START}\n{turn[THOUGHT].strip()}\n{THOUGHT_END}\n\n"
    found = _INLINE_THOUGHT.fullmatch(turn["content"])
    assert found
    return turn | {"content": found[2]}, found[1] if _has_inline_thought(turn) else ""


class Omissions(NamedTuple):
    thought: bool  # of the last turn
    others: list[str]  # that the model can do without


def omissions_of(template: ChatTemplate, turns: Conversation) -> Omissions:
    """For training on the last turn. Refuses the loss of that turn, or of what it answers."""
    shape = tuple(map(_shape, turns))
    if shape not in template.omissions:
        template.omissions[shape] = _find(template, turns)
    return template.omissions[shape]


def _shape(turn: Turn) -> Hashable:
    has_text = (bool(turn["content"].strip()), THOUGHT_END in turn["content"])
    options = {name: value if isinstance(value, bool | int) else ... for name, value in turn.get(OPTIONS, {}).items()}
    return turn["role"], has_text, tuple(turn), len(turn.get("tool_calls", ())), tuple(options.items())


def _find(template: ChatTemplate, turns: Conversation) -> Omissions:
    marked = [_marked(turn, i) for i, turn in enumerate(turns)]
    whole = template.render(marked)
    context = template.render(marked[:-1], True) if marked[:-1] else ""
    others = []
    for i, turn in enumerate(turns):
        role = turn["role"]
        text = whole if i == len(turns) - 1 else context
        if any(mark(f"{i}call{k}") not in text for k in range(len(turn.get("tool_calls", ())))):
            raise UserError(f"the chat template leaves out the tool calls of turn {i + 1}. {_ANOTHER_TEMPLATE}")
        if not turn["content"].strip() or mark(i) in text:
            continue
        if "tool_calls" in turn:
            others.append("the text beside a tool call")
        elif role in ("system", "developer"):
            others.append(f"the {role} message")
        else:
            raise UserError(f"the chat template leaves out {role} messages, such as turn {i + 1}. {_ANOTHER_TEMPLATE}")
    for key in funcy.distinct(key for turn in turns for key in turn if key not in _OUR_KEYS):
        if _writes(template, [funcy.omit(turn, [key]) for turn in marked], whole, context):
            others.append(f"the message key '{key}'")
    options = turns[0].get(OPTIONS, {})
    for name in options:
        # A switch may be set to its default, so another value is tried too.
        value = options[name]
        changed = [funcy.omit(options, [name]), *([options | {name: not value}] if isinstance(value, bool) else [])]
        if all(_writes(template, [marked[0] | {OPTIONS: other}, *marked[1:]], whole, context) for other in changed):
            others.append("the row's tools" if name == "tools" else f"'{name}' of {OPTIONS}")
    last = turns[-1]
    has_thought = THOUGHT in last or THOUGHT_END in last["content"]
    return Omissions(has_thought and mark(f"{len(turns) - 1}thought") not in whole, funcy.ldistinct(others))


def _writes(template: ChatTemplate, turns: Conversation, whole: str, context: str) -> bool:
    try:
        return template.render(turns) == whole and (not turns[:-1] or template.render(turns[:-1], True) == context)
    except UserError:
        return False


def _marked(turn: Turn, i: int) -> Turn:
    marked = turn | {"content": mark(i) if turn["content"].strip() else ""}
    if THOUGHT in turn:
        marked[THOUGHT] = mark(f"{i}thought")
    elif THOUGHT_END in turn["content"]:
        marked["content"] = f"{THOUGHT_START}{mark(f'{i}thought')}{THOUGHT_END}{mark(i)}"
    if "tool_calls" in turn:
        marked["tool_calls"] = [
            funcy.set_in(call, ["function", "arguments"], {"key": mark(f"{i}call{k}")})
            for k, call in enumerate(turn["tool_calls"])
        ]
    return marked

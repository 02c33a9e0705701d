"""A chat template, and what it does with a conversation.

Templates differ in the keys that they read, in what they leave out, and in how they end a turn. We learn that by
rendering marks of our own, and never by looking for a user's text in the result.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NamedTuple, NoReturn

import funcy
import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from ..errors import UserError

Turn = dict[str, Any]  # a role and text content, and perhaps tool_calls, the keys below, and any others
Conversation = list[Turn]
THOUGHT = "reasoning_content"
TRAIN = "train"  # False on a turn that is only context
OPTIONS = "chat_template_kwargs"  # on the first turn: the template's further variables, such as `tools`
Writer = Callable[[Conversation, bool, dict[str, Any]], str]  # of messages, add_generation_prompt and the options
_THOUGHT_KEYS = (THOUGHT, "thinking", "reasoning", "thought")
_AS_A_PART = "part"
_DUMPED_PART = re.compile(r"""["']thinking["']""")  # by a template that takes only text
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_TEMPLATE_DATE = datetime(2024, 7, 26)  # for templates that print the date: the same file must give the same tokens


def mark(label: object) -> str:
    """Text that no template escapes, trims or writes itself."""
    return f"Zq{label}qZ"


_QUESTION = {"role": "user", "content": mark("question")}
_REPLY = {"role": "assistant", "content": mark("reply")}
_FUNCTION = {"name": mark("tool"), "arguments": {"key": mark("argument")}}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "id": "a" * 9, "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": mark("result"), "name": mark("tool"), "tool_call_id": "a" * 9}


class _Form(NamedTuple):
    """Of the messages that a template takes."""

    has_parts: bool = False  # content is a list
    omits_empty_content: bool = False  # beside a tool call, as transformers does with a null
    has_text_arguments: bool = False
    thought_key: str = THOUGHT


class Ending(NamedTuple):
    token: str  # at which the model stops; empty if the template has none
    trailer: str = ""  # what the template writes after it, at the end of a conversation
    is_written: bool = True  # False: it is the token that opens the next turn


class ChatTemplate:
    def __init__(self, write: Writer, specials: Collection[str], ends: Collection[str]) -> None:
        """`ends` are those of the special tokens at which the model is known to stop."""
        self._write = write
        self._ends = ends
        self.omissions: dict[Hashable, Any] = {}  # by shape of conversation, for chat.py
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")

    def render(self, turns: Conversation, add_generation_prompt: bool = False) -> str:
        return self._render(self._form, turns, add_generation_prompt)

    def specials_in(self, text: str, start: int = 0) -> list[re.Match[str]]:
        return list(self._special.finditer(text, start))

    @cached_property
    def ending(self) -> Ending:
        """Of a reply in words."""
        last = self._try([_QUESTION, _REPLY]).partition(mark("reply"))[2]
        following = self._try([_QUESTION, _REPLY, _QUESTION | {"content": mark("next")}])
        between = following.partition(mark("reply"))[2].partition(mark("next"))[0]
        if not (written := self.specials_in(last)):
            return Ending(self._first_token(between.removeprefix(last)), is_written=False)
        # What only the last turn has ends the text, and not the turn: unless the turn has nothing else.
        n_shared = len(os.path.commonprefix([last, between]))  # noqa: RUF071
        closing = [found for found in written if not between.startswith("user", found.end())]
        shared = [found for found in closing if found.end() <= n_shared] or written[:1]
        adjoining = [shared[0], *(b for a, b in funcy.takewhile(_adjoin, funcy.pairwise(shared)))]
        end = next((found for found in shared if found[0] in self._ends), adjoining[-1])
        return Ending(end[0], last[end.end() :])

    @cached_property
    def call_ending(self) -> Ending:
        """Of a turn that calls a tool."""
        call = self._try([_QUESTION, _CALL])
        if mark("argument") not in call or (self.ending.is_written and call.endswith("".join(self.ending[:2]))):
            return self.ending
        answered = self._try([_QUESTION, _CALL, _RESULT])
        next_token = self._first_token(answered[len(call) :]) if answered.startswith(call) else ""
        if next_token and not self.ending.is_written:
            return Ending(next_token, is_written=False)
        last = funcy.last(self.specials_in(call, call.rindex(mark("argument"))))
        if last and not call[last.end() :].strip():
            return Ending(last[0], call[last.end() :])
        return Ending(next_token or self.ending.token, is_written=False)

    @cached_property
    def _form(self) -> _Form:
        def first(forms: Iterable[_Form], works: Callable[[_Form], bool]) -> _Form:
            listed = list(forms)
            return next(filter(works, listed), listed[0])

        def writes_text(form: _Form) -> bool:
            text = self._try([_QUESTION, _REPLY], form)
            return mark("question") in text and mark("reply") in text

        def writes_calls(form: _Form) -> bool:
            text = self._try([_QUESTION, _CALL], form)
            return mark("argument") in text and str(_FUNCTION["arguments"]) not in text  # as Python prints it

        def writes_thoughts(form: _Form) -> bool:
            questions = (_QUESTION, _QUESTION | {OPTIONS: _THINKING_ON})
            turns = ([asked, said | {THOUGHT: mark("thought")}] for asked in questions for said in (_REPLY, _CALL))
            texts = (self._try(probe, form) for probe in turns)
            return any(mark("thought") in text and not _DUMPED_PART.search(text) for text in texts)

        form = first((_Form(), _Form(has_parts=True)), writes_text)
        forms = (_Form(form.has_parts, omits, as_text) for as_text in (False, True) for omits in (False, True))
        form = first(forms, writes_calls)
        return first((form._replace(thought_key=key) for key in (*_THOUGHT_KEYS, _AS_A_PART)), writes_thoughts)

    def _first_token(self, text: str) -> str:
        found = self._special.match(text)
        return found[0] if found else ""

    def _try(self, turns: Conversation, form: _Form | None = None) -> str:
        try:
            return self._render(form or self._form, turns, False)
        except UserError:
            return ""

    def _render(self, form: _Form, turns: Conversation, add_generation_prompt: bool) -> str:
        messages = [turn if len(turn) == 2 and not form.has_parts else _in_form(turn, form) for turn in turns]
        return self._write(messages, add_generation_prompt, turns[0].get(OPTIONS, {}) if turns else {})


def _adjoin(pair: tuple[re.Match[str], re.Match[str]]) -> bool:
    return pair[0].end() == pair[1].start()


def _in_form(turn: Turn, form: _Form) -> Turn:
    message = funcy.omit(turn, (OPTIONS, TRAIN, THOUGHT))
    parts = [{"type": "text", "text": turn["content"]}]
    if form.has_parts:
        message["content"] = parts
    if "tool_calls" in turn and not turn["content"] and form.omits_empty_content:
        del message["content"]
    if "tool_calls" in turn and form.has_text_arguments:
        message["tool_calls"] = [
            funcy.update_in(call, ["function", "arguments"], _as_text) for call in turn["tool_calls"]
        ]
    if THOUGHT in turn and form.thought_key == _AS_A_PART:
        message["content"] = [{"type": "thinking", "thinking": turn[THOUGHT]}, *(parts if turn["content"] else [])]
    elif THOUGHT in turn:
        message[form.thought_key] = turn[THOUGHT]
    return message


def _as_text(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def run_template(source: str, variables: dict[str, Any]) -> str:
    try:
        return _compile(source).render({"tools": None, "documents": None} | variables)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"the tokenizer's chat template is damaged (line {error.lineno}: {error}). Restore it."
        ) from None
    except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
        raise UserError(f"the chat template refuses this conversation ({error!s:.300}). Correct its turns.") from None


class _Namespace(Namespace):
    """Holds no special names: Python and Jinja's filters would call those outside the sandbox."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace can't hold {name}")
        super().__setitem__(name, value)


@cache
def _compile(source: str) -> jinja2.Template:
    """With the names and options that transformers gives a template."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        """Without `default` and `cls`, which json would call outside the sandbox."""
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": _TEMPLATE_DATE.strftime}
    environment.globals |= {"namespace": _Namespace, "dict": lambda *items, **named: dict(*items, **named)}
    environment.filters["tojson"] = tojson
    # transformers' {% generation %} block only marks its content.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source))

"""Render a conversation with a tokenizer's chat template, and find the assistant's turns in the result."""

import itertools
import json
import os
import re
from collections.abc import Callable, Collection
from datetime import datetime
from functools import cache, partial
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from utils.data.tokenizer import Tokenizer
from utils.errors import UserError

Conversation = list[dict[str, str]]  # each with a role and content

# For a tokenizer that has none: the form of the HH dialogues.
DEFAULT_TEMPLATE = (
    "{% for m in messages %}{{ '\n\n' + ('Human' if m.role == 'user' else m.role.title()) + ': ' + m.content }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '\n\nAssistant:' }}{% endif %}"
)
_TEMPLATE_DATE = datetime(2024, 7, 26)  # for templates that print the date: the same file must give the same tokens


def render(tokenizer: Tokenizer | None, turns: Conversation, add_generation_prompt: bool = False) -> str:
    settings = tokenizer.settings if tokenizer else {}
    special = {name: value for name, value in settings.items() if name.endswith("_token") and value}
    try:
        template = _compile(settings.get("chat_template") or DEFAULT_TEMPLATE)
        unused = {"tools": None, "documents": None}
        return template.render(messages=turns, add_generation_prompt=add_generation_prompt, **unused, **special)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"the tokenizer's chat template is damaged (line {error.lineno}: {error}). Restore it."
        ) from None
    except (jinja2.TemplateError, TypeError) as error:
        raise UserError(f"the chat template refuses this conversation ({error}). Correct its turns.") from None


def pieces_of(tokenizer: Tokenizer, prompt: Conversation, reply: Conversation) -> list[str]:
    return cut_at_replies(partial(render, tokenizer), tokenizer.special_tokens, prompt, reply)


def cut_at_replies(
    rendered: Callable[[Conversation, bool], str], specials: Collection[str], prompt: Conversation, reply: Conversation
) -> list[str]:
    """The rendered conversation, cut so that context and the assistant's turns in `reply` alternate.

    A turn runs from where sampling would start to the token that closes it, if the template has one.
    """
    turns = prompt + reply
    whole = rendered(turns, False)
    closing = max((token for token in specials if whole.rstrip().endswith(token)), key=len, default="")
    cuts = [0]
    for i in (i for i in range(len(prompt), len(turns)) if turns[i]["role"] == "assistant"):
        start = len(os.path.commonprefix([rendered(turns[:i], True) if i else "", whole]))  # noqa: RUF071
        content = turns[i]["content"].strip()
        found = whole.find(content, start)
        if i == len(turns) - 1:
            stop = len(whole.rstrip() if closing else whole)
        elif closing:  # a template may have shortened the content, as Qwen3's does with earlier thoughts
            stop = whole.find(closing, start if found < 0 else found + len(content)) + len(closing)
        else:
            stop = found + len(content)
        if not cuts[-1] <= start <= stop:
            raise UserError("the chat template rewrites earlier turns. Give the last reply alone, as a completion.")
        cuts += [start, stop]
    return [whole[start:stop] for start, stop in itertools.pairwise(cuts)]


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
    """With the names and options that transformers gives a template. The sandbox keeps it from running code."""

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

"""The chat templates that TRL carries, each on a small tokenizer that has its special tokens."""

import functools
import importlib.util
import re
from pathlib import Path

import tokenizers
import transformers

from utils.text.tokenizer import Tokenizer, fit_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
_BAR = "\uff5c"  # DeepSeek's
_SPECIAL = re.compile(
    rf"<\|[\w:]+\|>|<{_BAR}[\w\u2581]+{_BAR}>|<\|(?:turn|tool_call|tool_response|channel)>|<(?:turn|tool_call|tool_response|channel)\|>"
    r"|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "oven_heat",
            "description": "Reads an oven",
            "parameters": {
                "type": "object",
                "properties": {"oven": {"type": "string", "description": "Which one"}},
                "required": ["oven"],
            },
        },
    }
]
CALL = {"type": "function", "id": "abc123xyz", "function": {"name": "oven_heat", "arguments": {"oven": "left_deck"}}}


def user(content):
    return {"role": "user", "content": content}


def said(content, **keys):
    return {"role": "assistant", "content": content, **keys}


_TURNS = [user("How long for rye?"), said("Fifty minutes."), user("And spelt?"), said("Forty will do.")]
_RESULT = {"role": "tool", "name": "oven_heat", "tool_call_id": "abc123xyz", "content": "230 degrees"}
CONVERSATIONS = {
    "several turns": {"messages": _TURNS},
    "a system message": {"messages": [{"role": "system", "content": "You are a baker."}, *_TURNS]},
    "a thought": {"messages": [_TURNS[0], said("Fifty minutes.", reasoning_content="Rye is dense."), *_TURNS[2:]]},
    "a thought in the text": {
        "messages": [_TURNS[0], said("<think>\nRye is dense.\n</think>\n\nFifty minutes."), *_TURNS[2:]]
    },
    "a tool call": {
        "messages": [user("Is it hot yet?"), said("", tool_calls=[CALL]), _RESULT, said("Yes, load it.")],
        "tools": TOOLS,
    },
}


def names():
    """Without TRL's own rewritings of them for training."""
    return sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))


@functools.cache
def _small_bpe():
    texts = [str(CONVERSATIONS), "assistant\n\nuser\n\n\n system \n", *(turn["content"] + "\n\n" for turn in _TURNS)]
    return fit_tokenizer("bpe", texts * 2, 420).copy_of_backend().to_str()


@functools.cache
def tokenizers_of(name):
    """Ours, and transformers'."""
    source = (FOLDER / f"{name}.jinja").read_text()
    backend = tokenizers.Tokenizer.from_str(_small_bpe())
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(_SPECIAL.findall(source)))])
    backend.add_tokens(["<think>", "</think>"])
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
    return Tokenizer(backend, settings), transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)

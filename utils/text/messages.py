"""Messages and `Human:` dialogues, as each kind of file writes them -> the turns that a chat template takes."""

import json
import re
from typing import Any

import funcy

from ..errors import UserError
from .reading import Fields, field_name, parse_list, text_of
from .template import OPTIONS, THOUGHT, TRAIN, Conversation, Turn, mark
from .tokenizer import Tokenizer

_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= dict.fromkeys(("gpt", "model", "bot", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "ipython"), "tool") | {"human": "user"}
_THOUGHTS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_SWITCHES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_SET_BY_US = ("messages", "add_generation_prompt")
DIALOGUE_MARKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def text_or_turns(value: Any, name: str) -> str | Conversation:
    if not isinstance(value, list | dict):
        return text_of(value, name)
    return [_message(message, name) for message in (value if isinstance(value, list) else [value])]


def turn(role: str, content: Any) -> Turn:
    return _message({"role": role, "content": content}, "content")


def as_turns(part: str | Conversation | None, role: str) -> Conversation:
    return [turn(role, part)] if isinstance(part, str) else part or []


def with_options(turns: Conversation, options: Fields) -> Conversation:
    if not options or not turns:
        return turns
    return [turns[0] | {OPTIONS: turns[0].get(OPTIONS, {}) | options}, *turns[1:]]


def take_options(fields: Fields) -> Fields:
    """What a row gives its chat template besides the turns."""
    options = dict(_structure(fields.pop(OPTIONS, None), dict, OPTIONS))
    tools = [_structure(tool, dict, "tools") for tool in _structure(fields.pop("tools", None), list, "tools")]
    functions = _structure(fields.pop("functions", None), list, "functions")
    tools = [*tools, *({"type": "function", "function": function} for function in functions)]
    if name := funcy.first(options.keys() & _SET_BY_US):
        raise UserError(f"{OPTIONS} can't set {name}. Remove it.")
    return _checked_text(options | {"tools": tools} if tools else options, "tools")


def _message(message: Any, name: str) -> Turn:
    is_short = isinstance(message, dict) and len(message) == 2 and isinstance(message.get("content"), str)
    if is_short and message.get("role") in ("user", "assistant", "system"):  # as most are
        return {"role": message["role"], "content": text_of(message["content"], "content")}
    keys = {field_name(key): x for key, x in message.items() if x is not None} if isinstance(message, dict) else {}
    if "role" not in keys and "from" not in keys:
        raise UserError(f"'{name}' must be text, or messages that each have a role and content. Correct it.")
    stated = str(keys.pop("role" if "role" in keys else "from")).strip().lower()
    if stated not in _ROLES:
        raise UserError(f"unknown role '{stated:.40}'. Use system, user, assistant or tool.")
    content = keys.pop("content" if "content" in keys else "value", None)
    calls = _structure(keys.pop("tool_calls", None), list, "tool_calls")
    if stated == "function_call":  # ShareGPT's
        keys["function_call"], content = content, None
    if "function_call" in keys:
        listed = _structure(keys.pop("function_call"), list | dict, "function_call")
        calls = [*calls, *(listed if isinstance(listed, list) else [listed])]
    thoughts = [text_of(keys.pop(key), key) for key in _THOUGHTS if key in keys]
    if content is None and not calls and not any(thoughts):
        raise UserError(f"'{name}' has a message with no content. Give it text or tool_calls, or remove it.")
    result: dict[str, Any] = {"role": _ROLES[stated], "content": _content(content, _ROLES[stated], thoughts)}
    if len(set(thoughts) - {""}) > 1:
        raise UserError(f"'{name}' has a message with two different thoughts. Join them in reasoning_content.")
    if any(thoughts):
        result[THOUGHT] = max(thoughts)
    if calls:
        result["tool_calls"] = list(map(_call, calls))
    if result["role"] != "assistant" and len(result) > 2:
        raise UserError(f"'{name}' has a thought or a tool call in a {stated} message. Give it to the assistant.")
    if not _is_trained(keys, result["role"]):
        result[TRAIN] = False
    return result | _checked_text(keys, name)


def _content(content: Any, role: str, thoughts: list[str]) -> str:
    """Adds to `thoughts` those that are parts of it."""
    if content is None:
        return ""
    are_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and not isinstance(content, str) and not (are_parts and content):
        return text_of(json.dumps(content, ensure_ascii=False, default=str), "content")
    if not are_parts:
        return text_of(content, "content")
    if other := funcy.first(part["type"] for part in content if part["type"] not in (*_TEXT_PARTS, "thinking")):
        raise UserError(f"a message has a part of type {other!r:.40}, and only text is read. Remove it.")
    thoughts.append(
        "".join(text_of(part.get("thinking"), "thinking") for part in content if part["type"] == "thinking")
    )
    return "".join(text_of(part.get("text"), "content") for part in content if part["type"] != "thinking")


def _call(stated: Any) -> Fields:
    """In transformers' form, whose arguments are an object. As JSON text, most templates would quote them again."""
    call = dict(_structure(stated, dict, "tool_calls"))
    if "function" not in call:
        call = {"function": funcy.omit(call, ("id", "type")), **funcy.project(call, ("id",))}
    function = _structure(call["function"], dict, "function")
    if not isinstance(function.get("name"), str) or function.keys() - {"name", "arguments"}:
        raise UserError(
            f"a tool call has {', '.join(function) or 'nothing'}. Give it a name and arguments, and no more."
        )
    function = {"name": function["name"], "arguments": _structure(function.get("arguments"), dict, "arguments")}
    return _checked_text({"type": "function"} | call | {"function": function}, "tool_calls")


def _is_trained(keys: Fields, role: str) -> bool:
    """Takes the keys that say so."""
    switches = {key: str(keys.pop(key)).strip().lower() for key in ("weight", "train") if key in keys}
    if key := funcy.first(key for key, value in switches.items() if value not in _SWITCHES):
        raise UserError(
            f"a message's {key} is {switches[key]:.40}, and a turn counts wholly or not at all. Use 0 or 1."
        )
    values = [_SWITCHES[value] for value in switches.values()]
    if role != "assistant" and any(values):
        raise UserError(f"a {role} message is marked for training, and only the assistant's are scored. Set it to 0.")
    return role != "assistant" or all(values)


def _structure(value: Any, kind: Any, name: str) -> Any:
    """A list or an object, which tables often hold as JSON text."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return {} if kind is dict else []
    try:
        parsed = parse_list(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        wanted = "an object" if kind is dict else "a list"
        raise UserError(f"'{name}' must be {wanted}, or one written as JSON, not {value!r:.60}. Correct it.")
    return parsed


def _checked_text(value: Fields, name: str) -> Fields:
    """With its text treated as all other text is. What JSON can't hold, such as Parquet's dates, becomes text."""
    return json.loads(text_of(json.dumps(value, ensure_ascii=False, default=str), name)) if value else value


def is_dialogue(text: str) -> bool:
    """It starts with a marker, or after a system prompt it has both."""
    return bool(DIALOGUE_MARKER.match(text) or (re.search(r"\nHuman:", text) and "\nAssistant:" in text))


def takes_template(tokenizer: Tokenizer, prompt: str, chat: bool | None) -> bool:
    """`chat` is the setting. With None, a model with a template of its own gets it."""
    if chat is False or not prompt or (isinstance(prompt, Opening) and not is_dialogue(prompt)):
        return False
    is_usual = tokenizer.settings.get("chat_template") and (is_dialogue(prompt) or not tokenizer.reads_plain_text)
    return bool(chat or is_usual) and not _is_in_template(tokenizer, prompt)


def question_turns(prompt: str) -> Conversation:
    """Up to the turn that the model is to write."""
    turns = _turns(prompt)
    return turns[:-1] if turns[1:] and turns[-1]["role"] == "assistant" else turns


def as_conversation(prompt: str, replies: list[str]) -> tuple[Conversation, list[Conversation]]:
    """The replies of a dialogue go on with its last turn, and may hold later turns."""
    turns = _turns(prompt)
    is_open = is_dialogue(prompt) and (turns[-1]["role"] == "assistant" or isinstance(prompt, Opening))
    if is_open:
        return turns[:-1], [_turns(prompt + reply)[len(turns) - 1 :] for reply in replies]
    if is_dialogue(prompt) and all(map(DIALOGUE_MARKER.match, replies)):
        return turns, list(map(_turns, replies))
    return turns, [as_turns(reply, "assistant") for reply in replies]


def _turns(text: str) -> Conversation:
    if not is_dialogue(text):
        return [turn("user", text)]
    if "\n\nAssistant:" not in text:  # one line break is its way to part turns
        text = re.sub(r"\n+(?=Human:|Assistant:)", "\n\n", text)
    preamble, *parts = DIALOGUE_MARKER.split(text)
    system = [turn("system", preamble.removeprefix("System:").strip())] if preamble.strip() else []
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return system + list(map(turn, roles, parts[1::2]))


def _is_in_template(tokenizer: Tokenizer, prompt: str) -> bool:
    if not tokenizer.settings.get("chat_template"):
        return False
    template = tokenizer.template
    opens_a_reply = template.render([turn("user", mark("asked"))], True).rpartition(mark("asked"))[2].strip()
    signs = [opens_a_reply, *(special[0] for special in template.specials_in(opens_a_reply))]
    # A template that writes Human: and Assistant: itself would give such a prompt back as it is.
    return not DIALOGUE_MARKER.match(prompt) and any(sign and sign in prompt for sign in signs)


class Opening(str):
    """The start that two whole texts share. It is no one's turn."""

"""Plain text for a chat model -> the turns that its template takes, alike in training and in sampling."""

import re
from dataclasses import replace

from utils.data.template import Conversation, mark
from utils.data.tokenizer import Tokenizer
from utils.prepare.messages import as_turns, turn
from utils.prepare.records import BadRow, Document, Opening, Record

_MARKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def is_dialogue(text: str) -> bool:
    """It starts with a marker, or after a system prompt it has both."""
    return bool(_MARKER.match(text) or (re.search(r"\nHuman:", text) and "\nAssistant:" in text))


def as_replies(record: Record | BadRow) -> Record | BadRow:
    """A document that is a whole dialogue -> its first question, and the turns after that."""
    if isinstance(record, Record) and isinstance(side := record.sides[0], Document) and isinstance(side.text, str):
        question, marker, rest = side.text.partition("\nAssistant:")
        if marker and _MARKER.match(question):
            return replace(record, prompt=question + marker, sides=(rest,))
    return record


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
    if is_dialogue(prompt) and all(map(_MARKER.match, replies)):
        return turns, list(map(_turns, replies))
    return turns, [as_turns(reply, "assistant") for reply in replies]


def _turns(text: str) -> Conversation:
    if not is_dialogue(text):
        return [turn("user", text)]
    if "\n\nAssistant:" not in text:  # one line break is its way to part turns
        text = re.sub(r"\n+(?=Human:|Assistant:)", "\n\n", text)
    preamble, *parts = _MARKER.split(text)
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
    return not _MARKER.match(prompt) and any(sign and sign in prompt for sign in signs)

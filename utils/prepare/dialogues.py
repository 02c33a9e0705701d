"""Plain text for a chat model -> the turns that its template takes, alike in training and in sampling."""

import re

from utils.data.template import Conversation, mark
from utils.data.tokenizer import Tokenizer
from utils.prepare.messages import as_turns, turn
from utils.prepare.records import Opening

_MARKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def takes_template(tokenizer: Tokenizer, prompt: str, chat: bool | None) -> bool:
    """`chat` is the setting. With None, a model with a template of its own gets it."""
    if chat is False or not prompt or (isinstance(prompt, Opening) and not _MARKER.match(prompt)):
        return False
    is_usual = tokenizer.settings.get("chat_template") and (_MARKER.match(prompt) or not tokenizer.reads_plain_text)
    return bool(chat or is_usual) and not _is_in_template(tokenizer, prompt)


def question_turns(prompt: str) -> Conversation:
    """Up to the turn that the model is to write."""
    turns = _turns(prompt)
    return turns[:-1] if turns[1:] and turns[-1]["role"] == "assistant" else turns


def as_conversation(prompt: str, replies: list[str]) -> tuple[Conversation, list[Conversation]]:
    """The replies of a dialogue go on with its last turn, and may hold later turns."""
    turns = _turns(prompt)
    is_open = _MARKER.match(prompt) and (turns[-1]["role"] == "assistant" or isinstance(prompt, Opening))
    if is_open:
        return turns[:-1], [_turns(prompt + reply)[len(turns) - 1 :] for reply in replies]
    if _MARKER.match(prompt) and all(map(_MARKER.match, replies)):
        return turns, list(map(_turns, replies))
    return turns, [as_turns(reply, "assistant") for reply in replies]


def _turns(text: str) -> Conversation:
    if not _MARKER.match(text):
        return [turn("user", text)]
    _, *parts = _MARKER.split(text)
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return list(map(turn, roles, parts[1::2]))


def _is_in_template(tokenizer: Tokenizer, prompt: str) -> bool:
    if not tokenizer.settings.get("chat_template"):
        return False
    template = tokenizer.template
    opens_a_reply = template.render([turn("user", mark("asked"))], True).rpartition(mark("asked"))[2].strip()
    signs = [opens_a_reply, *(special[0] for special in template.specials_in(opens_a_reply))]
    # A template that writes Human: and Assistant: itself would give such a prompt back as it is.
    return not _MARKER.match(prompt) and any(sign and sign in prompt for sign in signs)

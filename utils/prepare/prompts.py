"""Prompts to sample from: a setting, a file of them, or a data folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import funcy

from utils.data.chat import Conversation
from utils.data.contexts import Context
from utils.data.folder import Data, is_data_folder, open_data
from utils.errors import UserError
from utils.prepare.dialogues import question_turns
from utils.prepare.fields import KNOWN_FIELDS, SYNONYMS, text_of
from utils.prepare.messages import take_options, with_options
from utils.prepare.table_layouts import prompt_of, take_context
from utils.prepare.tables import TABLE_SUFFIXES, open_text, read_table, suffix_of

SPEAKER_SETTINGS = ("speaker", "reference_text")
_OWN_FIELDS = (
    "id",
    "prompt",
    "text",
    "prompt_ids",
    "ids",
    "codes",
    "context_codes",
    "new_frames",
    "sentence_frames",
    "token_frames",
    "n_stray_ids",
    "is_cut",
    "file_name",
    "chosen",
    "rejected",
)


class Prompt(NamedTuple):
    origin: str
    text: str | Conversation
    fields: dict[str, Any]  # further columns, which its samples carry
    context: Context | None = None
    file_name: str | None = None  # what it asks about, if the model can see
    is_from_text: bool = False  # its row had no prompt, only a `text`
    chat: bool | None = None  # the setting: whether plain text goes into the chat template


def read_prompts(one: str | None, file: str | None, chat: bool | None, context: Context | None) -> list[Prompt]:
    """With neither a prompt nor a file, the one prompt is empty."""
    if one is not None and file is not None:
        raise UserError("prompt and prompts are both given. Leave one out.")
    prompts = _read(Path(file)) if file else [Prompt("prompt", text_of(one or "", "prompt"), {})]
    if not prompts:
        raise UserError(f"{file} holds no prompts. Check the path.")
    return _with_settings(prompts, chat, context)


def given_prompts(texts: Iterable[Any], chat: bool | None, context: Context | None) -> list[Prompt]:
    """From a program: each a string or a conversation."""
    prompts = []
    for number, text in enumerate(texts, 1):
        try:
            if not isinstance(text, str | list):
                raise UserError(f"it is {text!r:.40}. Give a string, or a conversation as a list of turns.")
            prompts.append(Prompt(f"prompt {number}", prompt_of({"prompt": text}), {}))
        except UserError as error:
            raise UserError(f"prompt {number}: {error}") from None
    return _with_settings(prompts, chat, context)


def with_fields(prompts: list[Prompt], settings: Mapping[str, Any]) -> list[Prompt]:
    """The settings that stand for a field of every prompt."""
    given = {name: settings[name] for name in SPEAKER_SETTINGS if settings.get(name) is not None}
    for prompt in prompts:
        if name := next((name for name in given if prompt.fields.get(name) not in (None, "")), None):
            raise UserError(f"{prompt.origin} has a {name} of its own, and the settings give another. Leave one out.")
    return [prompt._replace(fields=prompt.fields | given) for prompt in prompts]


def _with_settings(prompts: list[Prompt], chat: bool | None, context: Context | None) -> list[Prompt]:
    if context:
        if prompt := next((prompt for prompt in prompts if prompt.context), None):
            raise UserError(f"{prompt.origin} has a context of its own, and the settings give another. Leave one out.")
        prompts = [prompt._replace(context=context) for prompt in prompts]
    prompts = prompts if chat is None else [prompt._replace(chat=chat) for prompt in prompts]
    return [as_chat(prompt) if chat and isinstance(prompt.text, str) else prompt for prompt in prompts]


def prompts_of_data(data: Data, limit: int | None = None, split_name: str | None = None) -> list[Prompt]:
    """The distinct prompts of a split. By default it is validation, or if that is empty, training."""
    tokenizer = data.processor.tokenizer
    name = split_name or ("val" if data.splits["val"] else "train")
    split = data.splits[name]
    assert tokenizer
    places = range(len(split) if limit is None else min(len(split), 100 * limit))
    if data.holds_recordings:
        rows = (data.prompt_of(name, i) for i in places)
    else:
        rows = ({"text": tokenizer.decode_start(split[i].frames[: split[i].spans[0, 0], 0])} for i in places)
    return [
        Prompt(f"{data.path}, the prompt {row['text']!r:.40}", row["text"], funcy.omit(row, ["text"]), chat=False)
        for row in funcy.take(limit, funcy.distinct(rows, key=str))
    ]


def as_chat(prompt: Prompt) -> Prompt:
    fields = dict(prompt.fields)
    try:
        turns = with_options(question_turns(str(prompt.text)), take_options(fields))
    except UserError as error:
        raise UserError(f"{prompt.origin}: {error}") from None
    return prompt._replace(text=turns, fields=fields)


def _read(path: Path) -> list[Prompt]:
    if is_data_folder(path):
        return prompts_of_data(open_data(path, ""))
    if suffix_of(path) not in TABLE_SUFFIXES:
        with open_text(path, None) as file:
            lines = ((f"{path}, line {number}", line) for number, line in enumerate(file, 1) if line.strip())
            return [Prompt(origin, text_of(line.removesuffix("\n"), origin), {}) for origin, line in lines]
    prompts = []
    for origin, fields in read_table(path, None, (*KNOWN_FIELDS, *SYNONYMS)):
        try:
            if isinstance(fields, UserError):
                raise fields
            had_text = "text" in fields
            text, context = prompt_of(fields), take_context(fields, path.parent)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
        if fields.get("speaker_audio"):  # the samples lie in another folder
            fields["speaker_audio"] = str((path.parent / str(fields["speaker_audio"]).replace("\\", "/")).resolve())
        is_from_text = had_text and "text" not in fields
        own = funcy.omit(fields, _OWN_FIELDS)
        prompts.append(Prompt(origin, text, own, context, fields.get("file_name"), is_from_text))
    return prompts

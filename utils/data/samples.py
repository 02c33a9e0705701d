"""Prompts to sample from, and the folder of samples that sample.py writes and rank.py reads."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import funcy

from utils.data.chat import Conversation
from utils.data.contexts import Context
from utils.data.folder import Data, is_data_folder, open_data
from utils.data.prepare.layouts import KNOWN_FIELDS, prompt_of, take_context, text_of
from utils.data.prepare.tables import TABLE_SUFFIXES, open_text, read_table, suffix_of
from utils.data.tokenizer import compose_accents
from utils.errors import UserError
from utils.files import read_json, read_whole_lines

FORMAT = 1
Sample = dict[str, Any]  # a row of samples.jsonl: docs/sampling.md lists the fields
_OWN_FIELDS = (
    "id",
    "prompt",
    "text",
    "prompt_ids",
    "ids",
    "codes",
    "context_codes",
    "new_frames",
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


def read_prompts(one: str | None, file: str | None, chat: bool, context: Context | None) -> list[Prompt]:
    """With neither a prompt nor a file, the one prompt is empty."""
    if one is not None and file is not None:
        raise UserError("prompt and prompts are both given. Leave one out.")
    prompts = _read(Path(file)) if file else [Prompt("prompt", text_of(one or "", "prompt"), {})]
    if not prompts:
        raise UserError(f"{file} holds no prompts. Check the path.")
    if context:
        for prompt in (prompt for prompt in prompts if prompt.context):
            raise UserError(f"{prompt.origin} has a context of its own, and the settings give another. Leave one out.")
        prompts = [prompt._replace(context=context) for prompt in prompts]
    return [
        p._replace(text=[{"role": "user", "content": p.text}]) if chat and isinstance(p.text, str) else p
        for p in prompts
    ]


def prompts_of_data(data: Data, limit: int | None = None) -> list[Prompt]:
    """The distinct prompts of the validation rows, or if there are none, of the training rows."""
    tokenizer, split = data.coding.tokenizer, data.splits["val"] or data.splits["train"]
    assert tokenizer
    is_audio = bool(data.streams["semantic_n_codebooks"])
    rows = (split[i] for i in range(len(split) if limit is None else min(len(split), 100 * limit)))
    starts = (row.prompt if is_audio else row.frames[: row.spans[0, 0], 0] for row in rows)
    texts = funcy.distinct(map(tokenizer.decode_start, starts))
    return [Prompt(f"a prompt in {data.path}", text, {}) for text in funcy.take(limit, texts)]


def read_samples(path: Path) -> tuple[Path, dict[str, Any], list[Sample]]:
    """The folder, the settings that made it, and its samples. A samples.jsonl made elsewhere has no settings."""
    file = path / "samples.jsonl" if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"There are no samples at {path}. Make some with: python sample.py --out_dir={path}")
    settings = read_json(file.with_name("config.json"), FORMAT) if file.with_name("config.json").exists() else {}
    samples = []
    for number, (origin, fields) in enumerate(read_table(file, None, ("prompt", "text", "file_name"))):
        if isinstance(fields, UserError) or not _is_sample(fields):
            raise UserError(
                f"{origin}: a sample needs a prompt, and its text or file_name. Finish sample.py, or correct it."
            )
        samples.append({"id": str(number)} | fields)
    return file.parent, settings, samples


def finished_ids(folder: Path) -> set[str]:
    path, ids = folder / "samples.jsonl", set()
    for number, line in enumerate(read_whole_lines(path), 1):
        try:
            ids |= {json.loads(line)["id"]} if line.strip() else set()
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path}, line {number} is no sample. Remove that line, and it is sampled again.") from None
    return ids


def by_prompt(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Samples that can be compared: those of one prompt and one context."""

    def key(sample: Sample) -> str:
        return json.dumps([sample["prompt"], sample.get("context_codes")])

    return list(funcy.group_by(key, samples).values())


def _is_sample(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("prompt"), str | list) and isinstance(fields.get("file_name", fields.get("text")), str)


def _read(path: Path) -> list[Prompt]:
    if is_data_folder(path):
        return prompts_of_data(open_data(path, ""))
    if suffix_of(path) not in TABLE_SUFFIXES:
        with open_text(path, None) as file:
            lines = [(number, line.removesuffix("\n")) for number, line in enumerate(file, 1) if line.strip()]
        return [Prompt(f"{path}, line {number}", compose_accents(line), {}) for number, line in lines]
    prompts = []
    for origin, fields in read_table(path, None, KNOWN_FIELDS):
        try:
            if isinstance(fields, UserError):
                raise fields
            text, context = prompt_of(fields), take_context(fields, path.parent)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
        prompts.append(Prompt(origin, text, funcy.omit(fields, _OWN_FIELDS), context, fields.get("file_name")))
    return prompts

"""Prompts to sample from: a setting, a file or a data folder; which are held out; and their real recordings."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import funcy
import numpy as np

from ..audio.recordings import Clip, read_recording
from ..data.contexts import Context
from ..data.folder import holds_test_rows, is_data_folder, open_data
from ..data.processor import Processor
from ..data.samples import Sample, sample_id
from ..data.tables import TABLE_SUFFIXES, sound_rows, suffix_of
from ..errors import UserError, at
from ..layouts import layout_of_data, prompts_of_data, sample_of_row
from ..layouts.layout import SPEAKER_SETTINGS, Layout, Prompt
from ..layouts.text import as_chat
from ..resuming import read_lines
from ..text.reading import open_text, text_of
from .records import KNOWN_FIELDS, SYNONYMS
from .row_forms import prompt_of, take_context
from .splits import SPLITS, group_of, hold_out_groups

_OWN_FIELDS = (
    *("id", "prompt", "text", "prompt_ids", "ids", "codes", "context_codes", "new_frames", "sentence_frames"),
    *("token_frames", "n_stray_ids", "is_cut", "file_name", "chosen", "rejected"),
)
_JUDGES_FIELDS = {"transcript", "speaker_audio"}
_REAL = "real recordings"
_ROUND_TRIPS = "codec round trips"


def read_prompts(one: str | None, file: str | None) -> list[Prompt]:
    """With neither a prompt nor a file, the one prompt is empty."""
    if one is not None and file is not None:
        raise UserError("prompt and prompts are both given. Leave one out.")
    prompts = _read(Path(file)) if file else [Prompt("prompt", text_of(one or "", "prompt"), {})]
    if not prompts:
        raise UserError(f"{file} holds no prompts. Check the path.")
    return prompts


def given_prompts(texts: Iterable[Any]) -> Iterator[Prompt]:
    """From a program: each a string or a conversation."""
    for number, text in enumerate(texts, 1):
        with at(f"prompt {number}"):
            if not isinstance(text, str | list):
                raise UserError(f"it is {text!r:.40}. Give a string, or a conversation as a list of turns.")
            yield Prompt(f"prompt {number}", prompt_of({"prompt": text}), {})


def with_settings(prompts: Iterable[Prompt], settings: Mapping[str, Any]) -> list[Prompt]:
    """With those that hold for every prompt: `chat`, tags, lyrics, a context and a speaker."""
    context, chat = Context.of(settings, Path()), settings.get("chat")
    stated = {name: settings[name] for name in (*SPEAKER_SETTINGS, "tags") if settings.get(name) is not None}
    settled = []
    for prompt in prompts:
        twice = [name for name in stated if prompt.fields.get(name) not in (None, "")]
        if twice or (context and prompt.context):
            name = twice[0] if twice else "context"
            raise UserError(f"{prompt.origin} has a {name} of its own, and the settings give another. Leave one out.")
        if settings.get("lyrics") is not None:
            if prompt.text:
                raise UserError(f"{prompt.origin} has a text of its own, and lyrics gives another. Leave one out.")
            prompt = prompt._replace(text=text_of(settings["lyrics"], "lyrics"))
        prompt = prompt._replace(fields=prompt.fields | stated, context=context or prompt.context)
        prompt = prompt if chat is None else prompt._replace(chat=chat)
        with at(prompt.origin):
            settled.append(as_chat(prompt) if chat and isinstance(prompt.text, str) else prompt)
    return settled


def _read(path: Path) -> list[Prompt]:
    if is_data_folder(path):
        return prompts_of_data(open_data(path, ""))
    if suffix_of(path) not in TABLE_SUFFIXES:
        with open_text(path, None) as file:
            lines = ((f"{path}, line {number}", line) for number, line in enumerate(file, 1) if line.strip())
            return [Prompt(origin, text_of(line.removesuffix("\n"), origin), {}) for origin, line in lines]
    prompts = []
    for origin, fields in sound_rows(path, None, (*KNOWN_FIELDS, *SYNONYMS, "tags", "lyrics")):
        with at(origin):
            had_text = "text" in fields
            text, context = prompt_of(fields), take_context(fields, path.parent)
        if fields.get("speaker_audio"):  # the samples lie in another folder
            fields["speaker_audio"] = str((path.parent / str(fields["speaker_audio"]).replace("\\", "/")).resolve())
        is_from_text = had_text and "text" not in fields
        own = funcy.omit(fields, _OWN_FIELDS)
        prompts.append(Prompt(origin, text, own, context, fields.get("file_name"), is_from_text))
    return prompts


def split_prompts(
    source: str,
    val_source: str | None,
    val_fraction: float,
    is_fraction_given: bool,
    chat: bool | None,
    checks_rows: bool,
    say: Callable[[str], None],
) -> dict[str, list[Prompt]]:
    """Held out is `val_source`; or else what the source itself holds out; or else `val_fraction` of it."""
    stated = _as_stated(source, chat)
    train, val = stated["train"], stated["val"]
    if not checks_rows:
        val = val + stated["test"]
    elif stated["test"]:
        say(f"{len(stated['test']):,} test prompts are kept out")
        train = _without(train, stated["test"]) or train
    if is_fraction_given and (val or val_source):
        raise UserError(
            f"val_fraction would have no effect: {val_source or source} has held-out prompts. Leave it out."
        )
    if val_source:
        if val and val_source != source:
            say(f"note: the {len(val):,} held-out prompts of {source} aren't used, since val_prompts takes their place")
        val = (
            _for_validation(val_source, chat)
            if checks_rows
            else with_settings(read_prompts(None, val_source), {"chat": chat})
        )
    elif not val:
        groups = np.array([group_of(str(prompt.text)) for prompt in train])
        is_held = hold_out_groups(groups, val_fraction)
        val = [prompt for prompt, held in zip(train, is_held, strict=True) if held]
        train = [prompt for prompt, held in zip(train, is_held, strict=True) if not held]
    if checks_rows and len(train) > len(unseen := _without(train, val)) > 0:
        say(f"left out {len(train) - len(unseen):,} training prompts that are also held out")
        train = unseen
    if not train:
        raise UserError(f"{source} has no prompts to train on, only held-out ones. Correct its split column.")
    say(f"prompts: {len(train):,} train, {len(val):,} val")
    trained = {str(prompt.text) for prompt in train}
    if n_seen := sum(str(prompt.text) in trained for prompt in val):
        say(f"note: {n_seen:,} validation prompts are also trained on, so only their draws are new")
    return {"train": train, "val": val}


def _for_validation(source: str, chat: bool | None) -> list[Prompt]:
    stated = _as_stated(source, chat)
    if holds_test_rows(Path(source)) or not (stated["val"] or stated["train"]):
        raise UserError(f"{source} holds test prompts, which must choose no model. Give others as val_prompts.")
    return stated["val"] or stated["train"]


def _without(prompts: list[Prompt], held_out: list[Prompt]) -> list[Prompt]:
    texts = {str(prompt.text) for prompt in held_out}
    return [prompt for prompt in prompts if str(prompt.text) not in texts]


def require_whole_prompts(folder: Path, processor: Processor, model: Path, say: Callable[[str], None]) -> None:
    """A data folder gives back only the texts of its prompts. Refuse one whose rows would then mean something else."""
    data, remedy = open_data(folder, ""), "Give a table of prompts as --prompts."
    if data.kind == "corpus" or not data.processor.tokenizer:
        raise UserError(f"{folder} holds no prompts, only running text or codes. {remedy}")
    if not data.holds_recordings:
        data.processor.require_same(processor, folder, model)
    elif data.streams["semantic_n_codebooks"] and any(split.spans[:, 0].any() for split in data.splits.values()):
        raise UserError(f"The rows of {folder} have audio contexts, which its prompts would lack. {remedy}")
    metas = funcy.cat(read_lines(notes["metas"]) for notes in data.notes.values() if "metas" in notes)
    if name := funcy.first(funcy.cat(_JUDGES_FIELDS & meta.keys() for meta in metas)):
        raise UserError(f"The rows of {folder} have a '{name}', which its prompts would lack. {remedy}")
    say(f"note: {folder} gives each distinct prompt once, and none of its rows' other fields")


def _as_stated(source: str, chat: bool | None) -> dict[str, list[Prompt]]:
    splits: dict[str, list[Prompt]] = {"train": [], "val": [], "test": []}
    if is_data_folder(Path(source)):
        if chat:
            raise UserError(f"chat would have no effect on the prepared prompts of {source}. Leave it out.")
        data = open_data(Path(source), "")
        return splits | {name: prompts_of_data(data, split=name) for name in data.splits}
    for prompt in with_settings(read_prompts(None, source), {"chat": chat}):
        name = str(prompt.fields.get("split") or "train").strip().lower() or "train"
        if name not in SPLITS:
            raise UserError(f"{prompt.origin}: unknown split '{name}'. Use one of {', '.join(SPLITS)}.")
        splits[SPLITS[name]].append(prompt)
    return splits


def with_recordings(prompts: list[Prompt], listing: Path) -> list[Prompt]:
    """Find each prompt's `file_name`. That recording is also the voice to match, unless the prompt names one."""
    if not any(prompt.file_name for prompt in prompts):
        return prompts
    found = []
    for prompt in prompts:
        path = listing.parent / str(prompt.file_name or "").strip().replace("\\", "/")
        if not path.is_file():
            raise UserError(f"{prompt.origin}: there is no recording at {path}. Give every row a file_name, or none.")
        has_voice = prompt.fields.get("speaker_audio") or (prompt.context and prompt.context.reference_audio)
        voice = {} if has_voice else {"speaker_audio": str(path.resolve())}
        found.append(prompt._replace(file_name=str(path.resolve()), fields=prompt.fields | voice))
    return found


def ground_truth(prompts: Sequence[Prompt], listing: Path, layout: Layout) -> dict[str, Callable[[int], Sample]]:
    """For each source that there is, what makes the clip of a prompt's number. A data folder keeps only codes."""

    codec = layout.player
    kept = slice(len(layout.shape.audio_streams) or None)  # a flattened model has no streams of its own, and writes all

    def blank(i: int) -> Sample:
        return layout.sample_fields(prompts[i]) | {"id": sample_id(i, 0)}

    def real(i: int) -> Sample:
        assert codec
        codes = codec.encode(read_recording(Clip(Path(str(prompts[i].file_name))), codec.sample_rate))
        return blank(i) | {"codes": codes[:, kept].tolist(), "file_name": prompts[i].file_name}

    if codec and prompts[0].file_name:
        return {_REAL: real, _ROUND_TRIPS: lambda i: funcy.omit(real(i), ["file_name"])}
    if not (codec and is_data_folder(listing)):
        return {}
    data = open_data(listing, "")
    if not (
        data.processor.tokenizer and data.processor.codec and data.processor.codec.fingerprint == codec.fingerprint
    ):
        return {}
    split = data.splits["val"] or data.splits["train"]
    rows = range(1, len(split), 2) if data.kind == "pairs" else range(len(split))  # of pairs, the chosen sides
    stored_layout = layout_of_data(data.streams, data.processor)
    row_of = {stored_layout.stored_prompt(data, split.name, row)["text"]: row for row in reversed(rows)}

    def stored(i: int) -> Sample:
        codes = sample_of_row(data, split.name, row_of[str(prompts[i].text)])["codes"]
        return blank(i) | {"codes": [frame[kept] for frame in codes]}

    return {_ROUND_TRIPS: stored} if all(str(prompt.text) in row_of for prompt in prompts) else {}

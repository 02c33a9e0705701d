"""Which prompts an online run trains on, and which it holds out."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from utils.data.folder import holds_test_rows, is_data_folder, open_data
from utils.data.processor import Processor
from utils.errors import UserError
from utils.prepare.prompts import Prompt, prompts_of_data, read_prompts
from utils.prepare.split_names import SPLITS
from utils.prepare.splitting import group_of, hold_out_groups

_JUDGES_FIELDS = {"transcript", "speaker_audio"}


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
        val = _for_validation(val_source, chat) if checks_rows else read_prompts(None, val_source, chat, None)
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
    elif not data.processor.flattened and any(split.spans[:, 0].any() for split in data.splits.values()):
        raise UserError(f"The rows of {folder} have audio contexts, which its prompts would lack. {remedy}")
    for metas in (notes["metas"] for notes in data.notes.values() if "metas" in notes):
        with metas.open(encoding="utf-8") as lines:
            if name := next((name for line in lines for name in _JUDGES_FIELDS & json.loads(line).keys()), None):
                raise UserError(f"The rows of {folder} have a '{name}', which its prompts would lack. {remedy}")
    say(f"note: {folder} gives each distinct prompt once, and none of its rows' other fields")


def _as_stated(source: str, chat: bool | None) -> dict[str, list[Prompt]]:
    splits: dict[str, list[Prompt]] = {"train": [], "val": [], "test": []}
    if is_data_folder(Path(source)):
        if chat:
            raise UserError(f"chat would have no effect on the prepared prompts of {source}. Leave it out.")
        data = open_data(Path(source), "")
        return splits | {name: prompts_of_data(data, split_name=name) for name in data.splits}
    for prompt in read_prompts(None, source, chat, None):
        name = str(prompt.fields.get("split") or "train").strip().lower() or "train"
        if name not in SPLITS:
            raise UserError(f"{prompt.origin}: unknown split '{name}'. Use one of {', '.join(SPLITS)}.")
        splits[SPLITS[name]].append(prompt)
    return splits

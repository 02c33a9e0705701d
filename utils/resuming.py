"""How a job goes on after a stop.

A batch job (sampling, scoring, encoding, the reference pass) appends its finished work to a journal of JSON lines, and
reads that back. Any job first compares its identity with that of its earlier attempt: a map from keys to values that
JSON can hold. A key is a setting's name, or one of those in `_WORDING`. Keys are stored, so they never change.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import funcy
from tqdm import tqdm

from .errors import UserError

_T = TypeVar("_T")
_MOST_SHOWN = 8
_HASH = re.compile("[0-9a-f]{16,}")
_WORDING = {  # for messages only
    "adapter": "the adapter (lora_r, lora_alpha, lora_targets)",
    "data": "the data in data_dir",
    "data_seed": "the data order (seed, and the stage of preload_checkpoint)",
    "filter": "the rows in filtered_indices_path",
    "global_batch": "the global batch (batch_size x gradient_accumulation_steps x ranks)",
    "links": "the artists and covers in data_dir",
    "n_examples": "the number of examples (which max_tokens and max_attn can change)",
    "n_data_shares": "the number of nodes that share the data (local_data_shard_dir)",
    "prompt_fields": "the prompts' columns",
    "prompt_inputs": "the prompts",
    "reward_sources": "the reward's file or model",
    "trainer": "the trainer",
    "val_inputs": "the held-out prompts",
    "weights": "the starting weights (checkpoint or preload_checkpoint)",
}
_FIRST_RELEASE_KEYS = {
    "the adapter (lora_r, lora_alpha, lora_targets)": "adapter",
    "the artists and covers in data_dir": "links",
    "the data in data_dir": "data",
    "the data order (seed, and the stage of preload_checkpoint)": "data_seed",
    "the global batch (batch_size x gradient_accumulation_steps x ranks)": "global_batch",
    "the number of examples (max_tokens and max_attn bound those that share a state)": "n_examples",
    "the number of nodes that share the data (local_data_shard_dir)": "n_data_shares",
    "the prompts": "prompt_inputs",
    "the prompts' columns": "prompt_fields",
    "the rows in filtered_indices_path": "filter",
    "the starting weights": "weights",
    "the trainer": "trainer",
    "the weights in checkpoint": "weights",
    "the weights in preload_checkpoint": "weights",
}
# Keys that came after the first release, each with the value that stands for what jobs did before it.
ADDED: dict[str, Any] = {"optimizer": "adamw", "hears_itself": True, "start_from_codec": False, "is_aligned": False}
ADDED |= {"sorts_keys": False, "tracking": False, "long_rows": "force", "repetition_penalty": 1.0}
ADDED |= {"depth_share": 1.0, "depth_decoder": None, "turn_ids": None, "n_spare_ids": 1, "speech_format": None}
ADDED |= {"tag_dropout": 0.0, "draws_durations": False}
# The first release stored these for the vision and decision trainers too, which never read them.
_UNREAD = dict.fromkeys(("train_vlm.py", "train_decision.py"), ("preload_strict", "dummy_data"))


def read_lines(path: Path) -> Iterator[Any]:
    """The rows that are there, without a last line that a kill cut short."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip() and not _is_cut_short(line):
                try:
                    row = json.loads(line)
                except ValueError:
                    raise UserError(f"{path}, line {number} is damaged. Correct or remove that line.") from None
                yield row


def append_lines(path: Path, rows: Iterable[Any]) -> None:
    """In place of a line that a kill cut short. It waits until they are on disk."""
    with path.open("a+b") as file:
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.seek(0)
            if _is_cut_short(last := funcy.last(file)):
                file.truncate(file.tell() - len(last))
            else:
                file.write(b"\n")
        file.write("".join(json.dumps(row, default=str) + "\n" for row in rows).encode())
        file.flush()
        os.fsync(file.fileno())


def _is_cut_short(line: bytes) -> bool:
    """A whole row may lack its newline too, as when an editor has saved the file."""
    with suppress(ValueError):
        return not line.endswith(b"\n") and not isinstance(json.loads(line), dict | list)
    return True


def work_off(
    path: Path, batches: Sequence[_T], work: Callable[[_T], list[Any]], ranks: Any, label: str
) -> Iterator[list[Any]]:
    """Give each rank a batch at a time. Yield the rows that `work` makes of them, in order, once `path` has them."""
    rounds = funcy.lchunks(ranks.size, batches)
    for some in progress_bar(rounds, label, "batches", disable=not ranks.is_main):
        rows = funcy.lcat(ranks.map(work, some))
        if rows:
            ranks.on_main(partial(append_lines, path, rows))
        yield rows


def progress_bar(items: Iterable[Any] | None, label: str, unit: str, **options: Any) -> tqdm:
    seconds = 0.5 if sys.stderr.isatty() else 10
    return tqdm(items, label, unit=f" {unit}", leave=False, delay=seconds, mininterval=seconds, **options)


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored identity in today's keys."""
    identity = {_FIRST_RELEASE_KEYS.get(key, key): value for key, value in stored.items()}
    return funcy.omit(identity, _UNREAD.get(identity.get("trainer", ""), ()))


def differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """In words, and empty if there are none. A key that only one side has can't be compared, and counts as one."""
    before, now = migrated(stored), json.loads(json.dumps(now))
    before = funcy.project(ADDED, now) | before
    changed = [
        _WORDING.get(key, key) + (" changed" if _HASH.fullmatch(str(value)) else f" was {before[key]}, now {value}")
        for key, value in now.items()
        if key in before and before[key] != value
    ]
    unknown = [f"{_WORDING.get(key, key)} can't be compared" for key in sorted(before.keys() ^ now.keys())]
    found = changed + unknown
    more = [f"and {len(found) - _MOST_SHOWN} more"] if len(found) > _MOST_SHOWN else []
    return "; ".join(found[:_MOST_SHOWN] + more)

"""Rows that don't fit: which may be cut, and which are left out, because what remained of them would be false."""

from collections import Counter
from collections.abc import Callable
from typing import Literal

import numpy as np

from utils.data.conditioning import holds_for_any_window
from utils.data.examples import Rows
from utils.data.folder import Data
from utils.data.row_layout import room_for_prompt
from utils.data.windows import Windows
from utils.errors import UserError

LongRows = Literal["auto", "leave_out", "cut", "force"]
_MOST_LEFT_OUT = 0.05


def without_misfits(examples: Rows | Windows, data: Data, rule: str) -> tuple[Rows | Windows, Counter[str]]:
    """Also how many were left out, for each cause. docs/training.md explains each `rule`."""
    causes = Counter[str]()
    if isinstance(examples, Windows):
        return examples, causes
    is_kept = None
    for indices in examples.long_ones():
        for places, index in zip(examples.places(indices), indices, strict=True):
            if cause := _cause(examples, places, data, rule) or _equal_sides(examples, index):
                is_kept = np.ones(len(examples.split), bool) if is_kept is None else is_kept
                is_kept[places[0] // examples.stride * examples.stride] = False
                causes[cause] += 1
    return examples if is_kept is None else examples.only(is_kept), causes


def tell_of_left_out(causes: Counter[str], n_all: int, what: str, remedy: str, say: Callable[[str], None]) -> None:
    """Past a few percent, stop."""
    if not causes:
        return
    listed = "; ".join(f"{n:,} {cause}" for cause, n in causes.items())
    count = f"{causes.total():,} of {n_all:,} {what}"
    if causes.total() > _MOST_LEFT_OUT * n_all:
        raise UserError(f"{count} would have to be left out, which is over {_MOST_LEFT_OUT:.0%}: {listed}. {remedy}")
    say(f"left out {count}: {listed}")


def _cause(examples: Rows, places: np.ndarray, data: Data, rule: str) -> str | None:
    layout, rows = examples.layout, [examples.split[place] for place in places]
    if rule == "force":
        return None
    if not layout.audio_streams:
        loses_prompt = max(row.spans[0, 0] for row in rows) > room_for_prompt(rows, layout.block_size)
        if loses_prompt and (rule != "cut" or data.holds_recordings):
            return f"would lose some of their prompt at block_size={layout.block_size}"
        is_said_in_part = data.holds_recordings and rule != "cut"
        return f"would lose the end of their speech at block_size={layout.block_size}" if is_said_in_part else None
    if layout.t_text and max(len(row.prompt) for row in rows) > layout.t_text:
        return f"have a prompt longer than t_text={layout.t_text}"
    is_long = np.array([row.spans[-1, 1] >= layout.max_frames for row in rows])
    is_transcript = ~holds_for_any_window(examples.split.index[places], layout, data.frame_rate)
    if rule != "cut" and (is_long & is_transcript).any():
        return f"are longer than t_audio={layout.t_audio}, under what may be a transcript"
    return None


def _equal_sides(examples: Rows, index: int) -> str | None:
    if not examples.is_paired:
        return None
    rejected, chosen = examples.rows(np.array([index]), 0)
    if np.array_equal(rejected.tokens, chosen.tokens) and np.array_equal(rejected.targets, chosen.targets):
        return f"would have equal sides at block_size={examples.layout.block_size}"
    return None

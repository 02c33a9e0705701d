"""How long a run's rows may be: as long as the data needs, up to what the model can take."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .batch import RowShape
from .folder import Data

LENGTH_NAMES = ("block_size", "t_text", "t_audio")
_TEXT_BLOCK_SIZE = 512  # of a new model, at least
_MOST_POSITIONS = 8192  # of a model that states no limit
_SPARE_AUDIO = 1.25  # a new model's samples and pairs may be slower than its slowest recording
_SPARE_FRAMES = 4  # for a context's mark and the end token
_SECONDS_BETWEEN_STREAMS = 0.04


class Needs(NamedTuple):
    prompt: int = 0  # tokens before a recording
    length: int = 0  # a recording's frames and its end token, or a text's positions
    frame_rate: float | None = None
    context_share: float = 0.0  # of a row's frames, that a context may take

    @classmethod
    def of(cls, data: Data, context_share: float = 0.0) -> "Needs":
        if data.kind == "corpus":  # which is read in windows of any length
            return cls()
        splits = data.splits.values()
        prompt = max(split.index["prompt_length"].max(initial=0) for split in splits)
        length = max(split.spans[:, 1].max(initial=0) for split in splits) + bool(data.streams["semantic_n_codebooks"])
        return cls(int(prompt), int(length), data.frame_rate, context_share)


def default_shape(data: Data, block_size: int | None) -> RowShape:
    """The shape that a new model of this data would have."""
    values = data.streams | ({"block_size": block_size} if block_size else {})
    return RowShape(**values | settle_lengths(values, Needs.of(data), {}, None))  # type: ignore[arg-type]


def settle_lengths(
    values: Mapping[str, Any], needs: Needs, earlier: Mapping[str, int], limit: int | None
) -> dict[str, int]:
    """The lengths and shifts, of which `values` has the given ones. `earlier` has a preloaded model's lengths."""
    limit = max(limit or _MOST_POSITIONS, earlier.get("block_size", 0))
    if not values.get("semantic_n_codebooks"):
        wanted = max(needs.length, earlier.get("block_size", _TEXT_BLOCK_SIZE))
        return {"block_size": values.get("block_size", min(wanted, limit))}

    shift = max(1, round((needs.frame_rate or 25) * _SECONDS_BETWEEN_STREAMS))
    n_coarse = values.get("coarse_n_codebooks", 0)
    first_shift, later_shift = values.get("semantic_shift_factor", shift), values.get("coarse_shift_factor", shift)
    delay = first_shift + (n_coarse - 1) * later_shift if n_coarse else 0
    growth = 1 / (1 - needs.context_share)
    if "t_audio" in earlier:
        wanted_audio = max(earlier["t_audio"], math.ceil(needs.length * growth) + delay)
    else:
        wanted_audio = math.ceil(max(needs.length, _SPARE_FRAMES) * max(growth, _SPARE_AUDIO)) + _SPARE_FRAMES + delay
    wanted_text = max(needs.prompt, earlier.get("t_text", 1))  # 0 would hide the prompts of later stages too

    limit = values.get("block_size", limit)
    beside_audio = limit - values.get("t_audio", wanted_audio)
    if "t_audio" not in values:  # where the two don't fit together, prompts may still take half
        beside_audio = max(beside_audio, min(needs.prompt or wanted_text, limit // 2))
    elif "block_size" not in values:
        beside_audio = wanted_text
    t_text = values.get("t_text", max(0, min(wanted_text, beside_audio)))
    t_audio = values.get("t_audio", limit - t_text if "block_size" in values else min(wanted_audio, limit - t_text))
    if not needs.length and not earlier and not values.keys() & {"t_audio", "block_size"}:  # there is no data to go by
        t_audio = _TEXT_BLOCK_SIZE

    shift = max(0, min(shift, t_audio // 2 // max(1, n_coarse)))  # the delay takes at most half of the positions
    return {
        "block_size": values.get("block_size", max(t_text + t_audio, earlier.get("block_size", 0))),
        "t_text": t_text,
        "t_audio": t_audio,
        "semantic_shift_factor": values.get("semantic_shift_factor", shift),
        "coarse_shift_factor": values.get("coarse_shift_factor", shift),
    }

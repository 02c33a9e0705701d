"""A reward for the speech recipe. A recogniser alone is content with one way to say a word, and with a held sound."""

import itertools
from typing import Any

_LONGEST_HOLD = 4  # frames of one semantic code. A model that holds it for longer is on its way to never ending
_heard: set[tuple[int, ...]] = set()


def score(sample: dict[str, Any]) -> float:
    """Minus one if an earlier sample has the same semantic codes, and minus a third for each frame held too long."""
    semantic = tuple(frame[0] for frame in sample["codes"])
    is_repeat = semantic in _heard
    _heard.add(semantic)
    return -is_repeat - sum(max(0, len(list(run)) - _LONGEST_HOLD) for _, run in itertools.groupby(semantic)) / 3

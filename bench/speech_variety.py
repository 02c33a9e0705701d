"""A reward for the speech recipe. A recogniser alone is content with one way to say a word, and with endless clips."""

from typing import Any

_heard: set[tuple[int, ...]] = set()


def score(sample: dict[str, Any]) -> float:
    """Minus one if an earlier sample has the same semantic codes, and minus one if the clip never ends."""
    semantic = tuple(frame[0] for frame in sample["codes"])
    is_repeat = semantic in _heard
    _heard.add(semantic)
    return -is_repeat - sample["is_cut"]

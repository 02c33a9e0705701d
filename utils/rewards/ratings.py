"""A reward that people have given already: ratings, or likes and skips, in a field of each sample."""

import json
import math
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import funcy

from ..data.samples import Sample
from ..errors import UserError
from ..text.reading import field_name
from .judge import Judge, Setup, need

_WORDS = dict.fromkeys(("like", "liked", "up", "yes", "true"), 1.0)
_WORDS |= dict.fromkeys(("skip", "skipped", "dislike", "disliked", "down", "no", "false"), 0.0)


def given_rating(field: str, setup: Setup) -> Judge:
    return lambda samples: [fmean(_numbers(need(sample, field_name(field)), sample)) for sample in samples]


def rated_once(samples: Iterable[Sample], field: str) -> list[Sample]:
    """A log may have a row for each listener. Each clip or text gets one row with all of its ratings, if it has any."""
    field = field_name(field)
    by_content = funcy.group_by(lambda one: str([one["prompt"], one.get("file_name") or one["text"]]), samples)
    rated = []
    for rows in by_content.values():
        if ratings := funcy.lcat(_numbers(row.get(field), row) for row in rows):
            rated.append(rows[0] | {field: ratings})
    if not rated:
        listed = ", ".join(rows[0])
        raise UserError(f"No sample has a '{field}'. Their fields are {listed}. Name one, as --reward=rating:FIELD.")
    is_worded = any(str(row.get(field)).strip().lower() in _WORDS for rows in by_content.values() for row in rows)
    if is_worded and not {rating for one in rated for rating in one[field]} <= {0, 1}:
        raise UserError(f"'{field}' mixes numbers with words such as skip, which count as 0 or 1. Use one kind.")
    if n_unrated := len(by_content) - len(rated):
        print(f"note: {n_unrated:,} samples have no '{field}', and are left out")
    return rated


def _numbers(value: Any, sample: Sample) -> list[float]:
    if isinstance(value, list):
        return [number for one in value for number in _numbers(one, sample)]
    word = "" if value is None else str(value).strip().lower()
    try:
        if word.startswith("["):  # a list in a CSV file's cell
            return _numbers(json.loads(word), sample)
        numbers = [_WORDS[word] if word in _WORDS else float(word)] if word else []
        if all(map(math.isfinite, numbers)):
            return numbers
    except ValueError:
        pass
    raise UserError(
        f"{sample.get('file_name') or sample.get('text')!r:.60} has the rating {value!r:.40}. Write a number such as "
        "4.5, or like or skip."
    )

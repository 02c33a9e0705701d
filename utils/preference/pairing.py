"""Turn scored or voted samples into the rows of a pairs file, or a reward into a filter for existing pairs."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import funcy
import numpy as np

from ..data.samples import Sample


class Ranking:
    """Which samples beat which."""

    def __init__(
        self, scores: Sequence[Sample], weights: dict[str, float], min_margin: float, win_on_all: bool
    ) -> None:
        weighted = [[score["rewards"][name] * weight for name, weight in weights.items()] for score in scores]
        self.parts = np.array(weighted)  # (samples, rewards)
        self.totals = self.parts.sum(axis=1)
        self.is_flawed = np.array(["flaw" in score for score in scores])
        self.min_margin = min_margin
        self.win_on_all = win_on_all

    def beats(self, chosen: Any, rejected: Any) -> np.ndarray:
        """Of places, or arrays of them. No sum of rewards puts a flawed sample over a sound one."""
        margins = self.totals[chosen] - self.totals[rejected]
        wins = (margins > 0) & (margins >= self.min_margin) & (self.is_flawed[chosen] <= self.is_flawed[rejected])
        if self.win_on_all:
            wins &= (self.parts[chosen] > self.parts[rejected]).all(axis=-1)
        return wins


def pair_by_score(
    scores: np.ndarray, group: Iterable[int], beats: Callable[[int, np.ndarray], np.ndarray] | None = None
) -> list[tuple[int, int]]:
    """(chosen, rejected) among the places in `group`: from the best down, each takes the worst that it beats.

    None is used twice. Without `beats`, a higher score does, so ties make no pair.
    """
    pairs = []
    free = np.array(sorted(group, key=scores.__getitem__))
    for chosen in sorted(free.tolist(), key=lambda i: (-scores[i], i)):
        beaten = free[beats(chosen, free) if beats else scores[chosen] > scores[free]]
        if len(beaten) and chosen in free:
            pairs.append((chosen, int(beaten[0])))
            free = free[(free != chosen) & (free != beaten[0])]
    return pairs


def spread_within_prompts(scores: Sequence[Sample], name: str, groups: list[list[int]]) -> float:
    """A reward's pooled standard deviation. Pairs never cross prompts, and a flaw's penalty would swamp it."""
    sound = [[scores[i]["rewards"][name] for i in group if "flaw" not in scores[i]] for group in groups]
    varying = [values for values in sound if len(set(values)) > 1]
    if not varying:
        return 1.0
    squares = sum(np.var(values) * len(values) for values in varying)
    return float(np.sqrt(squares / sum(len(values) - 1 for values in sound if values)))


def pair_row(chosen: Sample, rejected: Sample, source: dict[str, Any], audio_folder: str) -> dict[str, Any]:
    """`source` has the settings of sample.py. A model's own ids go along, so that nothing is encoded twice."""
    row = funcy.project(chosen, ["prompt", "prompt_ids", "dataset", "split"])
    if "prompt_ids" in chosen and "codes" in chosen:  # of a published format, whose prompt names its speaker
        row |= funcy.project(chosen, ["speaker"])
    for side, sample in (("chosen", chosen), ("rejected", rejected)):
        if "file_name" in sample:
            row[f"{side}_audio"] = os.path.join(audio_folder, sample["file_name"])
        else:
            row[side] = sample["text"]
        row |= {f"{side}_{name}": sample[name] for name in ("id", "reward", "codes", "ids", "is_cut") if name in sample}
        if "context_codes" in sample:  # as the model read them
            row[f"{side}_codes"] = sample["context_codes"] + sample["codes"][slice(*sample["new_frames"])]
            row["context_frames"] = len(sample["context_codes"])
    return row | funcy.compact(funcy.project(source, ["sampled_from", "coding", "speech_format"]))

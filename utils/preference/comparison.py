"""Whether one model's samples beat another's, how sure that is, and the table of a speech paper."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from ..data.samples import VOICE_FIELDS, Sample, prompt_groups

MIN_PROMPTS = 8  # resampling fewer shows too little of how prompts differ
_N_RESAMPLES = 4000
_Z = 1.96
_FLAWED = "flawed"
DIFFERENCE = "checkpoint - baseline"
Table = dict[str, dict[str, dict[str, Any]]]  # row -> measure -> its value and interval


def share_with_interval(n_right: float, n: int) -> dict[str, Any]:
    """Wilson's 95% interval, which takes the trials to be independent."""
    share = n_right / n
    z2 = _Z**2
    centre = share + z2 / (2 * n)
    spread = math.sqrt(z2 * (share * (1 - share) + z2 / (4 * n)) / n)
    return {"value": share, "interval": [(centre + sign * spread) / (1 + z2 / n) for sign in (-1, 1)], "n": n}


def mean_with_interval(totals: Any, groups: list[list[int]], weights: Any = None) -> dict[str, Any]:
    """sum(totals) / sum(weights), with a 95% bootstrap interval that resamples whole groups.

    With a single group its members are resampled, and the interval speaks for that group alone.
    """
    columns = np.stack([totals, np.ones(len(totals)) if weights is None else weights], axis=1)
    sums = np.array([columns[group].sum(axis=0) for group in groups]) if len(groups) > 1 else columns  # (units, 2)
    rng = np.random.default_rng(0)
    resampled = np.array([sums[rng.integers(len(sums), size=len(sums))].sum(axis=0) for _ in range(_N_RESAMPLES)])
    tail = _tail_share(len(sums))
    interval = np.quantile(resampled[:, 0] / resampled[:, 1].clip(min=1), [tail, 1 - tail])
    return {"value": float(sums[:, 0].sum() / max(1, sums[:, 1].sum())), "interval": interval.tolist()}


def verdict_of(gain: dict[str, Any], groups: list[list[int]]) -> str:
    """`gain` is a mean with its interval, over these groups."""
    low, high = gain["interval"]
    n_units = len(groups) if len(groups) > 1 else len(groups[0])
    if n_units < MIN_PROMPTS or low <= 0 <= high:
        return "can't tell"
    return "better" if low > 0 else "worse"


def side_by_side(ours: Sequence[Sample], theirs: Sequence[Sample]) -> dict[str, Any]:
    """Of scored samples with the same prompts and draws. A tie is half a win."""
    groups = prompt_groups(ours)

    def compare(own: list[float], other: list[float]) -> dict[str, Any]:
        gain = mean_with_interval(np.subtract(own, other), groups)
        means = {"mean_reward": float(np.mean(own)), "baseline_mean_reward": float(np.mean(other))}
        return {"verdict": verdict_of(gain, groups), **means, "difference": gain}

    our_totals = [sample["reward"] for sample in ours]
    their_totals = [sample["reward"] for sample in theirs]
    signs = np.sign(np.subtract(our_totals, their_totals))
    result = compare(our_totals, their_totals) | {
        "win_rate": mean_with_interval((signs + 1) / 2, groups) | {"n": len(signs)},
        "ties": int((signs == 0).sum()),
        "prompts": len(groups),
    }
    if len(ours[0]["rewards"]) > 1:
        result["rewards"] = {
            name: compare([one["rewards"][name] for one in ours], [one["rewards"][name] for one in theirs])
            for name in ours[0]["rewards"]
        }
    return result


def mean_rewards(scored: Sequence[Sample]) -> dict[str, Any]:
    """What `side_by_side` gives, as far as it needs no baseline."""
    result: dict[str, Any] = {"mean_reward": float(np.mean([sample["reward"] for sample in scored]))}
    if len(scored[0]["rewards"]) > 1:
        result["rewards"] = {
            name: {"mean_reward": float(np.mean([sample["rewards"][name] for sample in scored]))}
            for name in scored[0]["rewards"]
        }
    return result


def ranked(runs: Mapping[str, Sequence[Sample]]) -> list[dict[str, Any]]:
    """Best first, of scored samples with the same prompts and draws. Each run is also set against the best one."""
    rewards = {name: np.array([sample["reward"] for sample in samples]) for name, samples in runs.items()}
    order = sorted(rewards, key=lambda name: -rewards[name].mean())
    groups = prompt_groups(runs[order[0]])
    rows = []
    for name in order:
        gap = mean_with_interval(rewards[name] - rewards[order[0]], groups)
        reward = mean_with_interval(rewards[name], groups)
        rows.append({"run": name, "reward": reward, "against_the_best": gap, "verdict": verdict_of(gap, groups)})
    return rows


def ranking_lines(ranking: list[dict[str, Any]]) -> list[list[str]]:
    lines = [["Run", "Temperature", "Mean reward (95% interval)", "Against the best"]]
    for row in ranking:
        gap = "" if row is ranking[0] else written_change(row["against_the_best"], ".3f")
        lines.append([row["run"], f"{row['temperature']:g}", written_mean(row["reward"], ".3f"), gap])
    return lines


def written_mean(mean: dict[str, Any], form: str) -> str:
    low, high = mean["interval"]
    return f"{mean['value']:{form}} ({low:{form}} to {high:{form}})"


def written_change(difference: dict[str, Any], form: str) -> str:
    return written_mean(difference, f"+{form}")


def _tail_share(n: int) -> float:
    """Less than 2.5%, since plain percentiles of few units are too narrow: Hesterberg's expanded interval (2014)."""
    degrees = max(1, n - 1)
    # The first terms of the series for Student's quantile.
    t = _Z + (_Z**3 + _Z) / (4 * degrees) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees**2)
    return NormalDist().cdf(-t * math.sqrt(n / degrees))


def speech_table(sources: Mapping[str, Sequence[Sample]], titles: dict[str, str]) -> Table:
    """Of scored clips. Error rates are those of the whole set, and no measure here has a flaw's penalty."""
    table: Table = {}
    for source, clips in sources.items():
        groups = prompt_groups(clips)
        table[source] = {}
        is_own_voice = any(clip.get(field) == clip["file_name"] for clip in clips for field in VOICE_FIELDS)
        for name in [*titles, _FLAWED]:
            if is_own_voice and titles.get(name) == "Similarity":  # a recording is bound to match itself
                continue
            totals, weights = _terms(clips, name)
            table[source][name] = mean_with_interval(totals, groups, weights)
    if "baseline" in sources:
        groups = prompt_groups(sources["checkpoint"])
        table[DIFFERENCE] = {}
        for name in table["checkpoint"]:
            ours, weights = _terms(sources["checkpoint"], name)
            theirs, _ = _terms(sources["baseline"], name)
            table[DIFFERENCE][name] = mean_with_interval(ours - theirs, groups, weights)
    return table


def table_lines(table: Table, titles: dict[str, str]) -> list[list[str]]:
    """`titles` has each measure's heading."""
    is_ambiguous = len(set(titles.values())) < len(titles)
    headings = {name: name if is_ambiguous else title for name, title in titles.items()} | {_FLAWED: "Flawed"}
    lines = [["", *headings.values()]]
    for source, cells in table.items():
        lines.append([source])
        for name in headings:
            form = ".1%" if titles.get(name) in ("WER", "CER", None) else ".3f"
            if name not in cells:
                lines[-1].append("")
            elif source == DIFFERENCE:
                lines[-1].append(written_change(cells[name], form))
            else:
                lines[-1].append(format(cells[name]["value"], form))
    return lines


def as_markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _terms(clips: Sequence[Sample], name: str) -> np.ndarray:
    """(2, clips): what each adds above and below the line."""
    values = ["flaw" in clip if name == _FLAWED else clip["measures"][name] for clip in clips]
    return np.array([value if isinstance(value, Sequence) else (value, 1) for value in values], float).T

"""The page of compare.py: runs in the order of a judge's scores, and their samples side by side."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import funcy

from ..audio.recordings import Clip, read_at_own_rate
from ..data.samples import Sample, prompt_as_text, read_samples
from ..preference.comparison import ranking_lines
from .report import Cell, Section, render_page, sound_cell
from .verdict import Answer

_N_PROMPTS = 4
_N_RUNS = 6  # whose samples are shown


def write_ranking_page(
    folder: Path, ranking: list[dict[str, Any]], settings: Mapping[str, Any], given: Collection[str]
) -> str:
    """Return its headline."""
    best, *others = ranking
    level = [row["run"] for row in others if row["verdict"] != "worse"]
    headline = f"{best['run']} scores highest" + (f", but can't be told from {' or '.join(level)}" if level else "")
    text = "All runs had the same prompts and draws, and the intervals resample prompts."
    if len(settings["temperatures"] or ()) > 1:
        text += " Each run's temperature was chosen on these prompts, which flatters every run a little."
    columns, *lines = ranking_lines(ranking)
    answer = Answer("can't tell" if level or not others else "better", headline, text, lines, columns=columns)
    shown = ranking[:_N_RUNS]
    places = [folder / row["samples"] for row in shown]
    firsts = (funcy.distinct(read_samples(place)[2], key=lambda one: str(one["prompt"])) for place in places)
    by_prompt = funcy.take(_N_PROMPTS, zip(*firsts, strict=False))
    rows = [[{"text": prompt_as_text(samples[0]["prompt"])}, *map(_cell, places, samples)] for samples in by_prompt]
    section = Section("Samples", "", ["Prompt", *(row["run"] for row in shown)], rows)
    return render_page(folder, folder.resolve().name, settings, given, answer, [section])


def _cell(folder: Path, sample: Sample) -> Cell:
    score = f"reward {sample['reward']:.3f}"
    if sample.get("file_name", "").endswith(".wav"):
        return sound_cell(*read_at_own_rate(Clip(folder / sample["file_name"]))) | {"text": score}
    return {"text": f"{sample.get('text', '')}\n{score}".strip()}

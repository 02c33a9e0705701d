"""The page of make_music.py: each stage's score, whether it is still music, and melodies to hear over their chords."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..audio.phrases import BAR_SECONDS, N_BARS, SAMPLE_RATE, Band, Note, Phrase
from ..audio.recordings import Clip, read_recording
from ..data.samples import Sample, read_samples
from ..files import read_json
from ..pages import sounds
from ..pages.report import Cell, Section, grave_faults, render_page
from ..pages.verdict import Answer
from ..preference.comparison import side_by_side, written_change, written_mean
from ..prepare.rendering import Take
from ..rewards.melody import chord_tone_shares, chords_and_bar, melody_score

_INTERVALS = (3, 5, 8)  # semitones at which steps end, then thirds, then fourths and fifths
_COPIED_INTERVALS = 12  # in a row
_N_SHOWN = 6
_CHORD_LEVEL = 0.5  # under a melody
_EXPLANATION = (
    "The score is a rule that stands in for a listener: the melody fits the chords, moves, and comes to rest. Here it "
    "reads the notes that SwiftF0 hears, which took no part in tuning, on {n} prompts whose chords are in no training "
    "row. Of the other columns, only chord tones are rewarded. Steps are the moves of one or two semitones, and the "
    "distance is that between the shares of steps, thirds and larger leaps here and in the real tunes."
)


def line_measures(melodies: Sequence[Phrase], splits: Mapping[str, list[Phrase]]) -> dict[str, float]:
    """Shares. But for chord tones, the rule reads none of them."""
    shares, real_shares = (_interval_shares(phrases) for phrases in (melodies, splits["held-out tunes"]))
    trained = {run for phrase in splits["train"] for run in _runs(phrase)}
    return {
        "Chord tones": float(np.mean([chord_tone_shares(*phrase) for phrase in melodies])),
        "Steps": shares[0],
        "Distance from real tunes": np.abs(shares - real_shares).sum() / 2,
        "Distinct": len({_intervals(phrase) for phrase in melodies}) / len(melodies),
        "Copied in part": float(np.mean([not trained.isdisjoint(_runs(phrase)) for phrase in melodies])),
    }


def as_phrase(sample: Sample) -> Phrase:
    notes = tuple(Note(*note) for note in sample["heard"]["swiftf0"])
    return Phrase(notes, tuple(chords_and_bar(sample["prompt"])[0]))


def _intervals(phrase: Phrase) -> tuple[int, ...]:
    """Without repeated notes and octaves, which the transcriber can't tell from held notes."""
    moves = (second.pitch - first.pitch for first, second in itertools.pairwise(phrase.notes))
    return tuple(move for move in moves if move % 12)


def _runs(phrase: Phrase) -> list[tuple[int, ...]]:
    moves = _intervals(phrase)
    return [moves[i : i + _COPIED_INTERVALS] for i in range(len(moves) - _COPIED_INTERVALS + 1)]


def _interval_shares(phrases: Iterable[Phrase]) -> np.ndarray:
    sizes = [abs(move) for phrase in phrases for move in _intervals(phrase)]
    return np.bincount(np.digitize(sizes, _INTERVALS), minlength=len(_INTERVALS) + 1) / max(1, len(sizes))


def write_music_page(
    folder: Path,
    judged: Path,
    takes: list[Take],
    splits: Mapping[str, list[Phrase]],
    band: Band,
    settings: Mapping[str, Any],
    given: Collection[str],
) -> str:
    """Return its headline. `judged` is the out_dir of compare.py, and `takes` gave its prompts."""
    comparison = read_json(judged / "comparison.json")
    in_order = sorted(comparison["ranking"], key=lambda row: comparison["runs"].index(row["run"]))
    stages = {f"Round {number}" if number else "Pretrained": row for number, row in enumerate(in_order)}
    samples = {stage: read_samples(judged / row["samples"])[2] for stage, row in stages.items()}

    real = splits["held-out tunes"]
    measures = line_measures(real, splits)
    real_score = np.mean([melody_score(*phrase, N_BARS) for phrase in real])
    lines = [["Real tunes, as written", "", f"{real_score:.1%}", *(f"{share:.0%}" for share in measures.values())]]
    for stage, row in stages.items():
        shares = line_measures([as_phrase(sample) for sample in samples[stage]], splits).values()
        score = written_mean(row["reward"], ".1%")
        lines.append([stage, f"{row['temperature']:g}", score, *(f"{share:.0%}" for share in shares)])
    change = side_by_side(samples[list(stages)[-1]], samples["Pretrained"])
    answer = Answer(
        verdict=change["verdict"],
        headline=f"The score is {change['baseline_mean_reward']:.1%} after pretraining, and "
        f"{change['mean_reward']:.1%} after tuning: {written_change(change['difference'], '.1%')}",
        text=_EXPLANATION.format(n=len(takes)),
        rows=lines,
        columns=["Stage", "Temperature", "Score (95% interval)", *measures],
    )

    shown = [stage for number, stage in enumerate(stages) if number < 2 or number >= len(stages) - 3]
    rows = []
    for i, take in enumerate(takes[:_N_SHOWN]):
        chords = _CHORD_LEVEL * band.accompany(take.phrase.chords, BAR_SECONDS[take.tempo])
        cells = [_cell(take.phrase, take.sound(band), chords, melody_score(*take.phrase, N_BARS))]
        for stage in shown:
            sample = samples[stage][i]
            wave = read_recording(Clip(judged / stages[stage]["samples"] / sample["file_name"]), SAMPLE_RATE)
            cells.append(_cell(as_phrase(sample), wave, chords, sample["reward"]))
        rows.append([{"text": sample["prompt"]}, *cells])
    note = (
        "The first prompts, not chosen. The real tunes are rendered from scores, and so was all that the model heard. "
        "It writes the melody alone: the piano's chords are added here. Green bands mark each bar's chord tones."
    )
    section = Section("Melodies", note, ["Prompt", "Real tune", *shown], rows)
    faults = grave_faults({stage: Path(row["run"]) for stage, row in stages.items()})
    return render_page(folder, folder.resolve().name, settings, given, answer, [section], faults)


def _cell(phrase: Phrase, melody: np.ndarray, chords: np.ndarray, score: float) -> Cell:
    mix = np.zeros(max(len(melody), len(chords)))
    mix[: len(melody)] += melody
    mix[: len(chords)] += chords
    sound = sounds.sound(mix / max(1, np.abs(mix).max()), SAMPLE_RATE)
    return {"image": sounds.piano_roll(*phrase), "sound": sound, "text": f"{score:.0%}"}

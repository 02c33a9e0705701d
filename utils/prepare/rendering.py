"""Tunes -> recordings to pretrain on, and prompts to tune on and to judge by.

Two things are held out. Some tunes are, whole, to validate pretraining. And some progressions of chords are, in every
key, so that the model is judged on prompts that neither pretraining nor tuning has seen.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import funcy
from tqdm import tqdm

from ..audio.phrases import BAR_SECONDS, INSTRUMENTS, SAMPLE_RATE, Band, Phrase
from ..audio.recordings import write_wav
from ..errors import UserError
from ..files import write_jsonl
from .scores import Tune

_KEYS = (0, 2, 5, 7)  # C, D, F and G, in semitones above C
_LOWEST, _HIGHEST = 60, 86  # MIDI pitches; below middle C, the codec blurs semitones
_HELD_OUT_SHARE = 0.1  # of the tunes; and of the progressions, for each of val and test
_COMMON_SHARE = 0.01  # of the phrases: a progression as common as this stays in training
_FEWEST_PROGRESSIONS = 20


class Take(NamedTuple):
    phrase: Phrase
    instrument: str
    tempo: str

    @property
    def row(self) -> dict[str, Any]:
        return {"tags": [self.instrument, self.tempo], "lyrics": " ".join(map(str, self.phrase.chords))}

    def sound(self, band: Band) -> Any:
        return band.play(self.phrase.notes, self.instrument, BAR_SECONDS[self.tempo])


def split_phrases(tunes: Iterable[Tune]) -> dict[str, list[Phrase]]:
    """Those of train, of the held-out tunes, and with the progressions of val and of test. No melody is in two."""
    rng = random.Random(0)
    with_harmony_first = sorted(tunes, key=lambda tune: not tune.has_harmony)
    distinct = funcy.ldistinct(with_harmony_first, key=lambda tune: tune.phrases[0].melody)  # as ABC and as MIDI, say
    is_held_out = [rng.random() < _HELD_OUT_SHARE for _ in distinct]
    listed = [(phrase, is_held) for tune, is_held in zip(distinct, is_held_out, strict=True) for phrase in tune.phrases]
    listed = [one for one in funcy.distinct(listed, key=lambda one: one[0].melody) if any(_in_each_key(one[0]))]
    counts = Counter(phrase.progression for phrase, _ in listed)
    rare = [progression for progression, n in counts.items() if n <= max(1, _COMMON_SHARE * len(listed))]
    if len(rare) < _FEWEST_PROGRESSIONS:
        raise UserError(
            f"The scores have {len(listed):,} phrases, on {len(counts):,} progressions of chords. That is too few to "
            "hold any out. Give more tunes: some hundreds are enough."
        )
    chosen = rng.sample(rare, 2 * round(_HELD_OUT_SHARE * len(rare)))
    split_of = dict(zip(chosen, itertools.cycle(("val", "test"))))
    splits: dict[str, list[Phrase]] = {"train": [], "held-out tunes": [], "val": [], "test": []}
    for phrase, is_held in listed:
        splits[split_of.get(phrase.progression, "held-out tunes" if is_held else "train")].append(phrase)
    return splits


def takes_of(phrases: Sequence[Phrase], seed: int) -> Iterator[Take]:
    """Without end: every phrase once, in a key, an instrument and a tempo by chance, and then all of them again."""
    rng = random.Random(seed)
    while phrases:
        for phrase in rng.sample(phrases, len(phrases)):
            in_a_key = rng.choice(list(_in_each_key(phrase)))
            yield Take(in_a_key, rng.choice(list(INSTRUMENTS)), rng.choice(list(BAR_SECONDS)))


def prompt_takes(phrases: Sequence[Phrase], n: int, seed: int) -> list[Take]:
    """At most `n`, with different prompts. Each progression is asked for equally often, however common it is."""
    takes = takes_of(funcy.ldistinct(phrases, key=lambda phrase: phrase.progression), seed)
    return funcy.take(n, funcy.distinct(itertools.islice(takes, 10 * n), key=lambda take: str(take.row)))


def write_recordings(folder: Path, splits: dict[str, list[Phrase]], n_clips: int, band: Band, seed: int) -> Path:
    """Return their table."""
    held_out = splits["held-out tunes"]
    takes = [("train", take) for take in funcy.take(n_clips, takes_of(splits["train"], seed))]
    takes += [("val", take) for take in funcy.take(min(len(held_out), n_clips // 10), takes_of(held_out, seed))]
    rows = []
    for number, (split, take) in enumerate(tqdm(takes, "rendering", unit="clip", leave=False, disable=None)):
        write_wav(folder / f"{number}.wav", take.sound(band), SAMPLE_RATE)
        rows.append({"file_name": f"{number}.wav", **take.row, "split": split})
    write_jsonl(folder / "tunes.jsonl", rows)
    return folder / "tunes.jsonl"


def _in_each_key(phrase: Phrase) -> Iterator[Phrase]:
    """In the lowest octave that is in range, if one is."""
    pitches = [note.pitch for note in phrase.notes]
    for key in _KEYS:
        semitones = (key + min(pitches) - _LOWEST) % 12 + _LOWEST - min(pitches)
        if max(pitches) + semitones <= _HIGHEST:
            yield phrase.transposed(semitones)

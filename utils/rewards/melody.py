"""A rule that stands in for a listener: does a melody fit its prompt's chords, move, and come to rest?

The rule reads notes, which either of two listeners finds in the sound. A harmonic sum is quick, and is the one to tune
on. SwiftF0 (Nieradzik 2025) is a trained network, and judges the result.
"""

import itertools
from collections.abc import Callable, Container, Sequence
from functools import cache

import numpy as np
import torch

from ..audio.phrases import BAR_SECONDS, Chord, Note
from ..data.samples import Sample
from ..errors import UserError, require
from ..text.tags import split_tags
from .judge import SAMPLE_RATE, Judge, Setup, wave_of

Listener = Callable[[np.ndarray], np.ndarray]  # a wave -> each hop's MIDI pitch, or 0 where it has none
_HOP = 256  # SwiftF0's own
_WINDOW = 512  # a longer one would miss notes whose partials the codec has blurred
_N_FFT = 2048
_PITCHES = np.arange(55, 92)
_N_HARMONICS = 6
_LEAST_CONTRAST = 0.25  # of the harmonics with what lies between them; noise has less
_QUIETEST = 0.02  # of the loudest hop
_SHORTEST_HOPS = 4  # of a note
# The rule. Times are in bars, and each of the full marks is about what a usual tune has.
_LONGEST_PASSING = 0.3
_MOST_PASSING = 2  # in a row, as between a chord's fifth and its root
_LEEWAY = 0.06  # a note that starts so near a bar line is on it
_FULL_FIT = 0.8  # of each bar
_FULL_CHANGES = 2.5  # of pitch, for each bar
_FULL_PITCHES = 5
_FULL_REST = 1 / 3


def melody_rule(listener_name: str, setup: Setup) -> Judge:
    listen = listener(listener_name)

    def score(sample: Sample) -> float:
        chords, bar_seconds = chords_and_bar(sample["prompt"])
        wave = wave_of(sample)
        notes = notes_in(listen(wave), bar_seconds)
        sample.setdefault("heard", {})[listener_name] = [[round(value, 3) for value in note] for note in notes]
        return melody_score(notes, chords, len(wave) / SAMPLE_RATE / bar_seconds)

    return lambda samples: [score(sample) for sample in samples]


def melody_score(notes: Sequence[Note], chords: Sequence[Chord], n_bars: float) -> float:
    """From 0 to 1, for a clip of `n_bars`. A bar that is silent or missing fits nothing, and a drone doesn't move."""
    notes = [note for note in notes if note.start < len(chords)]
    if not notes:
        return 0.0
    fit = np.minimum(1, _fitting_shares(notes, chords) / _FULL_FIT).mean()
    n_changes = sum(one.pitch != other.pitch for one, other in itertools.pairwise(notes))
    n_pitches = len({note.pitch for note in notes})
    movement = min(1, n_changes / (_FULL_CHANGES * len(chords)), (n_pitches - 1) / (_FULL_PITCHES - 1))
    last = notes[-1]
    held = min(last.stop, len(chords)) - max(last.start, len(chords) - 1)
    rest = np.clip(held / _FULL_REST, 0, 1) * (last.pitch % 12 in chords[-1].tones)
    length = min(n_bars / len(chords), len(chords) / n_bars) ** 2
    return float(fit * movement * (1 + rest) / 2 * length)


def _fitting_shares(notes: Sequence[Note], chords: Sequence[Chord]) -> np.ndarray:
    """(bars,). Passing notes fit as chord tones do, or the rule would prefer a melody that spells out chords."""
    steps_to_go: dict[Note, float] = {}  # to a chord tone
    for note, following in reversed(list(itertools.pairwise(notes))):
        if note.stop - note.start < _LONGEST_PASSING and abs(following.pitch - note.pitch) in (1, 2):
            chord = chords[min(len(chords) - 1, int(following.start + _LEEWAY))]
            steps_to_go[note] = 1 if following.pitch % 12 in chord.tones else 1 + steps_to_go.get(following, np.inf)
    passing = {note for note, n_steps in steps_to_go.items() if n_steps <= _MOST_PASSING}
    return chord_tone_shares(notes, chords, or_among=passing)


def chord_tone_shares(notes: Sequence[Note], chords: Sequence[Chord], or_among: Container[Note] = ()) -> np.ndarray:
    """(bars,): how much of each is spent on its chord's tones."""
    shares = np.zeros(len(chords))
    for (bar, chord), note in itertools.product(enumerate(chords), notes):
        if note.pitch % 12 in chord.tones or note in or_among:
            shares[bar] += max(0, min(note.stop, bar + 1) - max(note.start, bar))
    return shares


def chords_and_bar(prompt: str) -> tuple[list[Chord], float]:
    """The prompt's chords, and the seconds of a bar."""
    tags, line = split_tags(str(prompt))
    tempos = [tag for tag in tags if tag in BAR_SECONDS]
    if len(tempos) != 1 or not line.split():
        raise UserError(
            f"The melody reward needs a tempo ({' or '.join(BAR_SECONDS)}) and chords, and the prompt is "
            f"{prompt!r:.60}. Sample with, say, --tags=flute,fast --lyrics='G Em C D'."
        )
    return [Chord.named(name) for name in line.split()], BAR_SECONDS[tempos[0]]


def notes_in(pitches: np.ndarray, bar_seconds: float) -> list[Note]:
    """Runs of one pitch. A gap that is too short to be a note goes to the note before it."""
    notes: list[Note] = []
    hop_bars = _HOP / SAMPLE_RATE / bar_seconds
    stop = 0
    for pitch, run in itertools.groupby(pitches.tolist()):
        start, stop = stop, stop + len(list(run))
        if not pitch or stop - start < _SHORTEST_HOPS:
            continue
        if notes and start - round(notes[-1].stop / hop_bars) < _SHORTEST_HOPS:
            before = notes.pop()
            if (pitch - before.pitch) % 12 == 0:  # a transcriber slips by octaves within a note
                notes.append(before._replace(stop=stop * hop_bars))
                continue
            notes.append(before._replace(stop=start * hop_bars))
        notes.append(Note(start * hop_bars, stop * hop_bars, pitch))
    return notes


def listener(name: str) -> Listener:
    if name == "harmonics":
        return _by_harmonics
    if name != "swiftf0":
        raise UserError(f"reward=melody:{name} is unknown. Write melody, or melody:swiftf0.")
    network = require("swift_f0", "reward=melody:swiftf0").SwiftF0(torch.get_num_threads(), spin=False)

    def by_swiftf0(wave: np.ndarray) -> np.ndarray:
        heard = network.detect(np.pad(wave, (0, _HOP)), SAMPLE_RATE)
        return np.round(69 + 12 * np.log2(heard.pitch_hz / 440)).astype(int) * (heard.confidence >= 0.5)

    return by_swiftf0


def _by_harmonics(wave: np.ndarray) -> np.ndarray:
    taper = torch.hann_window(_WINDOW)
    spectra = torch.stft(torch.tensor(wave), _N_FFT, _HOP, _WINDOW, taper, pad_mode="constant", return_complex=True)
    magnitudes = spectra.abs().numpy()  # (bins, hops)
    on, between = (comb @ np.sqrt(magnitudes) for comb in _combs())  # (pitches, hops)
    best = (on - between).argmax(axis=0)
    on, between = (sums[best, np.arange(len(best))] for sums in (on, between))
    levels = np.linalg.norm(magnitudes, axis=0)
    is_pitched = (on - between > _LEAST_CONTRAST * (on + between)) & (levels > max(_QUIETEST * levels.max(), 1e-2))
    return _PITCHES[best] * is_pitched


@cache
def _combs() -> np.ndarray:
    """(2, pitches, bins): weights on each pitch's harmonics, and on the places halfway below each of them."""
    combs = np.zeros((2, len(_PITCHES), _N_FFT // 2 + 1), np.float32)
    fundamentals = 440 * 2 ** ((_PITCHES - 69) / 12) * _N_FFT / SAMPLE_RATE  # in bins
    for (side, below), harmonic in itertools.product(enumerate((0, 0.5)), range(1, _N_HARMONICS + 1)):
        bins = np.round(fundamentals * (harmonic - below)).astype(int).clip(max=_N_FFT // 2)
        combs[side, np.arange(len(_PITCHES)), bins] += harmonic**-0.5
    return combs

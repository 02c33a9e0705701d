"""Four bars of melody over four chords: their prompt, and their sound on sampled instruments."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError, package_folder, require

SAMPLE_RATE = 16_000
N_BARS = 4
TICKS = 24  # in a bar, which holds both six and eight notes evenly
BAR_SECONDS = {"fast": 0.96, "slow": 1.28}  # whole frames of the built-in codec
INSTRUMENTS = {"piano": 0, "violin": 40, "flute": 73}  # General MIDI's programs
_ROOTS = ("C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")
_SOUNDING_SHARE = 0.9  # of a note's length, so that a repeated note is heard again
_VELOCITY = 100


class Note(NamedTuple):
    start: float  # in bars
    stop: float
    pitch: int  # MIDI's number


class Chord(NamedTuple):
    root: int  # semitones above C
    is_minor: bool

    @classmethod
    def named(cls, name: str) -> "Chord":
        if not (parts := re.fullmatch(r"([A-G])([#b]?)(m?)", name)):
            raise UserError(f"{name!r:.20} is no major or minor chord. Write one for each bar, as in 'G Em C D'.")
        letter, accidental, minor = parts.groups()
        return cls((_ROOTS.index(letter) + (accidental == "#") - (accidental == "b")) % 12, bool(minor))

    def __str__(self) -> str:
        return _ROOTS[self.root] + "m" * self.is_minor

    @property
    def tones(self) -> list[int]:
        return [(self.root + above) % 12 for above in (0, 3 if self.is_minor else 4, 7)]


class Phrase(NamedTuple):
    notes: tuple[Note, ...]
    chords: tuple[Chord, ...]  # one for each bar

    def transposed(self, semitones: int) -> "Phrase":
        notes = (note._replace(pitch=note.pitch + semitones) for note in self.notes)
        chords = (chord._replace(root=(chord.root + semitones) % 12) for chord in self.chords)
        return Phrase(tuple(notes), tuple(chords))

    @property
    def melody(self) -> tuple[Note, ...]:
        """The same in every key."""
        return self.transposed(-self.notes[0].pitch).notes

    @property
    def progression(self) -> tuple[Chord, ...]:
        """The same in every key."""
        return self.transposed(-self.chords[0].root).chords


class Band:
    """Plays notes with a SoundFont's samples."""

    def __init__(self, soundfont: Path) -> None:
        package_folder(
            "tinysoundfont", "Rendering scores"
        )  # whose one dependency is for live sound, and needs a compiler
        self._synth = require("tinysoundfont", "Rendering scores").Synth(samplerate=SAMPLE_RATE)
        try:
            self._font = self._synth.sfload(soundfont.read_bytes())
        except RuntimeError:
            raise UserError(f"{soundfont} is no SoundFont. Give a General MIDI one, as a .sf2 file.") from None

    def play(self, notes: Sequence[Note], instrument: str, bar_seconds: float, n_bars: int = N_BARS) -> np.ndarray:
        self._synth.program_select(0, self._font, 0, INSTRUMENTS[instrument])
        events = [(note.start, True, note.pitch) for note in notes]
        events += [(note.start + _SOUNDING_SHARE * (note.stop - note.start), False, note.pitch) for note in notes]
        pieces, now = [], 0
        for bars, is_struck, pitch in [*sorted(events), (n_bars, False, 0)]:
            then, now = now, round(bars * bar_seconds * SAMPLE_RATE)
            pieces.append(self._sound(now - then))
            self._synth.noteon(0, pitch, _VELOCITY if is_struck else 0)
        self._synth.sounds_off()
        self._sound(SAMPLE_RATE // 10)  # the last notes die away, and not into the next clip
        wave = np.concatenate(pieces)
        return 0.8 * wave / max(np.abs(wave).max(), 1e-6)

    def accompany(self, chords: Sequence[Chord], bar_seconds: float) -> np.ndarray:
        """On a piano, below any melody."""
        notes = [Note(bar, bar + 1, 48 + tone) for bar, chord in enumerate(chords) for tone in chord.tones]
        return self.play(notes, "piano", bar_seconds, len(chords))

    def _sound(self, n_samples: int) -> np.ndarray:
        if not n_samples:
            return np.zeros(0, np.float32)
        return np.frombuffer(self._synth.generate_simple(n_samples), np.float32).reshape(-1, 2).mean(axis=1)

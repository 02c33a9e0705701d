"""MIDI and ABC files -> phrases of four bars, each with a chord for every bar."""

import itertools
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import funcy
import numpy as np

from ..audio.phrases import N_BARS, TICKS, Chord, Note, Phrase
from ..errors import UserError, require
from ..text.reading import open_text

_SUFFIXES = (".abc", ".mid", ".midi")
_SHORTEST_TICKS = 3  # an eighth of a bar; the codec's frames would blur quicker notes
_FEWEST_NOTES = 8
_DOWNBEAT_VELOCITY = 105  # abc2midi's accent on the first note of a bar
_MAJOR_SCALE = np.array([0, 2, 4, 5, 7, 9, 11])
_TRIADS = [Chord(root, is_minor) for is_minor in (False, True) for root in range(12)]
_TRIADS_OF_C = [Chord.named(name) for name in ("C", "G", "F", "Am", "Dm", "Em")]  # a tie goes to the earlier one


class Tune(NamedTuple):
    phrases: list[Phrase]  # in C major, or on another mode of that scale
    has_harmony: bool


def score_files(folder: Path) -> list[Path]:
    if not folder.exists():
        raise UserError(f"There is nothing at {folder}. Give a folder of MIDI or ABC files.")
    paths = [folder] if folder.is_file() else sorted(folder.rglob("*"))
    found = [path for path in paths if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")]
    if not found:
        raise UserError(f"{folder} holds no scores. Give a folder of files that end in {', '.join(_SUFFIXES)}.")
    return found


def read_tunes(files: Sequence[Path], encoding: str | None) -> tuple[list[Tune], Counter[str]]:
    """And how many tunes are left out, by the reason."""
    symusic = require("symusic", "Reading scores")
    tunes, left_out = [], Counter[str]()
    for path in files:
        is_abc = path.suffix.lower() == ".abc"
        for midi in _as_midi(path, encoding) if is_abc else [path.read_bytes()]:
            try:
                tunes.append(_tune_of(symusic.Score.from_midi(midi), is_abc))
            except RuntimeError:
                if not is_abc:
                    raise UserError(f"{path} is no MIDI file, or is damaged. Remove it, or save it again.") from None
                left_out["abc2midi can't read them"] += 1
            except UserError as reason:
                left_out[str(reason)] += 1
    return tunes, left_out


def _as_midi(path: Path, encoding: str | None) -> list[bytes]:
    """Each tune of an ABC file, through the abc2midi that comes with symusic. One that it gives up on is empty."""
    with open_text(path, encoding) as file:
        numbers = itertools.count(1)  # they name its output, and joined files repeat them
        text, n_tunes = re.subn(r"(?m)^X:.*", lambda _: f"X:{next(numbers)}", file.read())
    if not n_tunes:
        raise UserError(f"{path} holds no tune. Start each with a line such as X:1, or remove the file.")
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "tune.abc").write_text(text + "\n", encoding="utf-8")
        subprocess.run([os.environ["SYMUSIC_ABC2MIDI"], "tune.abc", "-NGRA", "-NFER"], cwd=scratch, capture_output=True)
        written = (Path(scratch) / f"tune{number}.mid" for number in range(1, n_tunes + 1))
        return [midi.read_bytes() if midi.exists() else b"" for midi in written]


def _tune_of(score: Any, is_abc: bool) -> Tune:
    """The melody is the highest track that plays one note at a time. All others but drums are its harmony."""
    tracks = [track.notes.numpy() for track in score.tracks if len(track.notes) and not track.is_drum]
    lines = [track for track in tracks if len(set(track["time"])) > 0.9 * len(track["time"])]
    if not lines:
        raise UserError("no track plays one note at a time")
    melody = max(lines, key=lambda track: track["pitch"].mean())
    harmony = [track for track in tracks if track is not melody]
    # abc2midi starts an upbeat at time 0, so only its accents tell where the bars are.
    downbeats = melody["time"][melody["velocity"] == _DOWNBEAT_VELOCITY] if is_abc else score.get_downbeats()
    weights = _pitch_classes([melody], 0, np.inf)
    tonic = max(range(12), key=lambda tonic: weights[(tonic + _MAJOR_SCALE) % 12].sum())
    in_key = [chord._replace(root=(chord.root + tonic) % 12) for chord in _TRIADS_OF_C]

    def chord_at(start: float, length: float) -> Chord:
        """The one on which the harmony opens this bar. Where there is none, the key's that fits the melody best."""
        heard, choices = _pitch_classes(harmony, start, start + length / 2), in_key + _TRIADS
        if not heard.any():
            heard, choices = _pitch_classes([melody], start, start + length), in_key
        return max(choices, key=lambda chord: heard[chord.tones].sum())

    phrases = [
        Phrase(notes, tuple(chord_at(start + bar * length, length) for bar in range(N_BARS))).transposed(-tonic)
        for start, length in _even_bars(np.unique(downbeats), melody["time"].min())
        if (notes := _notes_from(melody, start, length))
    ]
    if not phrases:
        raise UserError(f"no {N_BARS} bars have {_FEWEST_NOTES} notes, and none shorter than an eighth of a bar")
    return Tune(funcy.ldistinct(phrases), bool(harmony))


def _even_bars(downbeats: np.ndarray, first_note: int) -> Iterator[tuple[float, float]]:
    """The start and the bar's length of each run of whole bars, end to end. An upbeat belongs to none."""
    starts = downbeats[downbeats >= first_note].tolist()
    while len(starts) >= N_BARS:
        lengths = np.diff(starts[:N_BARS])
        is_even = np.ptp(lengths) < lengths[0] / TICKS
        if is_even:
            yield starts[0], lengths[0]
        starts = starts[N_BARS if is_even else 1 :]


def _notes_from(track: dict[str, np.ndarray], start: float, bar_length: float) -> tuple[Note, ...]:
    """Nothing, if they are too few or too quick. Of notes that start together, the highest is the melody's."""
    times = np.stack([track["time"], track["time"] + track["duration"]])
    starts, stops = np.round((times - start) / bar_length * TICKS).clip(0, N_BARS * TICKS)
    is_inside = (stops > 0) & (starts < N_BARS * TICKS)
    listed = sorted(zip(starts[is_inside], track["pitch"][is_inside].tolist(), stops[is_inside], strict=True))
    by_start = {first: (pitch, stop) for first, pitch, stop in listed}
    spans = list(itertools.pairwise([*by_start, N_BARS * TICKS]))
    if len(spans) < _FEWEST_NOTES or min(following - first for first, following in spans) < _SHORTEST_TICKS:
        return ()
    notes = []
    for (first, following), (pitch, stop) in zip(spans, by_start.values(), strict=True):
        is_a_rest_next = following - max(stop, first + _SHORTEST_TICKS) >= _SHORTEST_TICKS
        last = max(stop, first + _SHORTEST_TICKS) if is_a_rest_next else following
        notes.append(Note(float(first / TICKS), float(last / TICKS), pitch))
    return tuple(notes)


def _pitch_classes(tracks: Sequence[dict[str, np.ndarray]], start: float, stop: float) -> np.ndarray:
    """(12,): how long each sounds between these times."""
    total = np.zeros(12)
    for track in tracks:
        overlaps = np.minimum(track["time"] + track["duration"], stop) - np.maximum(track["time"], start)
        total += np.bincount(track["pitch"] % 12, overlaps.clip(min=0), 12)
    return total

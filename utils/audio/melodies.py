"""The demo's synthetic data: short melodies as WAV files, described the way a user's recordings are."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import soundfile

_SAMPLE_RATE = 16_000
_NOTE_SECONDS = 0.16
_SEMITONES_FROM_A4 = {"C": 3, "D": 5, "E": 7, "F": 8, "G": 10, "A": 12, "B": 14}
_NOTES_PER_MELODY = 4
_N_CLIPS, _N_PAIRS = 1200, 600


def write_melodies(folder: Path, seed: int) -> tuple[Path, Path]:
    """Write clips with a metadata.csv, and pairs of other melodies whose rejected side has one wrong note."""
    rng = np.random.default_rng(seed)
    every_melody = list(itertools.product(_SEMITONES_FROM_A4, repeat=_NOTES_PER_MELODY))
    melodies = [list(every_melody[i]) for i in rng.permutation(len(every_melody))]

    def record(notes: list[str], name: str, timbre: float) -> str:
        soundfile.write(folder / name, _play(notes, timbre), _SAMPLE_RATE)
        return name

    with (folder / "metadata.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "text"])
        for i, notes in enumerate(melodies[:_N_CLIPS]):
            table.writerow([record(notes, f"melody_{i}.wav", rng.random()), " ".join(notes)])
    with (folder / "pairs.jsonl").open("w") as file:
        for i, notes in enumerate(melodies[_N_CLIPS : _N_CLIPS + _N_PAIRS]):
            wrong, place, timbre = list(notes), rng.integers(len(notes)), rng.random()
            wrong[place] = rng.choice([note for note in _SEMITONES_FROM_A4 if note != notes[place]])
            pair = {
                "prompt": " ".join(notes),
                "chosen_audio": record(notes, f"right_{i}.wav", timbre),
                "rejected_audio": record(wrong, f"wrong_{i}.wav", timbre),
            }
            print(json.dumps(pair), file=file)
    return folder / "metadata.csv", folder / "pairs.jsonl"


def _play(notes: list[str], timbre: float) -> np.ndarray:
    """`timbre`, from 0 to 1, makes the overtones stronger."""
    time = np.arange(round(_NOTE_SECONDS * _SAMPLE_RATE)) / _SAMPLE_RATE
    envelope = np.minimum(1, np.minimum(time, time[::-1]) / 0.01) * np.exp(-4 * time)
    harmonics = np.arange(1, 5)[:, None]
    levels = (0.2 + 0.4 * timbre) ** (harmonics - 1)
    pitches = [440 * 2 ** (_SEMITONES_FROM_A4[note] / 12) for note in notes]
    tones = [(levels * np.sin(2 * np.pi * pitch * harmonics * time)).sum(axis=0) for pitch in pitches]
    return 0.4 * np.concatenate([tone * envelope for tone in tones])

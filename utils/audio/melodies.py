"""The demo's synthetic data: short melodies as WAV files, described the way a user's recordings are."""

import csv
import itertools
import json
from collections.abc import Container
from pathlib import Path

import numpy as np
import soundfile

from ..errors import UserError

SAMPLE_RATE = 16_000
_NOTE_SECONDS = 0.16
SEMITONES_FROM_A4 = {"C": 3, "D": 5, "E": 7, "F": 8, "G": 10, "A": 12, "B": 14}
_NOTES_PER_MELODY = 4
_N_CLIPS = 1200
_N_PAIRS = 600
_FUMBLED_SHARE = 0.3  # of the clips' notes
_FUMBLE_SEMITONES = (-18, -17)  # a low clash, which sounds wrong to someone who doesn't know the melody


def write_melodies(folder: Path, seed: int) -> tuple[Path, Path]:
    """Write a beginner's clips with a metadata.csv, and pairs of other melodies whose rejected side has one fumble.

    Pretraining learns the fumbles with the notes, as it learns the faults of any real data. The pairs unlearn them.
    """
    rng = np.random.default_rng(seed)
    every_melody = list(itertools.product(SEMITONES_FROM_A4, repeat=_NOTES_PER_MELODY))
    melodies = [list(every_melody[i]) for i in rng.permutation(len(every_melody))]

    def record(name: str, notes: list[str], timbre: float, fumbled: Container[int] = ()) -> str:
        tones = [_fumble(note) if i in fumbled else play([note], timbre) for i, note in enumerate(notes)]
        soundfile.write(folder / name, np.concatenate(tones), SAMPLE_RATE)
        return name

    with (folder / "metadata.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "text"])
        for i, notes in enumerate(melodies[:_N_CLIPS]):
            fumbled = np.flatnonzero(rng.random(len(notes)) < _FUMBLED_SHARE)
            table.writerow([record(f"melody_{i}.wav", notes, rng.random(), fumbled), " ".join(notes)])
    with (folder / "pairs.jsonl").open("w") as file:
        for i, notes in enumerate(melodies[_N_CLIPS : _N_CLIPS + _N_PAIRS]):
            timbre = rng.random()
            pair = {
                "prompt": " ".join(notes),
                "chosen_audio": record(f"right_{i}.wav", notes, timbre),
                "rejected_audio": record(f"wrong_{i}.wav", notes, timbre, [int(rng.integers(len(notes)))]),
            }
            print(json.dumps(pair), file=file)
    return folder / "metadata.csv", folder / "pairs.jsonl"


def _fumble(note: str) -> np.ndarray:
    return np.mean([play([note], timbre=1, semitones=shift) for shift in _FUMBLE_SEMITONES], axis=0)


def pitch_accuracy(wave: np.ndarray, sample_rate: int, prompt: str) -> float:
    """The share of the prompt's notes that are the nearest to the loudest frequency in their time slot."""
    notes = prompt.split()
    slot = round(_NOTE_SECONDS * sample_rate)
    if not notes or set(notes) - SEMITONES_FROM_A4.keys():
        raise UserError(f"The pitch reward is for the demo's prompts, such as 'C E G A', not {prompt!r:.60}.")
    n_right = 0
    for i, note in enumerate(notes):
        middle = wave[i * slot + slot // 8 : (i + 1) * slot - slot // 8]
        if len(middle) > slot // 2 and np.abs(middle).max() > 1e-3:
            hertz = max(1, int(np.abs(np.fft.rfft(middle * np.hanning(len(middle)), sample_rate)).argmax()))
            heard = 12 * np.log2(hertz / 440)
            nearest = min(SEMITONES_FROM_A4, key=lambda name: abs(SEMITONES_FROM_A4[name] - heard))
            n_right += nearest == note and abs(SEMITONES_FROM_A4[note] - heard) < 1
    return float(n_right / len(notes))


def play(notes: list[str], timbre: float, semitones: int = 0) -> np.ndarray:
    """`timbre`, from 0 to 1, makes the overtones stronger."""
    time = np.arange(round(_NOTE_SECONDS * SAMPLE_RATE)) / SAMPLE_RATE
    envelope = np.minimum(1, np.minimum(time, time[::-1]) / 0.01) * np.exp(-4 * time)
    harmonics = np.arange(1, 5)[:, None]
    levels = (0.2 + 0.4 * timbre) ** (harmonics - 1)
    pitches = [440 * 2 ** ((SEMITONES_FROM_A4[note] + semitones) / 12) for note in notes]
    tones = [(levels * np.sin(2 * np.pi * pitch * harmonics * time)).sum(axis=0) for pitch in pitches]
    return 0.4 * np.concatenate([tone * envelope for tone in tones])

"""Judge spoken digits with models that had no part in ranking them. Run alone, it prints the ceilings.

$ python -m bench.speech_judges SPEECH_FOLDER MODEL_FOLDER
"""

import csv
import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from utils.audio.codec_table import load_codec
from utils.audio.recordings import Clip, read_recording, resample
from utils.data.samples import read_samples
from utils.files import write_json
from utils.rewards.judge import SAMPLE_RATE
from utils.rewards.words import Recogniser
from utils.train.hardware import tune

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_JUDGES = ("openai/whisper-base", "facebook/wav2vec2-base-960h")
_RATE = 8000


def real_clips(speech: Path, takes: range) -> list[dict[str, Any]]:
    with (speech / "metadata.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if int(Path(row["file_name"]).stem.rsplit("_", 1)[1]) in takes]
    return [
        row | {"transcript": row["text"], "wave": read_recording(Clip(speech / row["file_name"]), _RATE)}
        for row in rows
    ]


def _voice_features(clips: list[dict[str, Any]]) -> torch.Tensor:
    """Each band's log energy: its mean over the louder half of the frames, and its spread."""
    features = []
    for clip in clips:
        wave = torch.tensor(clip["wave"] / (np.abs(clip["wave"]).max() + 1e-6))
        spectrum = torch.stft(wave, 512, 128, window=torch.hann_window(512), pad_mode="constant", return_complex=True)
        bands = (spectrum[:256].abs().square().view(16, 16, -1).mean(dim=1) + 1e-3).log()
        loud = bands[:, bands.mean(dim=0) >= bands.mean(dim=0).median()]
        features.append(torch.cat([loud.mean(dim=1), bands.std(dim=1)]))
    return torch.stack(features)


@cache
def _speaker_classifier(speech: Path) -> tuple[list[str], torch.Tensor]:
    """Ridge regression onto the speakers, fitted to real training clips."""
    clips = real_clips(speech, range(5, 25))
    names = sorted({clip["speaker"] for clip in clips})
    x = torch.nn.functional.pad(_voice_features(clips), (0, 1), value=1)
    y = torch.eye(len(names))[[names.index(clip["speaker"]) for clip in clips]]
    return names, torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ y)


def _measure(clips: list[dict[str, Any]], speech: Path) -> dict[str, Any]:
    tune(torch.device("cpu"), "float32")
    waves = [resample(clip["wave"] / (np.abs(clip["wave"]).max() + 1e-6), _RATE, SAMPLE_RATE) for clip in clips]
    truth = torch.tensor([WORDS.index(clip["transcript"]) for clip in clips])
    result: dict[str, Any] = {"clips": len(clips)}
    for name in _JUDGES:
        heard = Recogniser(name, torch.device("cpu")).log_likelihoods(waves, WORDS, is_whole=False).argmax(dim=1)
        result[f"{name} errors"] = int((heard != truth).sum())
    return result | {"right voice": right_voices(clips, speech)}


def right_voices(clips: list[dict[str, Any]], speech: Path) -> dict[str, float]:
    """The share of clips in which the classifier hears their `speaker`."""
    names, weights = _speaker_classifier(speech)
    guesses = (torch.nn.functional.pad(_voice_features(clips), (0, 1), value=1) @ weights).argmax(dim=1)
    is_right = np.array([names[guess] == clip["speaker"] for guess, clip in zip(guesses, clips, strict=True)])
    by_voice = {name: is_right[[clip["speaker"] == name for clip in clips]].mean() for name in names}
    return {name: round(float(share), 3) for name, share in ({"all": is_right.mean()} | by_voice).items()}


def clips_of_samples(folder: Path) -> list[dict[str, Any]]:
    return [one | {"wave": read_recording(Clip(folder / one["file_name"]), _RATE)} for one in read_samples(folder)[2]]


def judge(folder: Path, speech: Path) -> str:
    """Of a folder of samples. The result is kept there."""
    if not (folder / "judgement.json").exists():
        samples = clips_of_samples(folder)
        distinct = {
            "distinct": len({str(sample["codes"]) for sample in samples}),
            "distinct semantic sequences": len({str([frame[0] for frame in sample["codes"]]) for sample in samples}),
        }
        write_json(folder / "judgement.json", _measure(samples, speech) | distinct)
    return json.dumps(json.loads((folder / "judgement.json").read_text()))


def main() -> None:
    speech, codec = Path(sys.argv[1]), load_codec(Path(sys.argv[2]))
    assert codec
    clips = real_clips(speech, range(5))
    print("real clips:", json.dumps(_measure(clips, speech)), flush=True)
    round_trips = [clip | {"wave": codec.decode(codec.encode(clip["wave"]))} for clip in clips]
    print("codec round trips:", json.dumps(_measure(round_trips, speech)))


if __name__ == "__main__":
    main()

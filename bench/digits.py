"""The recipe of config/grpo_digits.py with each objective, judged by models that had no part in tuning.

$ python -m bench.digits SPEECH_FOLDER WORK_FOLDER METHODS SEEDS [flags for train_grpo.py]
$ python -m bench.digits SPEECH_FOLDER WORK_FOLDER pretrained,grpo,ipo,sigmoid,sft,shuffled 1,2,3 --kl_beta=0

SPEECH_FOLDER is the Free Spoken Digit Dataset with a metadata.csv (file_name, text, speaker). Finished stages are
kept, so the same command goes on, and all runs start from one pretrained model.
"""

import argparse
import csv
import itertools
import json
import os
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.common import run_script
from utils.audio.codec_table import load_codec
from utils.audio.recordings import Clip, read_recording, resample
from utils.data.samples import read_samples
from utils.files import write_json, write_jsonl
from utils.rewards.judge import SAMPLE_RATE
from utils.rewards.recogniser import Recogniser
from utils.train.hardware import tune

_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_JUDGES = ("openai/whisper-base", "facebook/wav2vec2-base-960h")
_RATE = 8000
# Chosen by the reward's own recogniser, not by the judges.
_JUDGED: dict[str, Any] = {"temperature": 0.85, "coarse_temperature": 0.15, "max_new_tokens": 30, "batch_size": 150}
_METHODS = {
    "grpo": ["--objective=grpo"],
    "ipo": ["--objective=ipo", "--pairs_per_prompt=None", "--dpo_beta=0.5"],
    "sigmoid": ["--objective=sigmoid", "--pairs_per_prompt=None", "--dpo_beta=2", "--logp_reduction=mean"],
    "sft": ["--objective=sft", "--pairs_per_prompt=2", "--learning_rate=3e-4"],
    "shuffled": ["--objective=grpo", "--reward=chance.py:score", "--asr_choices=None"],
}
# The control's reward: like shuffled scores of a recogniser, it has their spread and says nothing of a sample.
_CHANCE = "import random\n\ndef score(sample):\n    return -random.Random(str(sample['codes'])).expovariate(1)\n"


def _write_tables(speech: Path) -> None:
    """Takes 0 to 4 are the test set. Only the judges read a prompt's `transcript` and `speaker_audio`."""
    clips, prompts = [], []
    with (speech / "metadata.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            path, text = str(speech / row["file_name"]), f"{row['text']} {row['speaker']}"
            take = int(Path(path).stem.rsplit("_", 1)[1])
            if take >= 5:
                clips.append({"file_name": path, "text": text, "split": "val" if take == 5 else "train"})
            if take == 6:
                prompts.append(
                    {"prompt": text, "transcript": row["text"], "speaker": row["speaker"], "speaker_audio": path}
                )
    Path("digits").mkdir(exist_ok=True)
    write_jsonl(Path("digits/clips.jsonl"), clips)
    write_jsonl(Path("digits/prompts.jsonl"), prompts)


def _real_clips(speech: Path, takes: range) -> list[dict[str, Any]]:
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
    clips = _real_clips(speech, range(5, 25))
    names = sorted({clip["speaker"] for clip in clips})
    x = torch.nn.functional.pad(_voice_features(clips), (0, 1), value=1)
    y = torch.eye(len(names))[[names.index(clip["speaker"]) for clip in clips]]
    return names, torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ y)


def _measure(clips: list[dict[str, Any]], speech: Path) -> dict[str, Any]:
    tune(torch.device("cpu"), "float32")
    waves = [resample(clip["wave"] / (np.abs(clip["wave"]).max() + 1e-6), _RATE, SAMPLE_RATE) for clip in clips]
    truth = torch.tensor([_WORDS.index(clip["transcript"]) for clip in clips])
    result: dict[str, Any] = {"clips": len(clips)}
    for name in _JUDGES:
        heard = Recogniser(name, torch.device("cpu")).log_likelihoods(waves, _WORDS, is_whole=False).argmax(dim=1)
        result[f"{name} errors"] = int((heard != truth).sum())
    return result | {"right voice": _right_voices(clips, speech)}


def _right_voices(clips: list[dict[str, Any]], speech: Path) -> dict[str, float]:
    """The share of clips in which the classifier hears their `speaker`."""
    names, weights = _speaker_classifier(speech)
    guesses = (torch.nn.functional.pad(_voice_features(clips), (0, 1), value=1) @ weights).argmax(dim=1)
    is_right = np.array([names[guess] == clip["speaker"] for guess, clip in zip(guesses, clips, strict=True)])
    by_voice = {name: is_right[[clip["speaker"] == name for clip in clips]].mean() for name in names}
    return {name: round(float(share), 3) for name, share in ({"all": is_right.mean()} | by_voice).items()}


def _clips_of_samples(folder: Path) -> list[dict[str, Any]]:
    return [one | {"wave": read_recording(Clip(folder / one["file_name"]), _RATE)} for one in read_samples(folder)[2]]


def _judge(folder: Path, speech: Path) -> str:
    """Of a folder of samples. The result is kept there."""
    if not (folder / "judgement.json").exists():
        samples = _clips_of_samples(folder)
        distinct = {
            "distinct": len({str(sample["codes"]) for sample in samples}),
            "distinct semantic sequences": len({str([frame[0] for frame in sample["codes"]]) for sample in samples}),
        }
        write_json(folder / "judgement.json", _measure(samples, speech) | distinct)
    return json.dumps(json.loads((folder / "judgement.json").read_text()))


def _print_ceilings(speech: Path) -> None:
    clips, codec = _real_clips(speech, range(5)), load_codec(Path("out/digits/model"))
    assert codec
    print("real clips:", json.dumps(_measure(clips, speech)), flush=True)
    round_trips = [clip | {"wave": codec.decode(codec.encode(clip["wave"]))} for clip in clips]
    print("codec round trips:", json.dumps(_measure(round_trips, speech)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("methods")
    parser.add_argument("seeds")
    parser.add_argument("--judged", type=int, default=5, help="samples of each prompt")
    given, flags = parser.parse_known_args()
    speech = given.speech.resolve()
    given.work.mkdir(parents=True, exist_ok=True)
    os.chdir(given.work)
    if not Path("out/digits/model").exists():
        _write_tables(speech)
        run_script(
            "prepare_memmap.py", input="digits/clips.jsonl", out_dir="data/digits", tokenizer="bpe", augment_copies=3
        )
        run_script("train_pretrain.py", "config/pretrain_digits.py")
        _print_ceilings(speech)
    Path("chance.py").write_text(_CHANCE)
    for seed, method in itertools.product(given.seeds.split(","), given.methods.split(",")):
        run, started = Path("out/digits"), time.monotonic()
        if method != "pretrained":
            run = Path(f"out/{method}_{seed}")
            run_script("train_grpo.py", "config/grpo_digits.py", *_METHODS[method], *flags, seed=seed, out_dir=run)
        minutes = (time.monotonic() - started) / 60
        places: dict[str, Any] = {"prompts": "digits/prompts.jsonl", "out_dir": run / f"judged_{seed}"}
        run_script("sample.py", checkpoint=run, **places, **_JUDGED, num_samples=given.judged, seed=100 + int(seed))
        print(f"{method}, seed {seed}, {minutes:.1f} minutes: {_judge(places['out_dir'], speech)}", flush=True)


if __name__ == "__main__":
    main()

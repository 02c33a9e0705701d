"""A voice in use: how soon it sounds, and whether it takes on the voice of a speaker that it has never heard.

$ python -m bench.voice_use stream VOICE
$ python -m bench.voice_use speakers VOICE SPEAKERS
"""

import csv
import sys
import time
from pathlib import Path

import funcy
import numpy as np
import torch
import torch.nn.functional as F

from utils.audio.recordings import Clip, measure, read_recording, resample
from utils.gpt.generator import Generator, load
from utils.rewards.judge import SAMPLE_RATE
from utils.rewards.voices import speaker_embedder

_TEXT = (
    "The old lighthouse stood at the end of a narrow road, and nobody had climbed its stairs for 30 years. "
    "One morning a girl found the door open. She counted the steps as she went up, and there were 112 of them. "
    "At the top, the great lamp was still warm. Who had lit it? She never found out, but she came back every day."
)


def _stream(voice: Generator) -> None:
    assert voice.sample_rate
    start, pieces, waits = time.perf_counter(), list[np.ndarray](), []
    for piece in voice.stream(_TEXT):
        waits.append(time.perf_counter() - start)
        pieces.append(np.asarray(piece))
    due = waits[0] + np.cumsum([len(piece) for piece in pieces]) / voice.sample_rate
    error = np.abs(np.concatenate(pieces) - voice.generate(_TEXT)[0]["audio"]).max()
    print(f"first sound after {waits[0]:.2f} s; {due[-1] - waits[0]:.1f} s of speech in {waits[-1]:.2f} s")
    print(f"each later piece is at least {min(due[:-1] - waits[1:]):.2f} s early, and differs by {error:.1g} at most")


def _speakers(voice: Generator, folder: Path) -> None:
    """A speaker's longest clip is the reference, and the mean of the others is what the samples are compared with."""
    with (folder / "metadata.csv").open(newline="") as file:
        held_out = [row for row in csv.DictReader(file) if row["split"] != "train"]
    embed = speaker_embedder("resemblyzer", torch.device("cpu"))
    texts = [row["text"] for row in held_out if len(row["text"].split()) >= 5][:4]
    real, made = [], []
    for rows in funcy.group_by(lambda row: row["speaker"], held_out).values():
        *others, reference = sorted((measure(Clip(folder / row["file_name"])) for row in rows), key=lambda c: c.seconds)
        real.append(embed([read_recording(clip, SAMPLE_RATE) for clip in others]).mean(dim=0))
        samples = voice.generate(texts, reference_audio=reference.path)
        made.append(embed([resample(one["audio"], one["sample_rate"], SAMPLE_RATE) for one in samples]))
    similarity = torch.stack(made) @ F.normalize(torch.stack(real)).T  # (speakers, texts, speakers)
    own = similarity.diagonal(dim1=0, dim2=2).T
    others_mean = (similarity.sum(dim=2) - own) / (len(real) - 1)
    print(f"similarity to the reference's speaker {own.mean():.3f}, and to the others {others_mean.mean():.3f}")
    print(f"higher for {int((own > others_mean).sum())} of {own.numel()} samples")
    print(f"highest of all {len(real)} for {int((own == similarity.amax(dim=2)).sum())}")


if __name__ == "__main__":
    if sys.argv[1] == "stream":
        _stream(load(sys.argv[2]))
    else:
        _speakers(load(sys.argv[2]), Path(sys.argv[3]))

"""`make voice` on all of a corpus, on a part of it, or on its clips joined into long files with no text.

$ python -m bench.voice CORPUS WORK_FOLDER all|joined|MINUTES [flags for make_voice.py]

CORPUS has a metadata.csv with a split column, and each voice reads its val sentences. The second judge of naturalness
is DistillMOS, from 1 to 5: pip install --no-deps distillmos xls-r-sqa
"""

import csv
import itertools
import random
import sys
import time
from pathlib import Path
from types import ModuleType
from unittest import mock

import funcy
import numpy as np
import torch

from bench.common import run_script
from utils.audio.recordings import Clip, measure, read_recording, write_wav
from utils.errors import require
from utils.files import write_jsonl
from utils.gpt.generator import load

_RATE = 24_000
_N_FILES = 3
_PAUSE_SECONDS = 0.4
_JUDGES = "wer,cer,speaker,quality"
_ENGLISH_JUDGE = "wer:facebook/wav2vec2-base-960h"


def _input_of(rows: list[dict[str, str]], part: str, folder: Path) -> Path:
    train, val = funcy.lsplit(lambda row: row["split"] == "train", rows)
    train = random.Random(0).sample(train, len(train))
    if part == "joined":
        (folder / "long").mkdir(exist_ok=True)
        for i in range(_N_FILES):
            waves = [read_recording(Clip(Path(row["file_name"])), _RATE) for row in train[i::_N_FILES]]
            paused = [np.pad(wave, (0, round(_PAUSE_SECONDS * _RATE))) for wave in waves]
            write_wav(folder / f"long/{i}.wav", np.concatenate(paused), _RATE)
        return folder / "long"
    if part != "all":
        ends = itertools.accumulate(measure(Clip(Path(row["file_name"]))).seconds for row in train)
        train = [row for row, end in zip(train, ends, strict=True) if end <= 60 * float(part)]
    write_jsonl(folder / "clips.jsonl", train + val)
    return folder / "clips.jsonl"


@torch.no_grad()
def naturalness(folder: Path) -> float:
    with mock.patch.dict(sys.modules, torchaudio=ModuleType("torchaudio")):  # it imports that only to read files
        judge = require("distillmos", "This benchmark").ConvTransformerSQAModel().eval()
    waves = (torch.tensor(read_recording(Clip(path), 16_000)) for path in folder.glob("*.wav"))
    return float(np.mean([judge(wave[None]).item() for wave in waves]))


def streaming_speed(voice: Path, texts: list[str]) -> str:
    model = load(voice)
    model.generate(texts[0])  # builds the vocoder
    start = time.perf_counter()
    pieces = [(time.perf_counter() - start, len(piece) / _RATE) for piece in model.stream(" ".join(texts))]
    arrivals, lengths = np.array(pieces).T
    n_late = int((arrivals - arrivals[0] > lengths.cumsum() - lengths).sum())
    return f"first sound after {arrivals[0]:.2f} s, {lengths.sum() / arrivals[-1]:.1f} x playback, {n_late} pieces late"


def main() -> None:
    corpus, folder, part, flags = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3], sys.argv[4:]
    folder.mkdir(parents=True, exist_ok=True)
    with (corpus / "metadata.csv").open(newline="", encoding="utf-8") as file:
        rows = [row | {"file_name": str(corpus / row["file_name"])} for row in csv.DictReader(file)]
    run_script("make_voice.py", *flags, input=_input_of(rows, part, folder), out_dir=folder / "voice", max_judged=2)

    val = funcy.ldistinct((row for row in rows if row["split"] == "val"), key=lambda row: row["text"])
    voice = {"speaker_audio": str(folder / "voice/prompts/voice_0.wav")}
    write_jsonl(folder / "val.jsonl", ({"prompt": row["text"], "file_name": row["file_name"]} | voice for row in val))
    models = {"checkpoint": folder / "voice/tuned", "baseline": folder / "voice/pretrained"}
    judges = _JUDGES if any(flag.startswith("--language") for flag in flags) else f"{_JUDGES},{_ENGLISH_JUDGE}"
    run_script("evaluate.py", **models, prompts=folder / "val.jsonl", reward=judges, out_dir=folder / "judged")
    for source in ("checkpoint", "baseline", "codec_round_trips"):
        print(f"DistillMOS, {source}: {naturalness(folder / 'judged' / source):.2f}")
    print(streaming_speed(folder / "voice/tuned", [row["text"] for row in val[:10]]))


if __name__ == "__main__":
    main()

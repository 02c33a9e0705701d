"""Does a context reach the sound? A reference clip's voice on spoken digits, and an original's tune in its cover.

$ python -m bench.conditioning SPEECH_FOLDER WORK_FOLDER

SPEECH_FOLDER is the Free Spoken Digit Dataset. Takes 0 to 4, its test set, serve only as reference clips.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import soundfile

from bench.common import run_script
from bench.speech_judges import WORDS, clips_of_samples, real_clips, right_voices
from utils.audio.melodies import SAMPLE_RATE, SEMITONES_FROM_A4, play
from utils.files import write_jsonl


def _voices(speech: Path, work: Path) -> None:
    rows = [
        {"file_name": str(speech / clip["file_name"]), "text": clip["text"], "speaker": clip["speaker"]}
        for clip in real_clips(speech, range(5, 50))
    ]
    write_jsonl(work / "clips.jsonl", rows)
    splitting: dict[str, Any] = {"val_fraction": 0.03, "group_by": "file_name"}
    run_script("prepare_memmap.py", input=work / "clips.jsonl", out_dir=work / "clips", **splitting)
    run_script("train_pretrain.py", "config/pretrain_voices.py", data_dir=work / "clips", out_dir=work / "voices")
    rng, references = random.Random(0), real_clips(speech, range(5))
    prompts = [
        {
            "prompt": rng.choice([word for word in WORDS if word != clip["text"]]),
            "reference_audio": str(speech / clip["file_name"]),
            "speaker": clip["speaker"],
        }
        for clip in references
    ]
    write_jsonl(work / "prompts.jsonl", prompts)
    places: dict[str, Any] = {
        "checkpoint": work / "voices",
        "prompts": work / "prompts.jsonl",
        "out_dir": work / "samples",
    }
    run_script("sample.py", **places, temperature=0.7, batch_size=100, max_new_tokens=30)
    for name, clips in (("the real reference clips", references), ("samples", clips_of_samples(work / "samples"))):
        print(f"the classifier names the reference's speaker for {name}: {right_voices(clips, speech)}", flush=True)


def _covers(work: Path) -> None:
    """A cover is its original a fourth lower, in another timbre. No prompt names the notes."""
    rng, notes = random.Random(0), list(SEMITONES_FROM_A4)
    tunes = [[notes[number // 7**place % 7] for place in range(4)] for number in rng.sample(range(7**4), 700)]
    for i, tune in enumerate(tunes):
        soundfile.write(work / f"original_{i}.wav", play(tune, rng.random()), SAMPLE_RATE)
        soundfile.write(work / f"cover_{i}.wav", play(tune, rng.random(), semitones=-5), SAMPLE_RATE)
    for name, shift in (("right", 0), ("wrong", 1)):  # which original the held-out covers are given
        rows = []
        for i in range(len(tunes)):
            shared, original = (
                {"text": "", "split": "train" if i < 600 else "val"},
                i if i < 600 else 600 + (i + shift) % 100,
            )
            rows.append({"file_name": f"original_{i}.wav", **shared})
            rows.append({"file_name": f"cover_{i}.wav", "cover_of": f"original_{original}.wav", **shared})
        write_jsonl(work / "melodies.jsonl", rows)
        processor: dict[str, Any] = (
            {"like": work / "right"} if shift else {"coarse_n_codebooks": 1, "codebook_size": 64}
        )
        run_script("prepare_memmap.py", input=work / "melodies.jsonl", out_dir=work / name, **processor)
    shared_flags = ("config/pretrain_base.py", "--allow_cover=True", "--eval_iters=None", "--report=False")
    run_script(
        "train_pretrain.py", *shared_flags, data_dir=work / "right", out_dir=work / "covers", max_iters=400, n_layer=2
    )
    for name in ("right", "wrong"):
        start: dict[str, Any] = {"preload_checkpoint": work / "covers", "eval_only": True}
        run_script("train_pretrain.py", *shared_flags, data_dir=work / name, out_dir=work / f"eval_{name}", **start)
        loss = json.loads((work / f"eval_{name}" / "summary.json").read_text())["val/loss"]
        print(f"held-out loss, of originals and covers alike, with the {name} original: {loss:.3f}", flush=True)


def main() -> None:
    speech, work = (Path(path).resolve() for path in sys.argv[1:3])
    work.mkdir(parents=True, exist_ok=True)
    _covers(work)
    _voices(speech, work)


if __name__ == "__main__":
    main()

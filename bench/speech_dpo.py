"""Pretrain on spoken digits, then tune on pairs of real recordings, and report held-out reward accuracy.

$ python -m bench.speech_dpo SPEECH_FOLDER WORK_FOLDER [flags for train_dpo.py]

SPEECH_FOLDER is the Free Spoken Digit Dataset with a metadata.csv (file_name, text, speaker). In a pair, one
speaker says the prompt's word (chosen) and another word (rejected). Takes 0 to 4 are the data set's official test
set: they reach neither the codec nor any training. Takes 5 to 9 are the validation split of both stages.
"""

import csv
import json
import random
import sys
from pathlib import Path

from bench.common import run_script
from utils.files import write_jsonl


def _write_inputs(speech: Path, work: Path) -> None:
    with (speech / "metadata.csv").open(newline="") as file:
        clips = [row | {"file_name": str(speech / row["file_name"])} for row in csv.DictReader(file)]
    for clip in clips:
        take = int(Path(clip["file_name"]).stem.rsplit("_", 1)[1])
        clip["split"] = "test" if take < 5 else "val" if take < 10 else "train"
    rng, pairs = random.Random(0), []
    for clip in clips:
        others = [
            other["file_name"]
            for other in clips
            if (other["speaker"], other["split"]) == (clip["speaker"], clip["split"]) and other["text"] != clip["text"]
        ]
        sides = {"chosen_audio": clip["file_name"], "rejected_audio": rng.choice(others)}
        pairs.append({"prompt": clip["text"], **sides, "split": clip["split"]})
    for name, rows, left_out in (("clips", clips, "test"), ("pairs", pairs, "test"), ("test_pairs", pairs, "val")):
        kept = (row for row in rows if row["split"] != left_out)  # a trainer measures only what is called val
        write_jsonl(work / f"{name}.jsonl", (row | {"split": row["split"].replace("test", "val")} for row in kept))


def main() -> None:
    speech, work = (Path(path).resolve() for path in sys.argv[1:3])
    work.mkdir(parents=True, exist_ok=True)
    _write_inputs(speech, work)
    run_script("prepare_memmap.py", input=work / "clips.jsonl", out_dir=work / "clips")
    run_script("train_pretrain.py", "config/pretrain_speech.py", data_dir=work / "clips", out_dir=work / "pretrained")
    # Both folders have the same training rows, so the second run repeats the first, and only measures other pairs.
    for name in ("pairs", "test_pairs"):
        run_script("prepare_memmap.py", input=work / f"{name}.jsonl", out_dir=work / name, like=work / "pretrained")
        places = {"data_dir": work / name, "preload_checkpoint": work / "pretrained", "out_dir": work / f"dpo_{name}"}
        run_script("train_dpo.py", "config/dpo_speech.py", *sys.argv[3:], **places, eval_iters=None)
    for name, label in (("pairs", "validation"), ("test_pairs", "test")):
        accuracy = json.loads((work / f"dpo_{name}" / "summary.json").read_text())["val/reward_accuracy"]
        print(f"reward accuracy of the last model on the {label} pairs: {accuracy:.1%}")


if __name__ == "__main__":
    main()

"""What each part of the voice recipe is worth: short runs that differ from it in one thing.

$ python -m bench.voice_parts SENTENCES WORK_FOLDER VARIANTS [flags for train_pretrain.py]

They are judged on 48 sentences that are held out of the training split. Finished stages are kept.
"""

import csv
import json
import os
import random
import sys
from pathlib import Path
from typing import Any

from bench.common import command, read_metrics, run_script, timed
from utils.files import write_jsonl

_JUDGE = "wer:facebook/wav2vec2-base-960h"
_SAMPLING = {"temperature": 0.7, "coarse_temperature": 0.0, "max_new_tokens": 150}
_UNALIGNED = {"hears_itself": True, "semantic_shift_factor": 0}
# name -> what changes in preparing, and in pretraining
_VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "recipe": ({}, {}),
    "copies": ({"augment_copies": 2}, {}),
    "characters": ({"tokenizer": "char"}, {}),
    "residual": ({"parallel_codebooks": False}, {}),
    "unaligned": ({"align": False}, _UNALIGNED),
    "hears_itself": ({}, {"hears_itself": True}),
    "cold_start": ({}, {"start_from_codec": False}),
    "depth": ({}, {"depth_n_layer": 1}),
    "delay": ({}, {"hears_itself": True, "coarse_shift_factor": 1}),
    **{f"adamw_{rate}": ({}, {"optimizer": "adamw", "learning_rate": rate}) for rate in (2e-3, 4e-3, 8e-3)},
}


def write_tables(sentences: Path) -> None:
    with (sentences / "metadata.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "train"]
    held_out = set(random.Random(0).sample(sorted({row["sentence"] for row in rows}), 48))
    clips = [
        {
            "file_name": str(sentences / row["file_name"]),
            "text": row["text"],
            "split": "val" if row["sentence"] in held_out else "train",
        }
        for row in rows
    ]
    write_jsonl(Path("clips.jsonl"), clips)
    texts = dict.fromkeys(clip["text"] for clip in clips if clip["split"] == "val")
    write_jsonl(Path("dev.jsonl"), ({"prompt": text} for text in texts))


def main() -> None:
    sentences, work, names, *flags = sys.argv[1:]
    folder = Path(sentences).resolve()
    Path(work).mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    write_tables(folder)
    for name in names.split(","):
        preparing, pretraining = _VARIANTS[name]
        data, run = Path("data", name if preparing else "recipe"), Path("out", "".join([name, *flags]))
        if not (data / "manifest.json").exists():
            settings = {"augment_copies": 0, "skip_bad_rows": True, "vocoder": None} | preparing
            run_script("prepare_memmap.py", "config/prepare_voice.py", input="clips.jsonl", out_dir=data, **settings)
        line = command("train_pretrain.py", "config/pretrain_voice.py", data_dir=data, out_dir=run, **pretraining)
        seconds = timed([*line, "--report=False", *flags], Path()).seconds
        judging: dict[str, Any] = {"checkpoint": run, "prompts": "dev.jsonl", "reward": _JUDGE} | _SAMPLING
        judged = timed(command("evaluate.py", **judging), Path()).output
        errors = json.loads(judged)["speech"]["checkpoint"][_JUDGE]
        print(
            f"{name}: {seconds:.0f} s, loss {read_metrics(run)[-1]['val/loss']:.3f}, word errors {errors}", flush=True
        )


if __name__ == "__main__":
    main()

"""The recipe of docs/digits.md with each objective, judged by models that had no part in tuning.

$ python -m bench.digits SPEECH_FOLDER WORK_FOLDER METHODS SEEDS [flags for train_grpo.py]
$ python -m bench.digits SPEECH_FOLDER WORK_FOLDER pretrained,grpo,ipo,sigmoid,sft,shuffled 1,2,3 --kl_beta=0

SPEECH_FOLDER is the Free Spoken Digit Dataset with a metadata.csv (file_name, text, speaker). Finished stages are
kept, so the same command goes on, and all runs start from one pretrained model.
"""

import argparse
import csv
import itertools
import os
import time
from pathlib import Path
from typing import Any

from bench.common import run_script
from bench.speech_judges import judge
from utils.files import write_jsonl

# Chosen by the reward's own recogniser, not by the judges.
_JUDGED: dict[str, Any] = {"temperature": 0.85, "coarse_temperature": 0.15, "max_new_tokens": 30, "batch_size": 150}
_METHODS = {
    "grpo": ["--objective=grpo"],
    "ipo": ["--objective=ipo", "--pairs_per_prompt=None", "--dpo_beta=0.5"],
    "sigmoid": ["--objective=sigmoid", "--pairs_per_prompt=None", "--dpo_beta=2", "--logp_reduction=mean"],
    "sft": ["--objective=sft", "--pairs_per_prompt=2", "--learning_rate=3e-4"],
    "shuffled": ["--objective=grpo", f"--reward={Path(__file__).with_name('chance.py')}:score", "--asr_choices=None"],
}


def _write_tables(speech: Path) -> None:
    """As in docs/digits.md."""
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
    for seed, method in itertools.product(given.seeds.split(","), given.methods.split(",")):
        run, started = Path("out/digits"), time.monotonic()
        if method != "pretrained":
            run = Path(f"out/{method}_{seed}")
            run_script("train_grpo.py", "config/grpo_digits.py", *_METHODS[method], *flags, seed=seed, out_dir=run)
        minutes = (time.monotonic() - started) / 60
        places: dict[str, Any] = {"prompts": "digits/prompts.jsonl", "out_dir": run / f"judged_{seed}"}
        run_script("sample.py", checkpoint=run, **places, **_JUDGED, num_samples=given.judged, seed=100 + int(seed))
        print(f"{method}, seed {seed}, {minutes:.1f} minutes: {judge(places['out_dir'], speech)}", flush=True)


if __name__ == "__main__":
    main()

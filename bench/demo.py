"""The demo on one seed, beside its control: as many steps of plain SFT on the pairs' chosen sides.

$ python -m bench.demo WORK_FOLDER SEED
"""

import sys
from pathlib import Path

from bench.common import run_script
from utils.data.samples import read_samples
from utils.preference.comparison import side_by_side, written_change

_SAME_STEPS = ["--batch_size=16", "--max_iters=50", "--warmup_iters=5", "--learning_rate=3e-4", "--weight_decay=0"]


def main() -> None:
    work = Path(sys.argv[1]).resolve()
    seed = int(sys.argv[2])
    pairs = work / "data" / "pairs"
    start = work / "pretrained"
    run_script("prepare_memmap.py", out_dir=work / "data", seed=seed)
    quiet = [f"--seed={seed}", "--report=False"]
    run_script("train_pretrain.py", "config/pretrain_base.py", *quiet, data_dir=work / "data", out_dir=start)
    tuning = [*quiet, f"--data_dir={pairs}", f"--preload_checkpoint={start}"]
    run_script("train_dpo.py", "config/dpo_base.py", *tuning, out_dir=work / "ipo")
    run_script("train_pretrain.py", *_SAME_STEPS, *tuning, out_dir=work / "sft")
    judging = ["config/evaluate_base.py", f"--prompts={pairs}", f"--seed={seed}"]
    run_script("evaluate.py", *judging, checkpoint=work / "ipo", baseline=start, out_dir=work / "ipo_clips")
    run_script("evaluate.py", *judging, checkpoint=work / "sft", baseline=None, out_dir=work / "sft_clips")
    clips = {
        "pretrained": read_samples(work / "ipo_clips" / "baseline")[2],
        "ipo": read_samples(work / "ipo_clips" / "checkpoint")[2],
        "sft": read_samples(work / "sft_clips" / "checkpoint")[2],
    }
    for ours, theirs in (("ipo", "pretrained"), ("sft", "pretrained"), ("ipo", "sft")):
        result = side_by_side(clips[ours], clips[theirs])
        low, high = result["win_rate"]["interval"]
        print(
            f"seed {seed}, {ours} {result['mean_reward']:.1%} against {theirs} {result['baseline_mean_reward']:.1%}: "
            f"{written_change(result['difference'], '.1%')}, wins {result['win_rate']['value']:.1%} "
            f"({low:.1%} to {high:.1%})"
        )


if __name__ == "__main__":
    main()

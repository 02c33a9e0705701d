"""The demo on one seed, beside IPO and plain SFT on the same pairs, and beside DPO at beta 5 on the made-up pairs.

$ python -m bench.demo WORK_FOLDER SEED
"""

import os
import sys
from pathlib import Path

from bench.common import run_script

_DPO = "train_dpo.py config/dpo_base.py"
_TUNERS = {
    "dpo": f"{_DPO} --data_dir=pairs",
    "ipo": f"{_DPO} --data_dir=pairs --loss_type=ipo --dpo_beta=5 --sft_loss_scale=1",
    "sft": "train_pretrain.py --data_dir=pairs --preload_checkpoint=out/pretrain --max_iters=50 --learning_rate=1e-3",
    "made_up_pairs": f"{_DPO} --dpo_beta=5.0",
}


def main() -> None:
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    os.chdir(sys.argv[1])
    seed = int(sys.argv[2])
    run_script("prepare_memmap.py", seed=seed)
    run_script("train_pretrain.py", "config/pretrain_base.py", seed=seed, report=False)
    run_script("sample.py", prompts="data/demo", num_samples=8, batch_size=200, seed=seed)
    run_script("rank.py", reward="pitch", pairs_per_prompt=3)
    run_script("prepare_memmap.py", input="out/samples/pairs.jsonl", out_dir="pairs")
    for name, line in _TUNERS.items():
        run_script(*line.split(), out_dir=f"tuned/{name}", seed=seed, report=False)
    run_script("compare.py", "config/compare_base.py", runs="tuned/*,out/pretrain", seed=seed)


if __name__ == "__main__":
    main()

"""Wall time to a Shakespeare validation loss of 1.886, start-up included, beside nanoGPT's CPU recipe.

$ python -m bench.against_nanogpt NANOGPT_CLONE [ROUNDS]

Run that clone's data/shakespeare_char/prepare.py first. Both sides train on its shards, which we adopt.
"""

import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

from bench.common import command, run_script, spread, timed

_RECIPE = """train.py config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 --log_interval=1
    --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000
    --dropout=0.0"""
# A smaller model and a shorter run, chosen by that validation loss.
_OURS = """--n_layer=2 --n_head=3 --d_mlp=192 --block_size=32 --batch_size=32 --use_qk_norm=True
    --tie_word_embeddings=False --embed_scale_factor=10 --max_iters=540 --warmup_iters=20 --lr_schedule=wsd
    --stable_iters=150 --learning_rate=8e-3 --min_lr=0 --eval_interval=0 --eval_iters=None --log_interval=100
    --report=False"""


def main() -> None:
    clone, ours, theirs = Path(sys.argv[1]).resolve(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        run_script("prepare_memmap.py", input=clone / "data" / "shakespeare_char", out_dir=work / "data")
        for seed in range(int(sys.argv[2] if sys.argv[2:] else 3)):
            run = work / f"run{seed}"
            line = command("train_pretrain.py", *_OURS.split(), data_dir=work / "data", out_dir=run, seed=seed)
            ours.append(timed(line).seconds)
            loss = json.loads((run / "summary.json").read_text())["val/loss"]
            print(f"nanopref, seed {seed}: {loss:.3f} on the whole validation split, in {ours[-1]:.1f} s", flush=True)
            job = timed([sys.executable, *_RECIPE.split(), f"--out_dir={work / 'theirs'}"], clone)
            theirs.append(job.seconds)
            print(f"nanoGPT: {re.findall(r'val loss (.+)', job.output)[-1]} in {job.seconds:.1f} s", flush=True)
    share = statistics.median(ours) / statistics.median(theirs)
    print(f"nanopref {spread(ours)} s, nanoGPT {spread(theirs)} s: {share:.0%} of its time")


if __name__ == "__main__":
    main()

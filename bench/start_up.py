"""Time and private memory to the first DPO step, on a thousand pairs and on a million, each with its cache.

$ python -m bench.start_up WORK_FOLDER

The first call prepares the pairs and scores their reference, which takes minutes; later calls reuse them.
"""

import json
import random
import sys
from functools import partial
from pathlib import Path
from typing import Any

from bench.common import command, run_script, watch


def _write_pairs(path: Path, n: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for i in range(n):
            print(
                json.dumps({"prompt": f"{i}:", "chosen": f" {i + 1}", "rejected": f" -{rng.randrange(99)}"}), file=file
            )


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def main() -> None:
    work = Path(sys.argv[1])
    work.mkdir(parents=True, exist_ok=True)
    for n in (1_000, 1_000_000):
        data, run = work / f"data{n}", work / f"run{n}"
        settings: dict[str, Any] = {
            "data_dir": data,
            "preload_checkpoint": work / "model",
            "out_dir": run,
            "overwrite": True,
        }
        if not list(data.glob("*_cached_loss.json")):
            _write_pairs(work / "pairs.jsonl", n)
            run_script("prepare_memmap.py", input=work / "pairs.jsonl", out_dir=data, val_fraction=0.01)
            if not (work / "model").exists():
                run_script("train_pretrain.py", data_dir=data, out_dir=work / "model", n_layer=1, n_head=1, d_head=8)
            run_script("train_dpo.py", **settings, max_iters=1, eval_loss_batch_size=512)
        for case in ("with the binary copy", "from the JSON record alone"):
            for copy in data.glob("*_cached_loss.bin") if "JSON" in case else []:
                copy.unlink()
            log = run / "metrics.jsonl"
            log.unlink(missing_ok=True)
            seconds, memory = watch(command("train_dpo.py", **settings), "Anonymous", partial(_has_content, log))
            print(f"{n:,} pairs, {case}: first step after {seconds:.1f} s, {memory:.0f} MB private", flush=True)


if __name__ == "__main__":
    main()

"""How a step's cost changes with the number of rows, the rows in a step, and for logits, a row's length.

$ python -m bench.scaling TEXT.txt [ROUNDS]

Rows are pieces of TEXT of uneven length, as prompts and completions, for the default model of train_pretrain.py.
"""

import random
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from bench.common import command, read_metrics, run_script, spread, timed
from utils.files import write_jsonl

_CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "10,000 rows, 16 a step": (10_000, {"max_iters": 41, "log_interval": 10}),
    "100,000 rows, 16 a step": (100_000, {"max_iters": 41, "log_interval": 10}),
    "10,000 rows, 16 x 10 a step": (10_000, {"max_iters": 5, "log_interval": 1, "gradient_accumulation_steps": 10}),
    "10,000 rows, 160 a step": (10_000, {"max_iters": 5, "log_interval": 1, "batch_size": 160}),
}
_ALL_LOGITS: dict[str, Any] = {"dummy_data": True, "data_dir": "none", "text_codebook_size": 49_152, "batch_size": 1}
_ALL_LOGITS |= {"n_layer": 1, "n_head": 1, "d_head": 16, "max_iters": 1, "memory_check": False}


def main() -> None:
    text, rng = Path(sys.argv[1]).read_text(encoding="utf-8"), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        work, results = Path(scratch), defaultdict[str, list[dict[str, float]]](list)
        run: dict[str, Any] = {"out_dir": work / "run", "overwrite": True, "report": False}
        for n in (10_000, 100_000):
            starts = (rng.randrange(len(text) - 200) for _ in range(n))
            rows = ({"prompt": text[i : i + 20], "completion": text[i + 20 : i + rng.randint(40, 200)]} for i in starts)
            write_jsonl(work / "rows.jsonl", rows)
            run_script("prepare_memmap.py", input=work / "rows.jsonl", out_dir=work / str(n), val_fraction=0)
        for name, (n, settings) in list(_CASES.items()) * int(sys.argv[2] if sys.argv[2:] else 3):
            timed(command("train_pretrain.py", data_dir=work / str(n), **run, **settings))
            results[name] += read_metrics(work / "run")[1:]
        for name, logged in results.items():
            waiting = statistics.mean(row["data_wait_share"] for row in logged)
            cost = spread([1e6 / row["tokens_per_second"] for row in logged])
            print(f"{name}: {cost} microseconds a token, {waiting:.2%} waiting for data", flush=True)
        for length in (1024, 4096, 16_384):
            peak = timed(command("train_pretrain.py", block_size=length, **run, **_ALL_LOGITS)).peak_gb
            print(f"a row of {length:,}: peak {peak:.2f} GB; its logits would take {length * 49_152 * 4 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()

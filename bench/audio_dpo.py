"""13-stream DPO on the CPU, beside padded rows with full logits and a loss loop. Both have our malloc settings.

$ python -m bench.audio_dpo [ROUNDS]
"""

import multiprocessing
import sys
from collections import defaultdict

import torch

from bench.audio_steps import CPU_SIZE, measure
from bench.common import spread

_WAYS = ("eager", "padded to the block", "padded to the longest row")


def main() -> None:
    results = defaultdict[str, list[dict[str, float]]](list)
    for way in _WAYS * int(sys.argv[1] if sys.argv[1:] else 3):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:  # so that each has its own peak memory
            results[way].append(fresh.apply(measure, (CPU_SIZE, way, True, torch.device("cpu"), "float32", 3)))
    for way, runs in results.items():
        speed, memory = ([run[name] for run in runs] for name in ("tokens_per_second", "peak_memory_gb"))
        print(f"{way}: {spread(speed, 0)} tokens/s, {spread(memory, 2)} GB, last loss {runs[0]['last_loss']:.6f}")


if __name__ == "__main__":
    main()

"""DPO on SmolLM2-135M beside TRL: the first 24 HH pairs under 512 tokens, 4 pairs a step, on the CPU.

$ python -m bench.against_trl HH.jsonl [ROUNDS [float32 | bfloat16]]

Each run is a whole job in fresh processes. TRL gets our malloc settings and two splits of the step in the first round;
later rounds repeat only its fastest.
"""

import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import funcy
import torch

from bench.common import OUR_MALLOC, command, matmul_rate, read_metrics, spread, timed
from model import GPT
from utils.data.folder import open_data
from utils.data.selection import examples_of
from utils.files import write_jsonl
from utils.gpt.storage import open_model
from utils.layouts import layout_of
from utils.model_files import find_model
from utils.prepare.row_forms import split_implicit_prompt
from utils.text.tokenizer_files import load_tokenizer

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRL_SPLITS = (1, 2)  # pairs in a micro-batch; it pads each to its longest row, so larger ones are slower still
_Result = tuple[dict[str, float], list[float]]  # figures, and each step's loss


def _write_pairs(source: Path, path: Path, model: Path) -> None:
    tokenizer, pairs = load_tokenizer(model), list[dict[str, str]]()
    for row in map(json.loads, source.read_text(encoding="utf-8").splitlines()):
        if len(pairs) < 24 and all(len(tokenizer.encode_start(text)) < 512 for text in row.values()):
            prompt = split_implicit_prompt(*row.values())
            pairs.append({"prompt": prompt} | {side: text[len(prompt) :] for side, text in row.items()})
    write_jsonl(path, pairs)


def _ours(model: Path, pairs: Path, work: Path, dtype: str) -> _Result:
    """TRL makes no report and tries no largest batch, so neither do we. We do write a checkpoint besides the model."""
    as_in_trl: dict[str, Any] = {"chat": False, "val_fraction": 0}  # which takes strings as they are
    prepared = timed(command("prepare_memmap.py", input=pairs, like=model, out_dir=work / "data", **as_in_trl))
    flags = """--gradient_accumulation_steps=1 --shuffle_data=False --learning_rate=1e-6 --lr_schedule=constant
        --warmup_iters=0 --beta2=0.999 --log_interval=1 --report=False --memory_check=False""".split()  # noqa: SIM905
    places: dict[str, Any] = {"preload_checkpoint": model, "data_dir": work / "data", "out_dir": work / "run"}
    job = timed(command("train_dpo.py", "config/dpo_smollm.py", *flags, **places, dtype=dtype))

    rows, stored = read_metrics(work / "run"), open_model(model)
    examples = examples_of(
        open_data(work / "data", ""), "train", layout_of(stored.config, stored.processor), paired=True
    )
    with torch.device("meta"):
        shape = GPT(stored.config)
    flops = [shape.flops(examples.batch(step)) for step in funcy.chunks(4, range(len(examples)))]
    seconds = sum(needed / row["flops_per_second"] for needed, row in zip(flops, rows, strict=True))
    figures = {"steps, s": seconds, "whole job, s": prepared.seconds + job.seconds, "peak GB": job.peak_gb}
    figures["% of the matmul rate"] = 100 * sum(flops) / seconds / matmul_rate(dtype)
    return figures, [row["train/loss"] for row in rows]


def _theirs(per_batch: int, model: Path, pairs: Path, work: Path, dtype: str) -> _Result:
    arguments = map(str, (model, pairs, work, per_batch, dtype))
    job = timed([sys.executable, "-m", "bench.trl_job", *arguments], environment=OUR_MALLOC)
    result = json.loads(job.output.splitlines()[-1])
    return {"steps, s": result["seconds"], "whole job, s": job.seconds, "peak GB": job.peak_gb}, result["losses"]


def main() -> None:
    n_rounds = int(sys.argv[2]) if sys.argv[2:] else 3
    dtype = sys.argv[3] if sys.argv[3:] else "float32"
    model, results = find_model(_MODEL, "model"), defaultdict[str, list[dict[str, float]]](list)
    os.environ.pop("GOMP_SPINCOUNT", None)  # each side runs as it would by itself
    theirs = {f"TRL, micro-batches of {n}": partial(_theirs, n) for n in _TRL_SPLITS}
    for _ in range(n_rounds):
        for name, job in {"nanopref": partial(_ours), **theirs}.items():
            with tempfile.TemporaryDirectory() as scratch:
                pairs = Path(scratch) / "pairs.jsonl"
                _write_pairs(Path(sys.argv[1]), pairs, model)
                figures, losses = job(model, pairs, Path(scratch), dtype)
            results[name].append(figures)
            shown = ", ".join(f"{figure} {value:.2f}" for figure, value in figures.items())
            print(f"{name}: {shown}, last loss {losses[-1]:.4f}", flush=True)
        theirs = funcy.project(theirs, [min(theirs, key=lambda name: results[name][0]["steps, s"])])
    columns = {name: funcy.join_with(list, runs, strict=True) for name, runs in results.items()}
    for name, figures_by_name in columns.items():
        print(f"\n{name}")
        for figure, values in figures_by_name.items():
            ratio = statistics.median(values) / statistics.median(columns["nanopref"][figure])
            print(f"  {figure}: {spread(values, 2)}, {ratio:.2f} x ours")


if __name__ == "__main__":
    main()

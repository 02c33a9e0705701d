"""What the benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_TOPICS = ("rain", "bread", "the moon", "a bicycle", "salt", "an owl", "a library", "winter")
QUESTIONS = [form.format(topic) for topic in _TOPICS for form in ("What is {}?", "Describe {} in one sentence.")]
OUR_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}  # for a peer


def command(script: str, *arguments: str, ranks: int | None = None, **settings: Any) -> list[str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks else []
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return [sys.executable, *launcher, str(ROOT / script), *arguments, *flags]


def run_script(script: str, *arguments: str, **settings: Any) -> None:
    subprocess.run(command(script, *arguments, **settings), check=True)


class Timed(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


def timed(arguments: list[str], folder: Path = ROOT, environment: Mapping[str, str] = {}) -> Timed:
    start = time.perf_counter()
    with subprocess.Popen(
        arguments, cwd=folder, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True
    ) as job:
        assert job.stdout
        output, (_, job.returncode, usage) = job.stdout.read(), os.wait4(job.pid, 0)
    if job.returncode:
        raise RuntimeError(f"{arguments} failed:\n{output}")
    return Timed(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output)


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, with the lowest and the highest."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def read_metrics(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def fast_dtype() -> str:
    """Without instructions for it, bfloat16 is several times slower than float32."""
    from utils.train.hardware import has_fast_bfloat16  # only now, as it imports torch

    return "bfloat16" if has_fast_bfloat16() else "float32"


def matmul_rate(dtype: str = "float32") -> float:
    """FLOP/s of the best of several large products, by torch's default kernel or by oneDNN's on packed weights."""
    import torch  # only now: a parent's peak memory would count in its children's

    from utils.nn.frozen import FrozenLinear

    square, seconds = torch.randn(2048, 2048).to(getattr(torch, dtype)), []
    for multiply in (square.mm, FrozenLinear(square, None, square.device, square.dtype)) * 6:
        start = time.perf_counter()
        multiply(square)
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(seconds)

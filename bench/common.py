"""What the benchmarks share."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def command(script: str, *arguments: str, ranks: int | None = None, **settings: Any) -> list[str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks else []
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return [sys.executable, *launcher, str(ROOT / script), *arguments, *flags]


def run_script(script: str, *arguments: str, **settings: Any) -> None:
    subprocess.run(command(script, *arguments, **settings), check=True)


def tree_memory_mb(pid: int, field: str) -> float:
    """A field of /proc/PID/smaps_rollup, such as Pss or Anonymous, summed over a process and its descendants."""
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        children = [
            child for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
        ]
        own = int(rollup.split(f"\n{field}:")[1].split()[0]) / 1024
    except (OSError, IndexError):  # it has just ended
        return 0.0
    return own + sum(tree_memory_mb(int(child), field) for child in children)


def watch(arguments: list[str], field: str, until: Callable[[], bool] = lambda: False) -> tuple[float, float]:
    """Run a command to its end, or until a condition holds. Return its seconds and peak memory in MB."""
    start, peak = time.perf_counter(), 0.0
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not until():
            peak = max(peak, tree_memory_mb(process.pid, field))
            time.sleep(0.2)
        seconds = time.perf_counter() - start
        if process.poll():
            raise RuntimeError(f"{arguments} failed")
        process.kill()
    return seconds, peak

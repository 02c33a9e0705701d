"""What the benchmarks share."""

import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def command(script: str, *arguments: str, ranks: int | None = None, **settings: Any) -> list[str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks else []
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return [sys.executable, *launcher, str(ROOT / script), *arguments, *flags]


def run_script(script: str, *arguments: str, **settings: Any) -> None:
    subprocess.run(command(script, *arguments, **settings), check=True)

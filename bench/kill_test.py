"""SIGKILL a run at random moments, and check that it ends as an unbroken run does, byte for byte.

$ python -m bench.kill_test WORK_FOLDER N_KILLS N_RANKS train_dpo.py config/dpo_base.py --save_interval=2
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from bench.common import command, read_metrics


def kill_and_resume(script: str, flags: list[str], work: Path, n_kills: int, seed: int, n_ranks: int) -> list[str]:
    """Make the runs `work`/unbroken and `work`/killed, and return what the latter was doing at each kill."""
    rng, folder, cache = random.Random(seed), work / "killed", work / "killed_cache"
    has_cache = script == "train_dpo.py"

    def start(name: str) -> list[subprocess.Popen[bytes]]:
        arguments = command(script, *flags, *[f"--cache_dir={work / name}_cache"] * has_cache, out_dir=work / name)
        shared = {
            "WORLD_SIZE": str(n_ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(rng.randrange(20_000, 30_000)),
        }
        environments = [os.environ | shared | {"RANK": str(rank)} for rank in range(n_ranks)]
        return [subprocess.Popen(arguments, env=env, stdout=subprocess.DEVNULL) for env in environments]

    def finish(name: str) -> None:
        if any([process.wait() for process in start(name)]):  # noqa: C419 (wait for every one)
            raise RuntimeError(f"the {name} run failed")

    def phase(since_ns: int) -> str | None:
        """What the run has been seen to do since it was started."""
        signs = {"save": folder.glob("checkpoints/.iter_*"), "reference pass": cache.glob(".*.unfinished")}
        for name, paths in (signs | {"step": folder.glob("metrics.jsonl")}).items():
            try:
                if any(path.stat().st_mtime_ns > since_ns for path in paths):
                    return name
            except FileNotFoundError:  # renamed under our eyes
                return name
        return None

    finish("unbroken")
    kills: list[str] = []
    while len(kills) < n_kills:
        aim = ("reference pass" if has_cache else "step", "step", "save")[len(kills) % 3]
        if aim == "reference pass":
            shutil.rmtree(cache, ignore_errors=True)
        since_ns, ranks = time.time_ns(), start("killed")
        while phase(since_ns) != aim:
            if ranks[0].poll() is not None:
                raise RuntimeError(f"the run ended after {len(kills)} kills: raise max_iters")
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.2 if aim == "step" else 0.02))
        for process in ranks:
            process.send_signal(signal.SIGKILL)
        for process in ranks:
            process.wait()
        kills.append(phase(since_ns) or "start-up")
    finish("killed")
    return kills


def _losses(folder: Path) -> list[dict[str, float]]:
    return [
        {name: row[name] for name in row if name.startswith(("iter", "train/", "val/"))} for row in read_metrics(folder)
    ]


def main() -> None:
    work = Path(sys.argv[1])
    kills = kill_and_resume(sys.argv[4], sys.argv[5:], work, n_kills=int(sys.argv[2]), seed=0, n_ranks=int(sys.argv[3]))
    runs = (work / "killed", work / "unbroken")
    same_model = len({(run / "model" / "model.safetensors").read_bytes() for run in runs}) == 1
    same_metrics = _losses(runs[0]) == _losses(runs[1])
    print(f"kills: {dict(Counter(kills))}; same model bytes: {same_model}; same metrics: {same_metrics}")
    sys.exit(not (same_model and same_metrics))


if __name__ == "__main__":
    main()

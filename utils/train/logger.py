"""One row of metrics goes to the console, to metrics.jsonl, which is the record, and to wandb."""

import json
import math
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.files import append_lines, read_whole_lines, write_jsonl

_SHOWN = {
    "train/loss": "loss {:.4f}",
    "train/reward_accuracy": "accuracy {:.0%}",
    "train/clipped_share": "clipped {:.0%}",
    "val/loss": "val loss {:.4f}",
    "val/reward_accuracy": "val accuracy {:.1%}",
    "lr": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
}


class Logger:
    """Used by the main rank alone."""

    def __init__(self, path: Path, n_steps: int) -> None:
        self._path, self._n_steps = path, n_steps
        self._wandb: Any = None

    def start_wandb(self, project: str, name: str, folder: Path, run_id: str, settings: Mapping[str, Any]) -> None:
        import wandb  # takes a second, which runs without it needn't spend

        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._wandb = wandb.init(
                project=project, name=name, dir=folder, id=run_id, resume="allow", config=dict(settings)
            )
        except wandb.Error as error:
            raise UserError(f"wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
        # wandb drops rows whose own step isn't its highest, which a resumed run's may not be.
        self._wandb.define_metric("*", step_metric="iter")

    def rewind(self, step: int) -> None:
        """Forget rows from `step` on, since they will be logged again, and a last line that a kill cut short."""
        rows = map(json.loads, read_whole_lines(self._path))
        write_jsonl(self._path, (row for row in rows if row["iter"] < step))

    def log(self, row: dict[str, float], seconds_left: float | None = None) -> None:
        # On disk at once: a checkpoint must never be ahead of the record.
        append_lines(self._path, [{name: value if math.isfinite(value) else None for name, value in row.items()}])
        if self._wandb:
            self._wandb.log(row)
        shown = [form.format(row[name]) for name, form in _SHOWN.items() if name in row]
        left = [] if seconds_left is None else [f"{timedelta(seconds=round(seconds_left))} left"]
        print(" | ".join([f"iter {row['iter']}/{self._n_steps}", *shown, *left]), flush=True)

    def close(self, failed: bool) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=int(failed))

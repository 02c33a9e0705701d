"""How a recipe, such as make_voice.py, runs the other scripts in turn, and goes on after a stop."""

import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .errors import UserError, as_typed
from .files import fingerprint, is_ours, read_json, refuse_to_replace, write_json
from .model_files import has_finished

_HOME = Path(__file__).resolve().parents[1]


def run_script(script: str, arguments: list[str], **settings: Any) -> None:
    """Print the command, and run it. A trainer knows by itself where it stopped, or that it is complete."""
    flags = [f"--{name}={_as_flag(value)}" for name, value in settings.items() if value is not None]
    print(f"\n$ {as_typed(script, *arguments, *flags)}", flush=True)
    quiet = subprocess.DEVNULL if script == "evaluate.py" else None  # its table is enough, and goes to stderr
    with subprocess.Popen([sys.executable, _HOME / script, *arguments, *flags], stdout=quiet) as job:
        # The script decides what a signal means: a trainer saves, and the listening page writes its pairs.
        on_interrupt = signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends Ctrl-C to both
        on_terminate = signal.signal(signal.SIGTERM, lambda *_: job.terminate())
        status = job.wait()
        signal.signal(signal.SIGINT, on_interrupt)
        signal.signal(signal.SIGTERM, on_terminate)
    if status:
        raise SystemExit(max(status, 1))
    is_a_run = script.startswith("train_") and not settings.get("dry_run")
    if is_a_run and not has_finished(out := Path(settings["out_dir"])):
        raise SystemExit(f"The run in {out} has stopped. The same command goes on.")


def _as_flag(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{name}={item}" for name, item in value.items())
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def stage_key(sources: Any, arguments: list[str], **settings: Any) -> str:
    """It covers the user's own config files, and not the shipped ones, which an upgrade may change."""
    files = [path for path in map(Path, arguments) if path.is_file() and path.resolve().parent != _HOME / "config"]
    return fingerprint([sources, arguments, str(settings), [path.read_bytes().hex() for path in files]])


class Stages:
    """The record of the stages that would otherwise do their work again."""

    def __init__(self, record: Path, version: int, outputs: Iterable[Path]) -> None:
        """`outputs` are what the recipe itself writes, and may replace once its record is there."""
        if not is_ours(record):
            refuse_to_replace([record, *outputs])
            write_json(record, {"format": version})
        self._record = record
        self.keys = read_json(record, version)

    def once(self, name: str, key: str, result: Path, work: Callable[[], None], run_on_it: Path | None = None) -> None:
        """Do the work, unless its `result` is there and was made with this key. A trained run pins its data."""
        if self.keys.get(name) != key or not result.exists():
            if self.keys.get(name) and result.exists() and run_on_it and run_on_it.exists():
                raise UserError(
                    f"The input or the settings of {result.parent} have changed since {run_on_it} was trained on it. "
                    "Use a new out_dir."
                )
            self._note(name, None)
            work()
        self._note(name, key)

    def _note(self, name: str, key: str | None) -> None:
        self.keys[name] = key
        write_json(self._record, self.keys)

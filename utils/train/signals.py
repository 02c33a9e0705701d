"""Turn a signal into a request to stop at the end of the step."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_ECHO_SECONDS = 0.3  # a launcher passes on a Ctrl-C that the terminal has already sent


class Interrupted(SystemExit):
    """Exits with the shell's status for that signal, so that `a && b` and job dependencies don't go on."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


@contextmanager
def catch_stop_signals() -> Iterator[set[int]]:
    """Yield the set of signals received so far."""
    received: set[int] = set()
    first_ctrl_c = 0.0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first_ctrl_c
        is_repeat = number in received
        received.add(number)  # first, since another signal may interrupt this handler
        if number != signal.SIGINT:  # Slurm can send TERM twice, which must not abort the save
            return
        if not is_repeat:
            first_ctrl_c = time.monotonic()
            os.write(2, b"\nFinishing this step and saving. Press Ctrl-C again to quit at once.\n")
        elif time.monotonic() - first_ctrl_c > _ECHO_SECONDS * ("RANK" in os.environ):
            os._exit(128 + number)

    previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

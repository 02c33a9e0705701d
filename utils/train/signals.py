"""Turn a signal into a request to stop, which all ranks then heed together."""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from utils.train.ranks import Ranks

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_ECHO_SECONDS = 0.3  # a launcher passes on a Ctrl-C that the terminal has already sent


class Interrupted(SystemExit):
    """Exits with the shell's status for that signal, so that `a && b` and job dependencies don't go on."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


class _Abandoned(BaseException):
    """Not an Exception, which a user's own code might catch."""


class StopSignals:
    def __init__(self) -> None:
        self._received: set[int] = set()
        self._first_ctrl_c = 0.0
        self._may_abandon = False
        self._last_words: Callable[[int], None] | None = None

    @contextmanager
    def caught(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._handle) for number in _STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def unless_stopped(self, work: Callable[[], None]) -> None:
        """A signal breaks off this work, which may never end by itself. It mustn't talk to other ranks."""
        with suppress(_Abandoned):
            try:
                self._may_abandon = True
                if not self._received:
                    work()
            finally:
                self._may_abandon = False

    def exit_at_once(self, last_words: Callable[[int], None] | None) -> None:
        """From now on a signal calls `last_words` and ends the process, as does one that has come already."""
        self._last_words = last_words
        if last_words and self._received:
            self._exit(min(self._received))

    def requests(self) -> dict[str, bool]:
        """For each signal's name, whether this rank has had it."""
        return {number.name: number in self._received for number in _STOP_SIGNALS}

    def stop_if_among(self, requests: Collection[str]) -> None:
        if numbers := [number for number in _STOP_SIGNALS if number.name in requests]:
            raise Interrupted(numbers[0])

    def stop_if_asked(self, ranks: Ranks) -> None:
        """For long work outside a step. Every rank must call this together."""
        own = self.requests()
        counts = ranks.sum([float(has_had) for has_had in own.values()])
        self.stop_if_among([name for name, count in zip(own, counts, strict=True) if count])

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_repeat = number in self._received
        self._received.add(number)  # first, since another signal may interrupt this handler
        self._exit(number)
        if self._may_abandon:
            self._may_abandon = False
            raise _Abandoned
        if number != signal.SIGINT:  # Slurm can send TERM twice, which must not abort the save
            return
        if not is_repeat:
            self._first_ctrl_c = time.monotonic()
            os.write(2, b"\nFinishing this step and saving. Press Ctrl-C again to quit at once.\n")
        elif "RANK" not in os.environ or time.monotonic() - self._first_ctrl_c > _ECHO_SECONDS:
            os._exit(128 + number)

    def _exit(self, number: int) -> None:
        last_words, self._last_words = self._last_words, None
        if last_words:
            try:
                last_words(number)
            finally:
                os._exit(128 + number)

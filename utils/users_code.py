"""Call a function that the user names as file.py:function, and put its faults in their terms."""

import runpy
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from utils.errors import UserError

_T = TypeVar("_T")


def load_function(spec: str, duty: str, convert: Callable[[Any], _T]) -> Callable[[Any, str], _T]:
    """The result takes the function's argument, and words for the occasion. `duty` says what it has to do."""
    file, _, name = spec.rpartition(":")
    path = str(Path(file))
    if not Path(file).is_file():
        raise UserError(f"{spec} names no file and function. Write it as file.py:function.")

    def attempt(work: Callable[[], Any], occasion: str) -> Any:
        try:
            return work()
        except (Exception, SystemExit) as error:  # whose status could pass for our success
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
            place = f"{path}, line {lines[-1]}" if lines else path
            raise UserError(f"{place}: {error!r}, {occasion}. {duty}") from None

    function = attempt(lambda: runpy.run_path(path)[name], "on loading")
    return lambda argument, occasion: attempt(lambda: convert(function(argument)), occasion)

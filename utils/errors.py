"""What a user can put right: a mistake, a missing package, or a fault in their own function.

Each gives a short message and exit status 2, never a traceback.
"""

import errno
import importlib.util
import os
import runpy
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

_REMEDIES = {
    errno.ENOSPC: "Free some space, then run the same command again.",
    errno.EDQUOT: "Free some space, then run the same command again.",
    errno.EFBIG: "Raise the limit on file size, then run the same command again.",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EPERM: "Check its permissions, or choose another path.",
    errno.EROFS: "Choose a folder that you can write to.",
    errno.ENOENT: "Check the path.",
    errno.ENAMETOOLONG: "Check the path.",
    errno.ENOTDIR: "Part of that path is a file; choose another.",
    errno.EEXIST: "A file is in the way; choose another path.",
    errno.EISDIR: "Give a file, not a folder.",
}
_T = TypeVar("_T")


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


def as_typed(script: str, *arguments: str) -> str:
    """The command that runs a script: an installed package has no file of that name at hand."""
    is_clone = (Path(__file__).resolve().parents[1] / "pyproject.toml").exists()
    return shlex.join([*(["python", script] if is_clone else ["nanopref", script.removesuffix(".py")]), *arguments])


@contextmanager
def at(origin: object) -> Iterator[None]:
    """Put a place, such as a file and line, before the message of a mistake."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, UserError) else _explain(error)
        if message is None:
            raise
        sys.stderr.write(f"error: {message}\n")  # one write, so that ranks don't interleave
        raise SystemExit(2) from None


def _explain(error: BaseException) -> str | None:
    if not (isinstance(error, OSError) and error.errno in _REMEDIES):
        error = failed_write(error) or error
    if isinstance(error, OSError) and error.errno in _REMEDIES:
        place = error.filename or f"cannot write (temporary files go to {os.environ.get('TMPDIR', '/tmp')})"
        return f"{place}: {error.strerror}. {_REMEDIES[error.errno]}"
    return None


def failed_write(error: BaseException | None) -> OSError | None:
    """The lack of room behind an error. torch, tokenizers, safetensors and SQLite report it in classes of their own."""
    while error:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            is_sqlites = number == errno.ENOSPC and "database or disk is full" in str(error)
            if os.strerror(number) in str(error) or is_sqlites:
                return OSError(number, os.strerror(number), getattr(error, "filename", None))
        error = error.__context__
    return None


def require(package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        name = package.partition(".")[0].replace("PIL", "pillow")
        raise UserError(f"{purpose} needs the {name} package ({error}). Run: pip install {name}") from None


def package_folder(package: str, purpose: str) -> Path:
    """For the files that come with it. None of its code is run."""
    found = importlib.util.find_spec(package)
    if found is None or found.origin is None:
        raise UserError(f"{purpose} needs the files of the {package} package. Run: pip install --no-deps {package}")
    return Path(found.origin).parent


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

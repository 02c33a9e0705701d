"""Atomic writes, hashes, versioned JSON, which files are ours to replace, and a list in a scratch file."""

import hashlib
import json
import os
import pickle
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import funcy
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from .errors import UserError, failed_write

_T = TypeVar("_T")


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def publish(draft: Path, path: Path) -> None:
    """Flush a finished file or folder to disk, and rename it to `path`."""
    for written in (*draft.rglob("*"), draft):
        flush_to_disk(written)
    old = path.with_name(f".{path.name}.old")
    remove(old)
    if draft.is_dir() and path.exists():  # a rename can't replace a folder
        path.rename(old)
    draft.replace(path)
    flush_to_disk(path.parent)
    remove(old)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place to make a file or folder, which becomes `path` only if the block succeeds."""
    draft = draft_of(path)
    try:
        remove(draft)
        yield draft
        publish(draft, path)
    except UserError:
        raise
    except Exception as error:
        cause = error if isinstance(error, OSError) else failed_write(error)
        if cause is None:
            raise
        if cause.filename in (None, str(draft)):  # a failed write() names no file, and the user knows of no draft
            cause.filename = str(path)
        raise cause from None
    finally:
        with suppress(OSError):  # which would hide the cause
            remove(draft)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with atomic(path) as draft, draft.open("w") as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in rows)


@contextmanager
def sole_writer(folder: Path, active: bool = True) -> Iterator[None]:
    """Make a folder and lock it, if `active`. The system frees the lock when its holder dies."""
    with ExitStack() as held:
        if active:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(folder / ".lock").acquire(blocking=False))
            except Timeout:
                raise UserError(f"Another run is writing to {folder}. Wait for it, or use a new out_dir.") from None
        yield


def is_ours(record: Path, key: str = "format") -> bool:
    """Whether `record` is versioned JSON of ours, with this key. Each folder of ours has one, to vouch for the rest."""
    if not record.is_file():
        return False
    with record.open("rb") as file, suppress(ValueError):
        value = json.loads(file.readline() if record.suffix == ".jsonl" else file.read())
        return isinstance(value, dict) and isinstance(value.get("format"), int) and key in value
    return False


def refuse_to_replace(paths: Iterable[Path], setting: str = "out_dir") -> None:
    """For paths that no record vouches for."""
    if path := next(filter(Path.exists, paths), None):
        raise UserError(f"{path} is in the way. It isn't this script's, or it is damaged. Choose another {setting}.")


def read_json(path: Path, newest_format: int | None = None) -> dict[str, Any]:
    """Read a JSON object. Given `newest_format`, it must be one of ours, and not from a later release."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or make it again.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Restore it, or make it again.")
    if newest_format is not None:
        check_format(path, value.get("format"), newest_format)
    return value


def checked(kind: type[_T], value: Any, path: Path, remedy: str = "Restore it from a copy.") -> _T:
    """What was read from `path`, as a `kind`. No field may be missing, unknown or of another type."""
    try:
        return TypeAdapter(kind).validate_json(json.dumps(value, default=str), strict=True, extra="forbid")
    except ValidationError as error:
        places = funcy.group_values((fault["msg"], ".".join(map(str, fault["loc"]))) for fault in error.errors())
        faults = [f"{', '.join(names[:10])}: {fault.lower()}" for fault, names in places.items()]
        raise UserError(f"{path} has wrong fields ({'; '.join(faults)}). {remedy}") from None


def check_format(path: Path, version: Any, newest: int) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} has no format version, so nanopref didn't write it. Check the path.")
    if version > newest:
        raise UserError(f"{path} has format {version}, and this release reads up to {newest}. Upgrade nanopref.")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def require_space(folder: Path, n_bytes: int, setting: str) -> None:
    free = shutil.disk_usage(folder).free
    if n_bytes > free:
        raise UserError(
            f"{folder} has {free / 1e6:,.1f} MB free, and the copy needs {n_bytes / 1e6:,.1f} MB. "
            f"Free some space, or point {setting} at a larger disk."
        )


class Spool(Sequence[Any]):
    """A list in a scratch file, for rows that would take too much memory as Python's objects."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array("q")
        for item in items:
            self.add(item)

    def add(self, item: Any) -> int:
        """Return its place."""
        self._starts.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(item, self._file)
        return len(self) - 1

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[one] for one in range(len(self))[place]]
        self._file.seek(self._starts[place])
        return pickle.load(self._file)

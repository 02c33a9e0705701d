"""Atomic writes, hashes and versioned JSON."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from utils.errors import UserError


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
    remove(draft)
    try:
        yield draft
        publish(draft, path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a failed write() doesn't name its file
        raise
    finally:
        remove(draft)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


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

"""A data folder: its manifest, how it is opened and checked, and how a new one takes an old one's place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from utils.data.coding import Coding
from utils.data.shards import SUFFIXES, Split, token_files
from utils.errors import UserError
from utils.files import fingerprint, flush_to_disk, hash_file, read_json, remove, write_json

_FORMAT = 1
_MANIFEST = "manifest.json"
_STAMPS = ".stamps.json"  # size, time and hash of each shard; apart, so that equal data has an equal manifest


@dataclass(frozen=True)
class Data:
    path: Path
    kind: str  # "corpus" (text, read in windows), "rows" or "pairs"
    streams: dict[str, int]  # the fields of `Streams`
    coding: Coding
    splits: dict[str, Split]
    fingerprint: str  # of all that a model reads


def is_data_folder(path: Path, whole: bool = False) -> bool:
    return (path / _MANIFEST).is_file() and not (whole and read_json(path / _MANIFEST).get("unfinished"))


def hash_shards(path: Path) -> str:
    """Check a folder's shards and return their fingerprint. Only files whose size or time changed are read."""
    manifest = _read_manifest(path)
    known = read_json(path / _STAMPS).get("files", {}) if (path / _STAMPS).exists() else {}
    stamps = {}
    for name in (name for split in SUFFIXES for name in token_files(split)):
        file, recorded = path / name, manifest["files"][name]
        if not file.exists() or file.stat().st_size != recorded["size"]:
            raise UserError(f"{file} is missing or isn't {recorded['size']:,} bytes long. Copy or prepare it again.")
        stamps[name] = known[name] if known.get(name, [])[:2] == _stamp(file) else [*_stamp(file), hash_file(file)]
        if stamps[name][2] != recorded["sha256"]:
            print(f"warning: {file} has changed since it was prepared; it counts as new data", flush=True)
    if stamps != known:
        with suppress(OSError):  # only saves time: a read-only folder is hashed again
            write_json(path / _STAMPS, {"format": _FORMAT, "files": stamps})
    return fingerprint([manifest["kind"], manifest["streams"], [stamp[2] for stamp in stamps.values()]])


def open_data(path: Path, shard_fingerprint: str) -> Data:
    manifest = _read_manifest(path)
    streams = manifest["streams"]
    width = max(1, streams.get("semantic_n_codebooks", 0) + streams.get("coarse_n_codebooks", 0))
    splits = {name: Split.open(path, name, width, manifest["dtype"], manifest["prompt_dtype"]) for name in SUFFIXES}
    coding = Coding.load(path)
    if coding.tokenizer is None:
        raise UserError(f"{path / 'tokenizer.json'} is missing. Copy or prepare the folder again.")
    return Data(path, manifest["kind"], streams, coding, splits, shard_fingerprint)


@contextmanager
def new_data_folder(path: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yield a draft folder to fill. Its files then replace those of the data at `path`, and no others.

    The caller may add to `manifest` until the block ends.
    """
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    draft = path / ".partial"
    try:
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is preparing {path}. Wait for it, or choose another out_dir.") from None
    with lock:
        remove(draft)
        draft.mkdir()
        try:
            _require_ours(path, [name for split in SUFFIXES for name in token_files(split)] + ["tokenizer.json"])
            yield draft
            _move_in(draft, path, manifest)
        finally:
            remove(path if is_new and not is_data_folder(path) else draft)


def _require_ours(path: Path, names: list[str]) -> set[str]:
    """Refuse to replace a file that no manifest of ours lists, and return those that one does."""
    ours = set(read_json(path / _MANIFEST, _FORMAT).get("files", ())) if is_data_folder(path) else set()
    for name in names:
        if name not in ours and (path / name).exists():
            raise UserError(f"{path / name} would be replaced, and is not prepared data. Choose another out_dir.")
    return {name for name in ours if Path(name).name == name}


def _move_in(draft: Path, path: Path, manifest: dict[str, Any]) -> None:
    names = sorted(os.listdir(draft))
    old = _require_ours(path, names)
    files = {name: {"size": (draft / name).stat().st_size, "sha256": hash_file(draft / name)} for name in names}
    stamps = {name: [*_stamp(draft / name), files[name]["sha256"]] for s in SUFFIXES for name in token_files(s)}
    for name in names:
        flush_to_disk(draft / name)
    write_json(path / _MANIFEST, {"format": _FORMAT, "unfinished": True, "files": sorted(old | set(names))})
    for name in old - set(names):
        (path / name).unlink(missing_ok=True)
    for name in names:
        (draft / name).replace(path / name)
    write_json(path / _STAMPS, {"format": _FORMAT, "files": stamps})
    write_json(path / _MANIFEST, {"format": _FORMAT, **manifest, "files": files})


def _read_manifest(path: Path) -> dict[str, Any]:
    if not is_data_folder(path):
        raise UserError(
            f"There is no prepared data in {path}. Make it with: python prepare_memmap.py --input=YOUR_DATA "
            f"--out_dir={path} (or, for the demo, with no arguments)."
        )
    manifest = read_json(path / _MANIFEST, _FORMAT)
    if not manifest.keys() >= {"kind", "streams", "dtype", "prompt_dtype", "files"}:
        raise UserError(f"The preparation of {path} didn't finish. Run prepare_memmap.py again.")
    return manifest


def _stamp(file: Path) -> list[int]:
    return [file.stat().st_size, file.stat().st_mtime_ns]

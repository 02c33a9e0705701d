"""Rows that were read once from a user's files, and are then reached through a memory map and an index.

It is a cache: the files' sizes and times tell when it is stale, and it is then made again.
"""

import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from ..errors import UserError
from ..files import atomic, fingerprint, hash_file, read_json, write_json
from .shards import map_file

_FORMAT = 1  # part of the folder's name, so a release that changes it makes its own
DEFAULT_CACHE = "data/cache"


class Entry(NamedTuple):
    row: dict[str, Any] | None  # None: only its files are to be watched
    figures: Sequence[int] = ()  # the index's columns
    files: Sequence[Path] = ()  # further files that it was made from


@dataclass(frozen=True)
class RowStore:
    index: np.ndarray  # a record for each row: start, stop, and the figures by name
    notes: dict[str, Any]  # what the reader found out about the whole
    fingerprint: str  # of the rows
    _text: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> dict[str, Any]:
        return json.loads(self._text[self.index["start"][i] : self.index["stop"][i]].tobytes())


Reader = Callable[[dict[str, Any]], Iterable[Entry]]  # fills the notes that it is given


def open_store(
    cache: Path | None, files: Sequence[Path], depends_on: Any, columns: list[str], read: Reader
) -> RowStore:
    """With no `cache`, nothing stays on disk."""
    if cache is None:
        with tempfile.TemporaryDirectory() as scratch:  # a mapped file outlives its name
            return open_store(Path(scratch), files, depends_on, columns, read)
    places = [str(file.parent.resolve() / file.name) for file in files]  # a link's rows name files beside the link
    folder = cache / f"rows_v{_FORMAT}_{fingerprint([places, depends_on, columns])}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = FileLock(cache / f".{folder.name}.lock").acquire()  # one process reads, and the others wait
    except OSError as error:
        raise UserError(f"Can't write the rows' index in {cache}: {error.strerror}. Set cache_dir.") from None
    with lock:
        if not _is_fresh(folder):
            with atomic(folder) as draft:
                draft.mkdir()
                _write(draft, files, read)
        manifest, layout = read_json(folder / "manifest.json"), [(name, "<i8") for name in ("start", "stop", *columns)]
        index, text = map_file(folder / "index.bin", np.dtype(layout)), map_file(folder / "rows.jsonl", np.uint8)
        return RowStore(index, manifest["notes"], manifest["fingerprint"], text)


def _stamp(path: Path) -> str:
    stat = path.stat() if path.exists() else None
    return json.dumps([str(path.absolute()), stat and [stat.st_size, stat.st_mtime_ns]]) + "\n"


def _is_fresh(folder: Path) -> bool:
    try:
        sizes = read_json(folder / "manifest.json")["sizes"]
        with (folder / "sources.jsonl").open() as stamps:
            is_whole = all((folder / name).stat().st_size == size for name, size in sizes.items())
            return is_whole and all(_stamp(Path(json.loads(line)[0])) == line for line in stamps)
    except (UserError, FileNotFoundError):
        return False


def _write(folder: Path, files: Sequence[Path], read: Reader) -> None:
    notes: dict[str, Any] = {}
    with (
        (folder / "rows.jsonl").open("wb") as rows,
        (folder / "index.bin").open("wb") as index,
        (folder / "sources.jsonl").open("w") as stamps,
    ):
        stamps.writelines(map(_stamp, files))
        for entry in read(notes):
            stamps.writelines(map(_stamp, entry.files))
            if entry.row is not None:
                start = rows.tell()
                rows.write(json.dumps(entry.row).encode() + b"\n")
                index.write(np.array([start, rows.tell(), *entry.figures], "<i8").tobytes())
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    content = fingerprint([hash_file(folder / "rows.jsonl"), hash_file(folder / "index.bin")])
    write_json(folder / "manifest.json", {"format": _FORMAT, "notes": notes, "fingerprint": content, "sizes": sizes})

"""Recordings inside tar, Parquet and Arrow files. Nothing is unpacked: a clip only says where its bytes lie."""

import gzip
import io
import json
import os
import tarfile
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import funcy
import numpy as np
import soundfile

from ..audio.recordings import AUDIO_SUFFIXES, Clip
from ..data.tables import columnar_rows
from ..errors import UserError
from ..text.reading import Fields, field_name
from .report import Report

_NAMED_PARTS = ("prompt", "chosen", "rejected", "completion", "original")  # as in 0001.chosen.wav
_OTHER_MEMBERS = "passed over {n} files of other kinds in tar files (the first: {first})"
_UNUSED_TEXTS = "passed over {n} samples in tar files that have no recording (the first: {first})"


class TarMember(NamedTuple):
    name: str
    offset: int
    size: int
    text: bytes | None  # its content, if that is text or JSON

    def read(self, container: Path) -> bytes:
        file = _open_tar(container, _reader(container))
        file.seek(self.offset)
        return file.read(self.size)


class _Cell(NamedTuple):
    name: str
    column: str
    row: int

    def read(self, container: Path) -> bytes:
        cell = _open_column(container, self.column, _reader(container)).at(self.row)
        if isinstance(cell, bytes):
            return cell
        if "array" not in cell:
            return cell["bytes"]
        content = io.BytesIO()
        soundfile.write(content, np.array(cell["array"], np.float32), cell["sampling_rate"], "FLOAT", format="WAV")
        return content.getvalue()


class _Column:
    """Goes on from the row that it read last, since a row group may be too large to hold, or to read for each row."""

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._name = name
        self._rows: Iterator[tuple[int, Fields]] = iter(())
        self._row = -1
        self._cell: Any = None

    def at(self, row: int) -> Any:
        if not 0 <= self._row <= row:
            self._rows = columnar_rows(self._path, self._name, skips=lambda stop: stop <= self._wanted)
            self._row = -1
        self._wanted = row
        while self._row < row:
            self._row, fields = next(self._rows)
            (self._cell,) = fields.values()
        return self._cell


def with_clips(fields: Fields, table: Path, row: int) -> Fields:
    """Of a Parquet or Arrow row: each cell that holds a file, or a wave, becomes a clip."""

    def clip_or_value(column: str, cell: Any) -> Any:
        if isinstance(cell, bytes):
            return Clip(table, member=_Cell(f"{column}_{row + 1}", column, row))
        if isinstance(cell, dict) and (cell.get("bytes") is not None or cell.keys() >= {"array", "sampling_rate"}):
            name = cell.get("path") if "bytes" in cell else None
            return Clip(table, member=_Cell(name or f"{column}_{row + 1}", column, row))
        return cell

    return {column: clip_or_value(column, cell) for column, cell in fields.items()}


def read_tar(path: Path, encoding: str | None, report: Report) -> Iterator[tuple[str, Fields | UserError]]:
    """The samples of a WebDataset shard, as rows."""
    samples: dict[str, list[TarMember]] = {}
    for key, members in tar_samples(path).items():
        if any(member.name.lower().endswith(".trans.txt") for member in members):
            raise UserError(f"{path} is a packed corpus, and no WebDataset shard. Unpack it, and give its folder.")
        used, others = funcy.lsplit(lambda one: one.name.lower().endswith((".txt", ".json", *AUDIO_SUFFIXES)), members)
        report.remark(_OTHER_MEMBERS, f"{others[0].name} in {path}" if others else "", len(others))
        samples |= {key: used} if used else {}
    with_sound = {key for key, members in samples.items() if any(member.text is None for member in members)}
    for key, members in samples.items():
        if with_sound and key not in with_sound:
            report.remark(_UNUSED_TEXTS, f"{key} in {path}")
        else:
            yield f"{path}, sample {key}", sample_fields(path, members, encoding)


def tar_samples(path: Path) -> dict[str, list[TarMember]]:
    """As WebDataset has it, the files of a sample share their name up to its first dot."""
    samples = defaultdict(list)
    try:
        with _opened(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                if (member.islnk() or member.issym()) and name.suffix:
                    raise UserError(f"{member.name} in {path} is a link. Pack it with tar -h --hard-dereference.")
                if member.isfile() and not name.name.startswith("."):
                    is_text = name.suffix.lower() in (".txt", ".json")
                    text = archive.extractfile(member).read() if is_text else None  # type: ignore[union-attr]
                    key = str(name.with_name(name.name.partition(".")[0]))
                    samples[key].append(TarMember(member.name, member.offset_data, member.size, text))
            # tarfile takes a missing or damaged header for the end. The true end is empty blocks.
            is_whole = file.tell() >= archive.offset + tarfile.BLOCKSIZE and not any(file.read(tarfile.RECORDSIZE))
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error):
        is_whole = False
    if not is_whole:
        raise UserError(f"{path} is not a whole tar file. Copy it again.")
    return samples


def sample_fields(path: Path, members: list[TarMember], encoding: str | None) -> Fields | UserError:
    described: Fields = {}
    own: Fields = {}
    for member in members:
        ending = PurePosixPath(member.name).name.partition(".")[2].lower()
        part: Any = Clip(path, member=member) if member.text is None else member.text
        label = ending.rpartition(".")[0]
        is_named = label in _NAMED_PARTS
        if isinstance(part, Clip):
            name = f"{label}_audio" if is_named else "audio"
        else:
            name = label if is_named else "text"
            try:
                part = part.decode(encoding or "utf-8-sig").replace("\r\n", "\n").strip()
                if ending.endswith("json"):
                    described |= {field_name(key): value for key, value in json.loads(part).items()}
                    continue
            except (ValueError, AttributeError) as error:
                return UserError(f"its .{ending} file should be UTF-8 text, or a JSON object ({error}). Correct it.")
        if name in own:
            return UserError(f"it has several files that could be its {name}. Give each sample a name with no dot.")
        own[name] = part
    return described | own


def _opened(path: Path) -> IO[bytes]:
    opener: Any = gzip.open if path.suffix.lower() in (".gz", ".tgz") else open
    return opener(path, "rb")


def _reader(path: Path) -> object:
    """No two workers may share an open file's position, and none may read a file that has been replaced."""
    return os.getpid(), threading.get_ident(), path.stat().st_ino, path.stat().st_mtime_ns


@lru_cache(64)
def _open_tar(path: Path, reader: object) -> IO[bytes]:
    return _opened(path)


@lru_cache(64)
def _open_column(path: Path, column: str, reader: object) -> _Column:
    return _Column(path, column)

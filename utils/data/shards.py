"""One split's files: the writer, and the memory-mapped reader. docs/formats.md describes the format."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..resuming import progress_bar
from .batch import StoredRow

SUFFIXES = {"train": "tr", "val": "val"}
_COLUMNS = ("number", "dataset", "start", "length", "prompt_start", "prompt_length", "span_start", "n_spans")
INDEX = np.dtype([(column, "<i8") for column in _COLUMNS])
_SPAN = np.dtype("<i8")
_BLOCK, _READ = 1 << 26, 1 << 20
_META_ENCODER = json.JSONEncoder(default=str)  # Parquet has dates and decimals


def id_dtype(vocabulary_size: int) -> str:
    return "<u2" if vocabulary_size <= 1 << 16 else "<u4"


def file_names(split: str) -> dict[str, str]:
    """The files that decide what a model reads."""
    s = SUFFIXES[split]
    return {
        "data": f"data_{s}.bin",
        "index": f"index_{s}.bin",
        "prompts": f"index_{s}_prompts.bin",
        "spans": f"index_{s}_spans.bin",
    }


def checksum(path: Path, workers: int | None = None, visit: Callable[[int, int], None] | None = None) -> str:
    """SHA-256 of the SHA-256s of a file's blocks, so that cores can share it. `visit` gets each block's bounds."""
    size = path.stat().st_size

    def digest(start: int) -> bytes:
        running = hashlib.sha256()
        with path.open("rb") as file:
            file.seek(start)
            for done in range(0, _BLOCK, _READ):
                running.update(file.read(min(_READ, _BLOCK - done)))
        if visit:
            visit(start, min(start + _BLOCK, size))
        return running.digest()

    starts = range(0, size, _BLOCK)
    with ThreadPoolExecutor(workers or os.cpu_count()) as pool:
        digests = progress_bar(pool.map(digest, starts), f"reading {path.name}", "blocks of 64 MiB", total=len(starts))
        return hashlib.sha256(b"".join(digests)).hexdigest()


@dataclass(frozen=True)
class Split:
    name: str
    index: np.ndarray
    frames: np.ndarray
    prompts: np.ndarray
    spans: np.ndarray

    @classmethod
    def open(cls, name: str, files: dict[str, Path], n_streams: int, dtype: str, prompt_dtype: str) -> "Split":
        frames = map_file(files["data"], dtype).reshape(-1, n_streams)
        spans = map_file(files["spans"], _SPAN).reshape(-1, 2)
        return cls(name, map_file(files["index"], INDEX), frames, map_file(files["prompts"], prompt_dtype), spans)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> StoredRow:
        number, _, start, length, prompt_start, prompt_length, span_start, n_spans = self.index[i].item()
        return StoredRow(
            number,
            self.frames[start : start + length],
            self.prompts[prompt_start : prompt_start + prompt_length],
            self.spans[span_start : span_start + n_spans],
        )


class SplitWriter(ExitStack):
    """A row is written by any number of calls to `extend`, then one to `end_row`."""

    def __init__(self, folder: Path, name: str, dtype: str, prompt_dtype: str) -> None:
        super().__init__()
        names = file_names(name) | {"metas": f"metas_{SUFFIXES[name]}.jsonl"}
        self._files = {part: self.enter_context((folder / file).open("wb")) for part, file in names.items()}
        self._dtype, self._prompt_dtype = dtype, prompt_dtype
        self.n_rows = self.n_frames = self.row_length = self._n_prompt_ids = self._n_spans = 0

    def extend(self, frames: np.ndarray) -> None:
        self._files["data"].write(_narrow(frames, self._dtype))
        self.row_length += len(frames)

    def end_row(
        self, meta: dict[str, Any], prompt: Any, spans: Any, dataset: int = 0, number: int | None = None
    ) -> None:
        number = self.n_rows if number is None else number
        entry = (
            number,
            dataset,
            self.n_frames,
            self.row_length,
            self._n_prompt_ids,
            len(prompt),
            self._n_spans,
            len(spans),
        )
        self._files["index"].write(np.array(entry, "<i8").tobytes())
        self._files["prompts"].write(_narrow(np.asarray(prompt), self._prompt_dtype))
        self._files["spans"].write(np.asarray(spans, _SPAN).tobytes())
        self._files["metas"].write(_META_ENCODER.encode(meta).encode() + b"\n")
        self.n_rows += 1
        self.n_frames += self.row_length
        self._n_prompt_ids += len(prompt)
        self._n_spans += len(spans)
        self.row_length = 0


def _narrow(ids: np.ndarray, dtype: str) -> bytes:
    if ids.size and (ids.min() < 0 or ids.max() > np.iinfo(dtype).max):
        raise UserError(f"ids from {ids.min()} to {ids.max()} don't fit {np.dtype(dtype).name}. Check their source.")
    return ids.astype(dtype).tobytes()


def map_file(path: Path, dtype: Any) -> np.ndarray:
    if path.stat().st_size == 0:  # which mmap refuses
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))  # slicing the memmap subclass is several times slower

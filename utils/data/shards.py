"""One split's files: the writer, and the memory-mapped reader. docs/data.md describes the format."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from utils.errors import UserError

SUFFIXES = {"train": "tr", "val": "val"}
_COLUMNS = ("number", "dataset", "start", "length", "prompt_start", "prompt_length", "span_start", "n_spans")
INDEX = np.dtype([(column, "<i8") for column in _COLUMNS])
_SPAN = np.dtype("<i8")
_SCAN_ROWS = 1 << 16


def id_dtype(vocabulary_size: int) -> str:
    return "<u2" if vocabulary_size <= 1 << 16 else "<u4"


def token_files(split: str) -> list[str]:
    """The files that decide what a model reads."""
    return [f"{part}_{SUFFIXES[split]}.bin" for part in ("data", "prompts", "spans", "index")]


class StoredRow(NamedTuple):
    number: int  # its place in the split as prepared
    frames: np.ndarray  # (length, streams); a text is its own single stream, prompt included
    prompt: np.ndarray  # text ids before a recording
    spans: np.ndarray  # (n, 2): the [start, stop) of each scored stretch of frames


@dataclass(frozen=True)
class Split:
    name: str
    index: np.ndarray
    frames: np.ndarray
    prompts: np.ndarray
    spans: np.ndarray

    @classmethod
    def open(cls, folder: Path, name: str, n_streams: int, dtype: str, prompt_dtype: str) -> "Split":
        data, prompts, spans, index = (folder / file for file in token_files(name))
        frames = _map(data, dtype).reshape(-1, n_streams)
        return cls(name, _map(index, INDEX), frames, _map(prompts, prompt_dtype), _map(spans, _SPAN).reshape(-1, 2))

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

    def scan(self) -> Iterator[tuple[int, np.ndarray]]:
        """The index in pieces, with each one's first row, so that memory doesn't grow with the data."""
        for first in range(0, len(self), _SCAN_ROWS):
            yield first, self.index[first : first + _SCAN_ROWS]


class SplitWriter(ExitStack):
    def __init__(self, folder: Path, name: str, dtype: str, prompt_dtype: str) -> None:
        super().__init__()
        names = [*token_files(name), f"metas_{SUFFIXES[name]}.jsonl"]
        self._data, self._prompts, self._spans, self._index, self._metas = (
            self.enter_context((folder / file).open("wb")) for file in names
        )
        self._dtype, self._prompt_dtype = dtype, prompt_dtype
        self.n_rows = self.n_frames = self._n_prompt_ids = self._n_spans = 0

    def add(
        self,
        pieces: Iterable[np.ndarray],
        meta: dict[str, Any],
        prompt: Any = (),
        spans: Any = None,
        loss_start: int = 0,
        number: int | None = None,
        dataset: int = 0,
    ) -> int:
        """Append a row whose frames come in `pieces`, and return its length. It is scored in `spans`, if given."""
        length = 0
        for piece in pieces:
            self._data.write(_narrow(piece, self._dtype))
            length += len(piece)
        spans = np.asarray([(loss_start, length)] if spans is None else spans, _SPAN)
        number = self.n_rows if number is None else number
        entry = (number, dataset, self.n_frames, length, self._n_prompt_ids, len(prompt), self._n_spans, len(spans))
        self._index.write(np.array(entry, INDEX).tobytes())
        self._prompts.write(_narrow(np.asarray(prompt), self._prompt_dtype))
        self._spans.write(spans.tobytes())
        self._metas.write(json.dumps(meta).encode() + b"\n")
        self.n_rows += 1
        self.n_frames += length
        self._n_prompt_ids += len(prompt)
        self._n_spans += len(spans)
        return length


def _narrow(ids: np.ndarray, dtype: str) -> bytes:
    if ids.size and (ids.min() < 0 or ids.max() > np.iinfo(dtype).max):
        raise UserError(f"ids from {ids.min()} to {ids.max()} don't fit {np.dtype(dtype).name}. Check their source.")
    return ids.astype(dtype).tobytes()


def _map(path: Path, dtype: Any) -> np.ndarray:
    if path.stat().st_size == 0:  # which mmap refuses
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))  # slicing the memmap subclass is several times slower

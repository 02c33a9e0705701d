"""The reference cache on disk: a JSON record, and a binary copy of it that can be memory-mapped."""

import json
import math
from array import array
from pathlib import Path
from typing import Any

import numpy as np

from utils.files import atomic, check_format

FORMAT = 1
_HEADER_BYTES = 24  # of the copy: the format, and the size and time of the record that it was made from


class CacheFiles:
    """Losses are one (rows, streams) float64 array: the training rows, then the validation rows."""

    def __init__(self, record: Path, fingerprint: dict[str, Any], n_rows: dict[str, int], streams: list[str]) -> None:
        self.record, self._copy = record, record.with_suffix(".bin")
        self._fingerprint, self._n_rows, self._streams = fingerprint, n_rows, streams
        self.shape = (sum(n_rows.values()), len(streams))

    def read_copy(self) -> np.ndarray | None:
        """None unless the copy is whole, and made from the record as it is now."""
        if not (self.record.exists() and self._copy.exists()):
            return None
        with self._copy.open("rb") as file:
            if file.read(_HEADER_BYTES) != self._header() or file.seek(0, 2) != _HEADER_BYTES + 8 * math.prod(
                self.shape
            ):
                return None
        return np.asarray(np.memmap(self._copy, "<f8", "r", _HEADER_BYTES, self.shape))

    def write_copy(self, losses: np.ndarray) -> None:
        with atomic(self._copy) as draft, draft.open("wb") as file:
            file.write(self._header())
            file.write(losses.data)

    def read_record(self) -> np.ndarray | None:
        """None if the record is missing, damaged or of something else."""
        if not self.record.exists():
            return None
        values = array("d")

        def collapse(pairs: list[tuple[str, Any]]) -> Any:
            """Put a row's losses in `values` and keep just its place: millions of dicts would take gigabytes."""
            row = dict(pairs)
            if row.keys() != set(self._streams):
                return row
            values.extend(row[stream] for stream in self._streams)
            return len(values) // len(self._streams) - 1

        try:
            with self.record.open(encoding="utf-8") as file:
                cache = json.load(file, object_pairs_hook=collapse)
            check_format(self.record, cache["format"], FORMAT)
            places = [cache[split][str(row)] for split, n in self._n_rows.items() for row in range(n)]
            losses = np.frombuffer(values).reshape(-1, len(self._streams))[places]
        except (ValueError, KeyError, TypeError, IndexError):
            return None
        return losses if cache.get("fingerprint") == self._fingerprint and np.isfinite(losses).all() else None

    def write_record(self, losses: np.ndarray) -> None:
        rows = iter(losses)
        with atomic(self.record) as draft, draft.open("w", encoding="utf-8") as file:
            file.write(f'{{"format": {FORMAT},\n"fingerprint": {json.dumps(self._fingerprint)}')
            for split, n in self._n_rows.items():
                file.write(f',\n"{split}": {{')
                for i in range(n):
                    row = dict(zip(self._streams, next(rows).tolist(), strict=True))
                    file.write(f'{"," if i else ""}\n"{i}": {json.dumps(row)}')
                file.write("\n}")
            file.write("}\n")

    def _header(self) -> bytes:
        stat = self.record.stat()
        return np.array([FORMAT, stat.st_size, stat.st_mtime_ns], "<i8").tobytes()

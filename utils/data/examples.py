"""What the data order counts: windows of a corpus, single rows, or pairs. Each is made into rows on demand."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from utils.data.batch import Batch, pack
from utils.data.layout import Layout, Row, audio_row, text_row, text_rows
from utils.data.shards import Split
from utils.errors import UserError


@dataclass(frozen=True)
class Windows:
    """A text corpus in windows of `block_size` targets. Each token is a target once in an epoch."""

    split: Split
    layout: Layout
    end_id: int
    seed: int | None  # moves the windows' edges each epoch; None keeps them fixed

    def __len__(self) -> int:
        return -(-len(self.split.frames) // self.layout.block_size)

    def batch(self, indices: Iterable[int], epoch: int = 0) -> Batch:
        size, total = self.layout.block_size, len(self.split.frames)
        shift = 0 if self.seed is None else int(np.random.default_rng([self.seed, epoch]).integers(min(size, total)))
        rows: list[Row] = []
        for i in indices:
            start, stop = i * size + shift, min((i + 1) * size, total) + shift
            rows += self._pieces(start, min(stop, total))
            rows += self._pieces(max(0, start - total), stop - total)  # the last windows wrap around
        return _checked(pack(rows, self.layout, split=self.split.name), self.layout)

    def largest(self, n: int) -> list[int]:
        return list(range(min(n, len(self))))

    def share_cut(self) -> float:
        return 0.0

    def _pieces(self, start: int, stop: int) -> Iterator[Row]:
        """A row for each document that has targets in [start, stop)."""
        starts = self.split.index["start"]
        while start < stop:
            i = bisect.bisect_right(starts, start) - 1  # searchsorted would copy the column
            document = self.split[i]
            first, last = start - starts[i], min(stop - starts[i], len(document.frames))
            places = np.arange(max(first, document.spans[0, 0]) - 1, last)
            if len(places) > 1:
                yield text_row(document, places, self.end_id)
            start = starts[i] + last


@dataclass(frozen=True)
class Rows:
    """Stored rows: singly, as pairs, or the chosen side of each pair."""

    split: Split
    layout: Layout
    take: Literal["rows", "pairs", "chosen"]
    end_id: int
    bos_id: int | None
    seed: int | None  # draws a window of a long recording; None keeps its start

    def __len__(self) -> int:
        return len(self.split) // self._stride

    def batch(self, indices: Iterable[int], epoch: int = 0) -> Batch:
        rows = [row for i in indices for row in self._rows(int(i), epoch)]
        return _checked(pack(rows, self.layout, self.take == "pairs", self.split.name), self.layout)

    def largest(self, n: int) -> list[int]:
        best = np.zeros((0, 2), np.int64)  # size, index
        for first, lengths, kept in self._lengths():
            sizes = np.stack([kept.sum(axis=1), first + np.arange(len(lengths))], axis=1)
            best = np.concatenate([best, sizes])
            best = best[np.argsort(-best[:, 0], kind="stable")[:n]]
        return best[:, 1].tolist()

    def share_cut(self) -> float:
        n_cut = sum(int((kept < lengths).sum()) for _, lengths, kept in self._lengths())
        return n_cut / max(1, len(self) * len(self._members))

    @property
    def _stride(self) -> int:
        return 1 if self.take == "rows" else 2

    @property
    def _members(self) -> list[int]:
        return {"rows": [0], "pairs": [0, 1], "chosen": [1]}[self.take]

    def _rows(self, i: int, epoch: int) -> list[Row]:
        stored = [self.split[i * self._stride + member] for member in self._members]
        if not self.layout.audio_streams:
            return text_rows(stored, self.layout.block_size, self.end_id, self.bos_id)
        rows = []
        for row in stored:
            spare = len(row.frames) - self.layout.max_frames
            is_drawn = self.seed is not None and spare > 0
            first = np.random.default_rng([self.seed or 0, epoch, row.number]).integers(spare + 1) if is_drawn else 0
            rows.append(audio_row(self.layout, row, int(first)))
        return rows

    def _lengths(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """In pieces: the first example's index, and (examples, members) positions before and after cutting."""
        for first, index in self.split.scan():
            index = index.reshape(-1, self._stride)[:, self._members]
            if self.layout.audio_streams:
                frames, prompt = index["length"] + 1, index["prompt_length"]
                whole = frames + prompt
                kept = np.minimum(frames, self.layout.max_frames) + np.minimum(prompt, self.layout.t_text)
            else:
                whole = index["length"] - (self.split.spans[index["span_start"], 0] > 0)
                kept = np.minimum(whole, self.layout.block_size)
            yield first // self._stride, whole, kept


def _checked(batch: Batch, layout: Layout) -> Batch:
    """An id past the vocabulary would be a NaN loss, or a bare assertion on a GPU."""
    n_ids = {"text": layout.text_codebook_size} | {name: size + 1 for name, size in layout.audio_streams.items()}
    for stream, (_, ids, rows) in batch.targets.items():
        if len(ids) and ids.max() >= n_ids[stream]:
            raise UserError(
                f"{batch.split} row {batch.numbers[rows[ids.argmax()]]} holds the {stream} id {ids.max()}, and there "
                f"are only {n_ids[stream]}. The shard is damaged: prepare it again."
            )
    return batch

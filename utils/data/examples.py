"""What the data order counts: windows of a corpus, single rows or pairs, or a weighted mixture of data sets."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from utils.data.batch import Batch, pack
from utils.data.folder import Data
from utils.data.layout import Layout, Row, audio_row, text_row, text_rows
from utils.data.order import shuffled
from utils.data.shards import Split
from utils.errors import UserError

_SCAN = 1 << 16  # examples whose lengths are in memory at once


@dataclass(frozen=True)
class Examples(ABC):
    split: Split
    layout: Layout

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self, i: int, epoch: int) -> list[Row]: ...

    @abstractmethod
    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray: ...

    @abstractmethod
    def largest(self, n: int) -> list[Row]:
        """The rows of the `n` longest examples."""

    @property
    def is_paired(self) -> bool:
        return False

    def batch(self, indices: Iterable[int], epoch: int = 0) -> Batch:
        return self._pack([row for i in indices for row in self.rows(int(i), epoch)])

    def largest_batch(self, n: int) -> Batch:
        return self._pack(self.largest(n))

    def _pack(self, rows: list[Row]) -> Batch:
        batch, layout = pack(rows, self.layout, self.is_paired, self.split.name), self.layout
        n_ids = {"text": layout.text_codebook_size} | {name: size + 1 for name, size in layout.audio_streams.items()}
        for stream, (_, ids, owners) in batch.targets.items():
            if len(ids) and ids.max() >= n_ids[stream]:  # it would be a NaN loss, or a bare assertion on a GPU
                raise UserError(
                    f"{batch.split} row {batch.numbers[owners[ids.argmax()]]} holds the {stream} id {ids.max()}, and "
                    f"there are only {n_ids[stream]}. The shard is damaged: prepare it again."
                )
        return batch


@dataclass(frozen=True)
class Windows(Examples):
    """A text corpus in windows of `block_size` targets. Each token is a target once in an epoch."""

    end_id: int
    seed: int | None  # moves the windows' edges each epoch; None keeps them fixed
    members: np.ndarray | None = None  # the documents to read; None: all

    def __len__(self) -> int:
        return -(-self._n_tokens // self.layout.block_size)

    def only(self, is_kept: np.ndarray) -> Self:
        return replace(self, members=np.flatnonzero(is_kept))

    def rows(self, i: int, epoch: int) -> list[Row]:
        size, total = self.layout.block_size, self._n_tokens
        shift = 0 if self.seed is None else int(np.random.default_rng([self.seed, epoch]).integers(min(size, total)))
        start, stop = i * size + shift, min((i + 1) * size, total) + shift
        # The last windows wrap around.
        return [*self._pieces(start, min(stop, total)), *self._pieces(max(0, start - total), stop - total)]

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return np.full(len(indices), self.layout.block_size)

    def largest(self, n: int) -> list[Row]:
        return [row for i in range(min(n, len(self))) for row in self.rows(i, 0)]

    def scorable(self) -> Self:
        return self

    def share_cut(self) -> float:
        return 0.0

    @cached_property
    def _starts(self) -> np.ndarray:
        if self.members is None:
            return self.split.index["start"]
        lengths = self.split.index["length"][self.members]
        return np.cumsum(lengths) - lengths

    @cached_property
    def _n_tokens(self) -> int:
        return len(self.split.frames) if self.members is None else int(self.split.index["length"][self.members].sum())

    def _pieces(self, start: int, stop: int) -> Iterator[Row]:
        """A row for each document that has targets in [start, stop)."""
        while start < stop:
            i = bisect.bisect_right(self._starts, start) - 1  # searchsorted would copy the mapped column
            document, offset = self.split[i if self.members is None else self.members[i]], self._starts[i]
            first, last = start - offset, min(stop - offset, len(document.frames))
            places = np.arange(max(first, document.spans[0, 0]) - 1, last)
            if len(places) > 1:
                yield text_row(document, places, self.end_id)
            start = offset + last


@dataclass(frozen=True)
class Rows(Examples):
    """Stored rows: singly, as pairs, or the chosen side of each pair."""

    end_id: int
    bos_id: int | None
    seed: int | None  # draws a window of a long recording; None keeps its start
    take: Literal["rows", "pairs", "chosen"] = "rows"
    members: np.ndarray | None = None  # the rows or pairs to read; None: all
    text_dropout: float = 0.0

    def __len__(self) -> int:
        return len(self.split) // self._stride if self.members is None else len(self.members)

    @property
    def is_paired(self) -> bool:
        return self.take == "pairs"

    def only(self, is_kept: np.ndarray) -> Self:
        """`is_kept` has an entry for each stored row."""
        is_kept = is_kept[:: self._stride]
        return replace(
            self, members=np.flatnonzero(is_kept) if self.members is None else self.members[is_kept[self.members]]
        )

    def scorable(self) -> Self:
        """Without the pairs of recordings in which a side's context fills the row, and leaves it nothing to score."""
        if (
            not (self.is_paired and self.layout.audio_streams)
            or self.split.spans[:, 0].max(initial=0) < self.layout.max_frames
        ):
            return self
        has_room = self.split.spans[self.split.index["span_start"], 0] < self.layout.max_frames
        return self.only(has_room.reshape(-1, 2).all(axis=1).repeat(2))

    def rows(self, i: int, epoch: int) -> list[Row]:
        stored = [self.split[row] for row in self._stored_rows(np.array([i]))[0]]
        if not self.layout.audio_streams:
            return text_rows(stored, self.layout.block_size, self.end_id, self.bos_id)
        rows = []
        for row in stored:
            first, spare = 0, len(row.frames) - self.layout.max_frames
            if self.seed is not None and (spare > 0 or self.text_dropout):
                rng = np.random.default_rng([self.seed, epoch, row.number])
                first = int(rng.integers(max(0, spare) + 1))
                if rng.random() < self.text_dropout:
                    row = row._replace(prompt=row.prompt[: self.bos_id is not None])
            rows.append(audio_row(self.layout, row, first))
        return rows

    def largest(self, n: int) -> list[Row]:
        best = np.zeros((0, 2), np.int64)  # size, index
        for indices, _, kept in self._lengths():
            best = np.concatenate([best, np.stack([kept.sum(axis=1), indices], axis=1)])
            best = best[np.argsort(-best[:, 0], kind="stable")[:n]]
        return [row for i in best[:, 1] for row in self.rows(i, 0)]

    def share_cut(self) -> float:
        n_cut = sum((kept < whole).mean(axis=1).sum() for _, whole, kept in self._lengths())
        return float(n_cut / max(1, len(self)))

    @property
    def _stride(self) -> int:
        return 1 if self.take == "rows" else 2

    def _stored_rows(self, indices: np.ndarray) -> np.ndarray:
        """(examples, rows in each)."""
        sides = {"rows": [0], "pairs": [0, 1], "chosen": [1]}[self.take]
        return (indices if self.members is None else self.members[indices])[:, None] * self._stride + sides

    def _lengths(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for first in range(0, len(self), _SCAN):
            indices = np.arange(first, min(first + _SCAN, len(self)))
            yield indices, *self._whole_and_kept(indices)

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return self._whole_and_kept(indices)[1].sum(axis=1)

    def _whole_and_kept(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        index = self.split.index[self._stored_rows(indices)]
        if self.layout.audio_streams:
            frames, prompt = index["length"] + 1, index["prompt_length"]
            return frames + prompt, np.minimum(frames, self.layout.max_frames) + np.minimum(prompt, self.layout.t_text)
        whole = index["length"] - (self.split.spans[index["span_start"], 0] > 0)
        return whole, np.minimum(whole, self.layout.block_size)


@dataclass(frozen=True)
class Mixture(Examples):
    """An epoch draws each part `weight` times. A fraction goes on next epoch where it stopped, so none is starved."""

    parts: list[Rows | Windows]
    weights: list[float]
    seed: int

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def is_paired(self) -> bool:
        return self.parts[0].is_paired

    def rows(self, i: int, epoch: int) -> list[Row]:
        p = bisect.bisect_right(self._starts, i) - 1
        part, n_draws = self.parts[p], self._starts[p + 1] - self._starts[p]
        own_epoch, position = divmod(epoch * n_draws + i - self._starts[p], len(part))
        if n_draws % len(part):
            position = int(shuffled(np.array([position]), len(part), self.seed, own_epoch)[0])
        return part.rows(position, own_epoch)

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return np.ones(len(indices))

    def largest(self, n: int) -> list[Row]:
        drawn = (part.largest(n) for part, weight in zip(self.parts, self.weights, strict=True) if weight)
        return max(drawn, key=lambda rows: sum(len(row.tokens) for row in rows))

    @cached_property
    def _starts(self) -> list[int]:
        counts = (len(part) * weight for part, weight in zip(self.parts, self.weights, strict=True))
        return [0, *itertools.accumulate(max(1, round(count)) if count else 0 for count in counts)]


def examples_of(data: Data, split: str, layout: Layout, paired: bool, seed: int | None = None) -> Rows | Windows:
    tokenizer = data.coding.tokenizer
    end_id, bos_id = (tokenizer.end_id, tokenizer.bos_id) if tokenizer else (0, None)
    if data.kind == "corpus":
        return Windows(data.splits[split], layout, end_id, seed)
    if paired:  # no seed: the reference was scored on each row's start
        return Rows(data.splits[split], layout, end_id, bos_id, None, "pairs")
    return Rows(data.splits[split], layout, end_id, bos_id, seed, "chosen" if data.kind == "pairs" else "rows")

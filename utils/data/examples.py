"""What the data order counts: single rows or pairs, windows of a corpus, and a weighted mixture of data sets."""

import bisect
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import funcy
import numpy as np

from ..errors import UserError
from .batch import Batch, Row, RowLayout, pack, text_row
from .conditioning import Conditioning
from .order import Mix, uniform
from .shards import Split

_SCAN = 1 << 16  # examples whose lengths are in memory at once
_TOKENS_AT_ONCE = 1 << 22  # tokens searched for line ends at once


@dataclass(frozen=True)
class Examples(ABC):
    split: Split
    layout: RowLayout

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self, indices: np.ndarray, epoch: int) -> list[Row]: ...

    @abstractmethod
    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        """Each example's positions, without reading it. Both sides of a pair count in full."""

    @property
    def is_paired(self) -> bool:
        return False

    def batch(self, indices: Iterable[int], epoch: int = 0) -> Batch:
        shape = self.layout.shape
        rows = self.rows(np.fromiter(indices, np.int64), epoch)
        batch = pack(rows, shape, 2 if self.is_paired else 1, self.split.name)
        n_ids = {name: size + 1 for name, size in shape.audio_streams.items()}
        for stream, (_, ids, owners) in batch.targets.items():
            limit = n_ids.get(stream, shape.text_codebook_size)
            if len(ids) and ids.numpy().max() >= limit:  # it would be a NaN loss, or a bare assertion on a GPU
                raise UserError(
                    f"{batch.split} row {batch.numbers[owners[ids.argmax()]]} holds the {stream} id {ids.max()}, and "
                    f"there are only {limit}. The shard is damaged: prepare it again."
                )
        return batch

    def largest_batch(self, n: int, n_positions: int = 0) -> Batch:
        """Of the `n` longest examples, repeated until they fill `n_positions`."""
        best = np.zeros((0, 2), np.int64)  # size, index
        for indices in self._scan():
            best = np.concatenate([best, np.stack([self.sizes(indices, 0), indices], axis=1)])
            best = best[np.argsort(-best[:, 0], kind="stable")[:n]]
        repeated = np.tile(best, (1 + n_positions // max(1, best[:, 0].sum()), 1))
        return self.batch(repeated[: max(len(best), int(np.searchsorted(repeated[:, 0].cumsum(), n_positions)) + 1), 1])

    def _scan(self) -> Iterator[np.ndarray]:
        return (np.arange(first, min(first + _SCAN, len(self))) for first in range(0, len(self), _SCAN))


@dataclass(frozen=True)
class Rows(Examples):
    """Stored rows: singly, as pairs, or the chosen side of each pair."""

    take: Literal["rows", "pairs", "chosen"] = "rows"
    members: np.ndarray | None = None  # the rows or pairs to read; None: all
    conditioning: Conditioning | None = None  # of recordings; None: each is read as it is, from its start

    def __len__(self) -> int:
        return len(self.split) // self.stride if self.members is None else len(self.members)

    @property
    def is_paired(self) -> bool:
        return self.take == "pairs"

    def only(self, is_kept: np.ndarray) -> Self:
        """`is_kept` has an entry for each stored row."""
        is_kept = is_kept[:: self.stride]
        return replace(
            self, members=np.flatnonzero(is_kept) if self.members is None else self.members[is_kept[self.members]]
        )

    def scorable(self) -> Self:
        """Without the recordings whose context fills the row, and leaves it nothing to score. Pairs go whole."""
        shape = self.layout.shape
        if not shape.audio_streams or self.split.spans[:, 0].max(initial=0) < shape.max_frames:
            return self
        has_room = self.split.spans[self.split.index["span_start"], 0] < shape.max_frames
        return self.only(has_room.reshape(-1, self.stride).all(axis=1).repeat(self.stride))

    def rows(self, indices: np.ndarray, epoch: int) -> list[Row]:
        places = self.places(indices)
        if self.conditioning:
            return self.conditioning.rows(places.ravel(), epoch)
        return [row for sides in places for row in self.layout.rows([self.split[place] for place in sides])]

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if self.conditioning:
            return self.conditioning.sizes(self.places(indices).ravel(), epoch)
        return self._whole_and_kept(indices)[1].sum(axis=1)

    def long_ones(self) -> Iterator[np.ndarray]:
        """The indices of the examples that don't fit whole, some at a time."""
        for indices in self._scan():
            whole, kept = self._whole_and_kept(indices)
            yield indices[(kept < whole).any(axis=1)]

    def share_cut(self) -> float:
        n_cut = sum((kept < whole).mean(axis=1).sum() for whole, kept in map(self._whole_and_kept, self._scan()))
        return float(n_cut / max(1, len(self)))

    @property
    def stride(self) -> int:
        return 1 if self.take == "rows" else 2

    def places(self, indices: np.ndarray) -> np.ndarray:
        """(examples, stored rows in each)."""
        sides = {"rows": [0], "pairs": [0, 1], "chosen": [1]}[self.take]
        return (indices if self.members is None else self.members[indices])[:, None] * self.stride + sides

    def _whole_and_kept(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        index = self.split.index[self.places(indices)]
        return self.layout.lengths(index, self.split.spans[index["span_start"], 0])


@dataclass(frozen=True)
class Mixture(Examples):
    """Data sets, each drawn more or less often."""

    parts: list[Examples]
    mix: Mix

    def __len__(self) -> int:
        return len(self.mix)

    @property
    def is_paired(self) -> bool:
        return self.parts[0].is_paired

    def rows(self, indices: np.ndarray, epoch: int) -> list[Row]:
        return funcy.lcat(self.parts[i].rows(own, when) for _, i, own, when in self.mix.draws(indices, epoch))

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        sizes = np.zeros(len(indices), np.int64)
        for places, i, own, own_epoch in self.mix.draws(indices, epoch):
            sizes[places] = self.parts[i].sizes(own, own_epoch)
        return sizes


@dataclass(frozen=True)
class Windows(Examples):
    """A text corpus in windows of at most `block_size` targets. Each token is a target once in an epoch."""

    seed: int | None = None  # moves the windows' edges each epoch, and draws their crops; None keeps them fixed
    members: np.ndarray | None = None  # the documents to read; None: all
    ends_a_line: np.ndarray | None = None  # by id; given this, windows hold whole lines, and their edges never move
    crop_probability: float = 0.0
    crop_min_tokens: int = 1

    def __len__(self) -> int:
        return -(-self._n_tokens // self.layout.shape.block_size) if self.ends_a_line is None else len(self._edges) - 1

    def only(self, is_kept: np.ndarray) -> Self:
        return replace(self, members=np.flatnonzero(is_kept))

    def rows(self, indices: np.ndarray, epoch: int) -> list[Row]:
        rows = []
        for start, kept, stop in zip(*(bounds.tolist() for bounds in self._bounds(indices, epoch)), strict=True):
            rows += [row._replace(is_cropped=True) for row in self._pieces(start, kept)]
            rows += self._pieces(kept, stop)
        return rows

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        _, kept, stop = self._bounds(indices, epoch)
        return stop - kept

    def scorable(self) -> Self:
        return self

    def share_cut(self) -> float:
        return 0.0

    def _bounds(self, indices: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where each window starts, where it starts once cropped, and where it stops."""
        size, total = self.layout.shape.block_size, self._n_tokens
        if self.ends_a_line is None:
            shift = (
                0 if self.seed is None else np.random.default_rng([self.seed, epoch]).integers(min(size, total) or 1)
            )
            start, stop = indices * size + shift, np.minimum((indices + 1) * size, total) + shift
        else:
            start, stop = self._edges[indices], self._edges[indices + 1]
        if self.seed is None or not self.crop_probability:
            return start, start, stop
        whether, how_much = uniform(indices, 2, self.seed, epoch)
        spare = stop - start - self.crop_min_tokens
        is_cropped = (whether < self.crop_probability) & (spare > 0)
        return start, start + is_cropped * (1 + (how_much * spare).astype(np.int64)), stop

    @cached_property
    def _edges(self) -> np.ndarray:
        """Each window takes as many whole lines as fit. A line that is longer than the block is cut."""
        edges, ends, size = array("q", [0]), np.zeros(1, np.int64), self.layout.shape.block_size
        for more in self._line_ends():
            ends = np.concatenate([ends[-1:], more])
            while ends[-1] > edges[-1] + size:
                end = ends[np.searchsorted(ends, edges[-1] + size, side="right") - 1]
                edges.append(end if end > edges[-1] else edges[-1] + size)
        return np.append(edges, self._n_tokens) if self._n_tokens else np.array(edges)

    def _line_ends(self) -> Iterator[np.ndarray]:
        assert self.ends_a_line is not None
        documents = [self.split.frames] if self.members is None else (self.split[i].frames for i in self.members)
        offset = 0
        for ids in (
            frames[i : i + _TOKENS_AT_ONCE, 0] for frames in documents for i in range(0, len(frames), _TOKENS_AT_ONCE)
        ):
            yield offset + 1 + np.flatnonzero(self.ends_a_line.take(ids, mode="clip"))
            offset += len(ids)
        yield np.array([offset])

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
        """A row for each document that has targets in [start, stop). The last windows wrap around."""
        while start < stop:
            place = start % self._n_tokens
            i = bisect.bisect_right(self._starts, place) - 1  # searchsorted would copy the mapped column
            document, first = self.split[i if self.members is None else self.members[i]], place - self._starts[i]
            last = min(first + stop - start, len(document.frames))
            places = np.arange(max(first, document.spans[0, 0]) - 1, last)
            if len(places) > 1:
                yield text_row(document, places, self.layout.end_id)
            start += last - first

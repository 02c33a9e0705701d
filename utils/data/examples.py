"""What the data order counts: here single rows or pairs, and a weighted mixture of data sets."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from utils.data.batch import Batch, pack
from utils.data.conditioning import Conditioning
from utils.data.order import shuffled
from utils.data.row_layout import Row, RowLayout, audio_row, text_rows
from utils.data.shards import Split
from utils.errors import UserError

_SCAN = 1 << 16  # examples whose lengths are in memory at once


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
        rows = self.rows(np.fromiter(indices, np.int64), epoch)
        batch = pack(rows, self.layout, 2 if self.is_paired else 1, self.split.name)
        n_ids = {name: size + 1 for name, size in self.layout.audio_streams.items()}
        for stream, (_, ids, owners) in batch.targets.items():
            limit = n_ids.get(stream, self.layout.text_codebook_size)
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

    end_id: int
    bos_id: int | None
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
        if not self.layout.audio_streams or self.split.spans[:, 0].max(initial=0) < self.layout.max_frames:
            return self
        has_room = self.split.spans[self.split.index["span_start"], 0] < self.layout.max_frames
        return self.only(has_room.reshape(-1, self.stride).all(axis=1).repeat(self.stride))

    def rows(self, indices: np.ndarray, epoch: int) -> list[Row]:
        places = self.places(indices)
        if self.conditioning:
            return self.conditioning.rows(places.ravel(), epoch)
        if self.layout.audio_streams:
            return [audio_row(self.layout, self.split[place]) for place in places.ravel()]
        stored = ([self.split[place] for place in sides] for sides in places)
        return [row for sides in stored for row in text_rows(sides, self.layout.block_size, self.end_id, self.bos_id)]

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
        """Each row's positions, before and after cutting."""
        index, layout = self.split.index[self.places(indices)], self.layout
        if layout.audio_streams:
            audio, prompt = index["length"] + 1 + max(layout.delays), index["prompt_length"] * (layout.t_text > 0)
            return audio + prompt, np.minimum(audio, layout.t_audio) + np.minimum(prompt, layout.t_text)
        whole = index["length"] - (self.split.spans[index["span_start"], 0] > 0)
        return whole, np.minimum(whole, layout.block_size)


@dataclass(frozen=True)
class Mixture(Examples):
    """An epoch draws each part `weight` times. A fraction goes on next epoch where it stopped, so none is starved."""

    parts: list[Examples]
    weights: list[float]
    seed: int

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def is_paired(self) -> bool:
        return self.parts[0].is_paired

    def rows(self, indices: np.ndarray, epoch: int) -> list[Row]:
        return [row for _, part, own, own_epoch in self._draws(indices, epoch) for row in part.rows(own, own_epoch)]

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        sizes = np.zeros(len(indices), np.int64)
        for places, part, own, own_epoch in self._draws(indices, epoch):
            sizes[places] = part.sizes(own, own_epoch)
        return sizes

    def _draws(self, indices: np.ndarray, epoch: int) -> Iterator[tuple[np.ndarray, Examples, np.ndarray, int]]:
        """Some places in `indices`, their part, and their examples and epoch there."""
        for part, (start, stop) in zip(self.parts, itertools.pairwise(self._starts), strict=True):
            places = np.flatnonzero((start <= indices) & (indices < stop))
            own_epochs, positions = np.divmod(epoch * (stop - start) + indices[places] - start, max(1, len(part)))
            for own_epoch in np.unique(own_epochs).tolist():
                own = positions[own_epochs == own_epoch]
                own = shuffled(own, len(part), self.seed, own_epoch) if (stop - start) % len(part) else own
                yield places[own_epochs == own_epoch], part, own, own_epoch

    @cached_property
    def _starts(self) -> list[int]:
        counts = (len(part) * weight for part, weight in zip(self.parts, self.weights, strict=True))
        return [0, *itertools.accumulate(max(1, round(count)) if count else 0 for count in counts)]

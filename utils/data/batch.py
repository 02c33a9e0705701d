"""Rows and batches: a row as it is stored and as a model reads it, and the one form of a batch.

A batch is a flat run of positions with no padding, and a list of targets to score.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

NOTHING = -1  # no input in this stream at this position, or no target
_MOVED = ("tokens", "position_ids", "counts", "frames")
_IDLE_POSITIONS = 2  # for a length of 1, a block would be compiled again


@dataclass(frozen=True, kw_only=True)
class Streams:
    """What the data decides. A text model has no audio streams."""

    text_codebook_size: int
    semantic_n_codebooks: int = 0
    semantic_codebook_size: int = 0
    coarse_n_codebooks: int = 0
    coarse_codebook_size: int = 0

    @cached_property
    def audio_streams(self) -> dict[str, int]:
        """Name -> codebook size. That number is also the stream's end token, and the next is its filler."""
        semantic = {f"semantic_{i}": self.semantic_codebook_size for i in range(self.semantic_n_codebooks)}
        return semantic | {f"coarse_{i}": self.coarse_codebook_size for i in range(self.coarse_n_codebooks)}

    @cached_property
    def input_streams(self) -> list[str]:
        return ["text", *self.audio_streams]


@dataclass(frozen=True, kw_only=True)
class RowShape(Streams):
    block_size: int
    max_position_embeddings: int | None = None  # of an imported model
    t_text: int = 0
    t_audio: int = 0
    semantic_shift_factor: int = 0
    coarse_shift_factor: int = 0
    use_text_loss: bool = False
    depth_decoder: dict[str, Any] | None = None  # the fields of the model's config in which its own blocks differ
    n_spare_ids: int = 1  # that an audio stream's head scores after its codes: our end token, or CSM's unused ones
    trained_contexts: str = ""  # the settings that have given its rows contexts, with commas between
    # These tell utils/layouts/ which layout a stored model has.
    is_aligned: bool = False
    hears_itself: bool = True
    turn_ids: list[int] | None = None

    @property
    def context(self) -> int:
        """The positions that a model can read. Tuning an imported one on shorter rows takes none away."""
        return max(self.block_size, self.max_position_embeddings or 0)

    @cached_property
    def scored_streams(self) -> list[str]:
        return [*self.audio_streams, *(["text"] if self.use_text_loss or not self.audio_streams else [])]

    @cached_property
    def delays(self) -> list[int]:
        coarse = [self.semantic_shift_factor + i * self.coarse_shift_factor for i in range(self.coarse_n_codebooks)]
        return [0] * self.semantic_n_codebooks + coarse

    @cached_property
    def depth_streams(self) -> list[str]:
        """The streams of a frame that a position writes in order. The depth decoder writes all but the first."""
        last = [name for name, lag in zip(self.audio_streams, self.delays, strict=True) if lag == max(self.delays)]
        return last if self.depth_decoder else []

    @cached_property
    def n_ids(self) -> dict[str, int]:
        """That each stream's head scores."""
        return {"text": self.text_codebook_size} | {s: n + self.n_spare_ids for s, n in self.audio_streams.items()}

    def table_size(self, stream: str) -> int:
        """With an audio stream's filler, and padded."""
        return math.ceil((self.n_ids[stream] + (stream != "text")) / 64) * 64

    @cached_property
    def max_frames(self) -> int:
        """Room in each audio stream, for frames and the end token."""
        return self.t_audio - max(self.delays)

    def stream_weights(self, semantic_codebook_weight: float, last_codebook_weight: float) -> list[float]:
        """One for each scored stream, with sum 1. Text counts like the first coarse stream."""
        semantic = np.linspace(1, last_codebook_weight, self.semantic_n_codebooks) * semantic_codebook_weight
        coarse = np.linspace(1, last_codebook_weight, self.coarse_n_codebooks)
        weights = np.array([*semantic, *coarse, 1.0][: len(self.scored_streams)])
        return (weights / weights.sum()).tolist()


class StoredRow(NamedTuple):
    number: int  # its place in the split as prepared
    frames: np.ndarray  # (length, streams); a text is its own single stream, prompt included
    prompt: np.ndarray  # text ids before a recording
    spans: np.ndarray  # (n, 2): the [start, stop) of each scored stretch of frames


class Row(NamedTuple):
    number: int
    tokens: np.ndarray  # (positions, input streams)
    targets: np.ndarray  # (positions, input streams): what each position predicts
    is_cut: bool = False
    is_cropped: bool = False  # it is only counted


def text_row(row: StoredRow, places: np.ndarray, end_id: int, is_cut: bool = False) -> Row:
    """The tokens at `places`, each predicting the next. Place -1 is the end of the text before."""
    ids = np.where(places < 0, end_id, row.frames[places, 0].astype(np.int64))
    targets = np.where(in_spans(places, row.spans), ids, NOTHING)
    return Row(row.number, ids[:-1, None], targets[1:, None], is_cut)


def in_spans(places: np.ndarray, spans: np.ndarray) -> np.ndarray:
    return np.searchsorted(spans.ravel(), places, side="right") % 2 == 1


class RowLayout(Protocol):
    """What the data needs of a layout. utils/layouts/layout.py explains it."""

    shape: RowShape
    end_id: int
    bos_id: int | None
    says_whole_prompt: bool

    def rows(self, sides: list[StoredRow]) -> list[Row]: ...

    def lengths(self, index: np.ndarray, loss_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

    def with_fewer_tags(self, prompt: np.ndarray, chance: float, rng: np.random.Generator) -> np.ndarray: ...

    def misfit(self, sides: list[StoredRow], may_cut: bool, frame_rate: float | None) -> str | None: ...


class Branch(NamedTuple):
    """A row that leaves its segment's trunk after `shared` positions."""

    shared: int
    length: int  # of the rest


class Segment(NamedTuple):
    """One row's positions, then those of each row that branches off it."""

    trunk: int
    branches: tuple[Branch, ...] = ()

    @property
    def n_positions(self) -> int:
        return self.trunk + sum(branch.length for branch in self.branches)

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """For the trunk and each branch: how much of the trunk precedes it, and its start and stop in the segment."""
        start = 0
        for shared, length in (Branch(0, self.trunk), *self.branches):
            if length:
                yield shared, start, start + length
            start += length


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # (positions, input streams)
    position_ids: Tensor  # (positions,)
    segments: tuple[Segment, ...]
    targets: dict[str, Tensor]  # stream -> (3, n): each target's position, id and row
    counts: Tensor  # (rows, scored streams): how many targets each has
    split: str
    numbers: list[int]  # each row's number in that split
    n_targets: int
    n_cut: int
    n_cropped: int  # targets that were dropped on purpose
    # For a depth decoder, (frames, 1 + depth streams): a position, and the codes that it writes. The targets of the
    # decoder's own streams then count their positions in a flat (frames, depth streams).
    frames: Tensor | None = field(default=None, kw_only=True)

    @property
    def n_rows(self) -> int:
        return len(self.numbers)

    @property
    def n_positions(self) -> int:
        return len(self.tokens)

    def pinned(self) -> "Batch":
        return self._moved(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        return self._moved(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def _moved(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        tensors: dict[str, Any] = {
            name: move(value) for name, value in vars(self).items() if name in _MOVED and value is not None
        }
        return replace(self, targets={stream: move(listed) for stream, listed in self.targets.items()}, **tensors)

    def __str__(self) -> str:
        return (
            f"{self.n_rows} rows in {len(self.segments)} segments: tokens {tuple(self.tokens.shape)}, "
            f"{self.n_targets:,} targets, losses {tuple(self.counts.shape)}"
        )


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, so that the host doesn't wait for the GPU."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def pack(rows: list[Row], shape: RowShape, group_size: int = 1, split: str = "train") -> Batch:
    """Lay rows end to end. Each `group_size` neighbours make one segment, with their common start once."""
    n_cropped = sum(int((row.targets != NOTHING).sum()) for row in rows if row.is_cropped)
    rows = [row for row in rows if not row.is_cropped]
    tokens: list[np.ndarray] = []
    position_ids: list[np.ndarray] = []
    segments: list[Segment] = []
    places = [np.zeros(0, np.int64)] * len(rows)  # where each position of each row lies in the batch
    n_positions = 0

    def append(i: int, skip: int = 0) -> np.ndarray:
        nonlocal n_positions
        tokens.append(rows[i].tokens[skip:])
        position_ids.append(np.arange(skip, len(rows[i].tokens)))
        n_positions += len(tokens[-1])
        return np.arange(n_positions - len(tokens[-1]), n_positions)

    if group_size > 1:
        for first in range(0, len(rows), group_size):
            # The longest row is the trunk: it is plainly causal, and only the branches need a mask.
            trunk, *others = sorted(range(first, first + group_size), key=lambda i: -len(rows[i].tokens))
            places[trunk] = append(trunk)
            branches = []
            for i in others:
                shared = _common_length(rows[trunk].tokens, rows[i].tokens)
                places[i] = np.concatenate([places[trunk][:shared], append(i, skip=shared)])
                branches.append(Branch(shared, len(places[i]) - shared))
            segments.append(Segment(len(places[trunk]), tuple(branches)))
    else:
        for i in sorted(range(len(rows)), key=lambda i: len(rows[i].tokens)):  # equal lengths share a kernel call
            places[i] = append(i)
            segments.append(Segment(len(places[i])))
    width = len(shape.input_streams)
    if not rows:  # an idle rank still has to run the model
        tokens.append(np.zeros((_IDLE_POSITIONS, width), np.int64))
        position_ids.append(np.arange(_IDLE_POSITIONS))
        segments.append(Segment(_IDLE_POSITIONS))

    ids = np.concatenate([np.zeros((0, width), np.int64), *(row.targets for row in rows)])
    place = np.concatenate([np.zeros(0, np.int64), *places])
    owner = np.repeat(np.arange(len(rows)), [len(row.targets) for row in rows])
    frames, depth_places = _depth_frames(ids, place, shape)
    targets = {}
    for stream in shape.scored_streams:
        column = ids[:, shape.input_streams.index(stream)]
        targets[stream] = np.stack([depth_places.get(stream, place), column, owner])[:, column != NOTHING]
    counts = np.stack([np.bincount(owners, minlength=len(rows)) for _, _, owners in targets.values()], axis=1)
    return Batch(
        tokens=torch.from_numpy(np.concatenate(tokens)),
        position_ids=torch.from_numpy(np.concatenate(position_ids)),
        segments=tuple(segments),
        targets={stream: torch.from_numpy(np.ascontiguousarray(listed)) for stream, listed in targets.items()},
        counts=torch.from_numpy(counts),
        split=split,
        numbers=[row.number for row in rows],
        n_targets=int(counts.sum()),
        n_cut=sum(row.is_cut for row in rows),
        n_cropped=n_cropped,
        frames=frames,
    )


def _depth_frames(ids: np.ndarray, place: np.ndarray, shape: RowShape) -> tuple[Tensor | None, dict[str, np.ndarray]]:
    if not shape.depth_decoder:
        return None, {}
    codes = ids[:, -len(shape.depth_streams) :]
    is_scored = (codes[:, 1:] != NOTHING).any(axis=1)
    frames = np.column_stack([place, codes.clip(min=0)])[is_scored]
    frames = frames if len(frames) else np.zeros((_IDLE_POSITIONS, frames.shape[1]), np.int64)
    starts = (is_scored.cumsum() - 1) * codes.shape[1]
    return torch.from_numpy(frames), {stream: starts + k for k, stream in enumerate(shape.depth_streams) if k}


def _common_length(longer: np.ndarray, shorter: np.ndarray) -> int:
    differences = np.flatnonzero((longer[: len(shorter)] != shorter).any(axis=1))
    return int(differences[0]) if len(differences) else len(shorter)

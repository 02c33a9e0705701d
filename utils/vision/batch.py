"""What both kinds of model make of a scene, and the batch that holds several."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from utils.data.batch import Batch
from utils.data.row_layout import NOTHING, Row
from utils.errors import UserError
from utils.vision.media import Framing
from utils.vision.scenes import Scene


class Encoded(NamedTuple):
    prompt: list[int]
    replies: list[list[list[int]]]  # for each side: a turn to score, context, a turn to score, ...
    visual: dict[str, Tensor]  # empty for a row of text
    n_frames: int


@dataclass(frozen=True)
class VisionBatch(Batch):
    visual: list[dict[str, Tensor]]
    n_frames: int
    openings: Batch | None = None  # the rows up to their last frame: all that the queries need

    def _moved(self, move: Callable[[Tensor], Tensor]) -> "VisionBatch":
        visual = [{name: move(tensor) for name, tensor in tensors.items()} for tensors in self.visual]
        moved = super()._moved(move)
        assert isinstance(moved, VisionBatch)
        return replace(moved, visual=visual, openings=self.openings and self.openings._moved(move))

    def __str__(self) -> str:
        return f"{self.n_frames} frames, {super().__str__()}"


@dataclass(frozen=True)
class Collator(ABC):
    """Turns scenes into a model's batches."""

    framing: Framing
    block_size: int

    @abstractmethod
    def _encode(self, scene: Scene) -> Encoded: ...

    @abstractmethod
    def collate(self, scenes: Sequence[Encoded], numbers: Sequence[int], split: str) -> VisionBatch:
        """`numbers` has each scene's place in its split."""

    def encode(self, scene: Scene) -> Encoded:
        encoded = self._encode(scene)
        if len(encoded.prompt) > self.block_size:
            raise UserError(
                f"its prompt and {encoded.n_frames} frames take {len(encoded.prompt):,} positions, and block_size is "
                f"{self.block_size:,}. Raise that, or lower max_frames or the pixel budget."
            )
        return encoded

    def has_equal_sides(self, scene: Encoded) -> bool:
        """Whether a pair's sides differ only past the block."""
        first, *others = self._rows(scene, 0)
        return first.is_cut and any(np.array_equal(first.targets, other.targets) for other in others)

    def _rows(self, scene: Encoded, number: int) -> list[Row]:
        """One for each side. Only the assistant's turns are scored, and a long row loses its end."""
        rows = []
        for side, pieces in enumerate(scene.replies):
            ids = np.concatenate([scene.prompt, *pieces]).astype(np.int64)[:, None]
            is_scored = np.arange(1 + len(pieces)).repeat([len(scene.prompt), *map(len, pieces)]) % 2 == 1
            targets, room = np.where(is_scored[:, None], ids, NOTHING)[1:], self.block_size
            rows.append(Row(number * len(scene.replies) + side, ids[:-1][:room], targets[:room], len(targets) > room))
        return rows

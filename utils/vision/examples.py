"""Check every scene once, index it, and serve batches of them, in the form that both kinds of model share."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import funcy
import numpy as np
from torch import Tensor

from ..data.batch import NOTHING, Batch, Row
from ..data.order import Mix
from ..data.row_store import Entry, RowStore, open_store
from ..data.selection import tell_of_left_out
from ..errors import UserError
from ..prepare.splits import group_of, hold_out_groups
from ..resuming import progress_bar
from .scenes import Framing, Media, Scene, SceneReader

_THREADS = min(8, os.cpu_count() or 1)  # pillow and FFmpeg release the GIL
_VAL, _TEST = 1, 2  # in the index; 0 is train
_EQUAL_SIDES = "equal sides"
_N_NAMED = 10  # of the skipped rows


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


@dataclass(frozen=True)
class Scenes:
    store: RowStore
    root: Path  # stored paths are relative to it, so that moving the data changes no fingerprint
    collator: Collator
    split: str
    rows: np.ndarray  # this split's, in the store
    parts: Sequence[np.ndarray] = ()  # with text_ratio: the places in `rows` of those with frames, and of the others
    mix: Mix | None = None

    def __len__(self) -> int:
        return len(self.mix or self.rows)

    def scene(self, place: int) -> Scene:
        row = self.store[self.rows[place]]
        return Scene([Media(str(self.root / file), *rest) for file, *rest in row["media"]], row["prompt"], row["sides"])

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return self.store.index["n_frames"][self.rows[self._places(indices, epoch)]]

    def batch(self, indices: Iterable[int], epoch: int = 0) -> VisionBatch:
        places = self._places(np.fromiter(indices, np.int64), epoch).tolist()
        with ThreadPoolExecutor(_THREADS) as pool:
            encoded = list(pool.map(self.collator.encode, map(self.scene, places)))
        return self.collator.collate(encoded, places, self.split)

    def mixed(self, text_ratio: float, seed: int) -> "Scenes":
        """Each epoch has every visual row, and the next text rows of a shuffled cycle."""
        has_frames = self.store.index["n_frames"][self.rows] > 0
        visual, text = np.flatnonzero(has_frames), np.flatnonzero(~has_frames)
        if text_ratio and not len(text):
            raise UserError("text_ratio needs training rows with no image or video. Give a file of them as text_data.")
        if not len(visual):
            raise UserError("text_ratio needs training rows with an image or video. Check the split column.")
        n_text = round(len(visual) * text_ratio / (1 - text_ratio))
        return replace(self, parts=[visual, text], mix=Mix([len(visual), len(text)], [len(visual), n_text], seed))

    def _places(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        places = indices.copy()
        for where, part, own, _ in self.mix.draws(indices, epoch) if self.mix else ():
            places[where] = self.parts[part][own]
        return places


def open_scenes(
    sources: list[Path],
    named_splits: dict[Path, str],
    reader: SceneReader,
    collator: Collator,
    model_settings: Any,
    paired: bool,
    checks_rows: bool,
    cache: Path | None,
    say: Callable[[str], None],
    *,
    skip_broken: bool,
    val_fraction: float,
) -> dict[str, Scenes]:
    """`model_settings` stands for all that decides a scene's length."""
    root = sources[0].absolute().parent

    parts = {"val": _VAL, "test": _TEST if checks_rows else _VAL}

    def scenes_of(source: Path) -> Iterator[tuple[str, Scene]]:
        for origin, scene in reader.read(source):
            yield origin, scene._replace(split=scene.split or named_splits.get(source))

    def check(item: tuple[str, Scene]) -> tuple[Entry, str | None]:
        origin, scene = item
        files = [Path(one.file) for one in scene.media if not one.member]
        if paired and len(scene.sides) != 2:
            raise UserError(f"{origin}: DPO needs chosen and rejected replies. Give pairs, or leave out dpo=True.")
        try:
            encoded = collator.encode(scene)
        except UserError as error:
            if not skip_broken:
                raise UserError(f"{origin}: {error} --skip_broken=True leaves such rows out.") from None
            return Entry(None, files=files), f"{origin}: {error}"
        if paired and checks_rows and collator.has_equal_sides(encoded):
            return Entry(None, files=files), _EQUAL_SIDES
        contents = [one.checksum() for one in scene.media]
        media = [one._replace(file=_seen_from(root, one.file)) for one in scene.media]
        row = {"media": media, "contents": contents, "prompt": scene.prompt, "sides": scene.sides[-1 - paired :]}
        return Entry(
            row, (parts.get(scene.split or "", 0), group_of(str(contents or scene.prompt)), encoded.n_frames), files
        ), None

    def read(notes: dict[str, Any]) -> Iterator[Entry]:
        notes |= {"n_skipped": 0, "skipped": [], "n_equal": 0}
        with ThreadPoolExecutor(_THREADS) as pool:
            items = progress_bar(funcy.mapcat(scenes_of, sources), "checking", "rows")
            for entry, problem in funcy.cat(pool.map(check, some) for some in funcy.chunks(64, iter(items))):
                if problem == _EQUAL_SIDES:
                    notes["n_equal"] += 1
                elif problem:
                    notes["n_skipped"] += 1
                    notes["skipped"] += [problem] if len(notes["skipped"]) < _N_NAMED else []
                yield entry

    depends_on = [vars(reader), vars(collator.framing), collator.block_size, model_settings, paired, skip_broken]
    depends_on += [checks_rows, *named_splits.values()]
    store = open_store(cache, sources, depends_on, ["part", "group", "n_frames"], read)
    if n_skipped := store.notes["n_skipped"]:
        say("\n  ".join([f"skipped {n_skipped:,} broken rows, among them:", *store.notes["skipped"]]))
    n_equal = store.notes["n_equal"]
    causes = +Counter({f"would have equal sides at block_size={collator.block_size}": n_equal})
    tell_of_left_out(causes, len(store) + n_equal, "pairs", "Raise block_size.", say)
    groups, has_frames = store.index["group"], store.index["n_frames"] > 0
    is_val, is_test = store.index["part"] == _VAL, store.index["part"] == _TEST
    is_used = ~np.isin(groups, groups[is_test])
    if is_test.any():
        say(f"{is_test.sum():,} test rows, and {(~is_used & ~is_test).sum():,} with the same media, are kept out")
    if not is_val[has_frames if has_frames.any() else ...].any():  # held-out text says nothing about seeing
        is_val[is_used] |= hold_out_groups(groups[is_used], val_fraction)
    members = {"train": is_used & ~is_val, "val": is_used & is_val}
    return {split: Scenes(store, root, collator, split, np.flatnonzero(rows)) for split, rows in members.items()}


def _seen_from(root: Path, file: str) -> str:
    relative = os.path.relpath(file, root)  # wrong where it climbs out of a linked folder
    return relative if (root / relative).resolve() == Path(file).resolve() else str(Path(file).absolute())

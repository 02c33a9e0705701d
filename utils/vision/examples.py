"""Check every scene once, index it, and serve batches of the training and validation rows."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import funcy
import numpy as np

from utils.data.misfits import tell_of_left_out
from utils.data.order import shuffled
from utils.data.row_store import Entry, RowStore, open_store
from utils.errors import UserError
from utils.prepare.splitting import group_of, hold_out_groups
from utils.progress_bar import progress_bar
from utils.vision.batch import Collator, VisionBatch
from utils.vision.media import Media
from utils.vision.scenes import Scene, SceneReader

_THREADS = min(8, os.cpu_count() or 1)  # pillow and FFmpeg release the GIL
_VAL, _TEST = 1, 2  # in the index; 0 is train
_EQUAL_SIDES = "equal sides"
_N_NAMED = 10  # of the skipped rows


@dataclass(frozen=True)
class Scenes:
    store: RowStore
    root: Path  # stored paths are relative to it, so that moving the data changes no fingerprint
    collator: Collator
    split: str
    rows: np.ndarray  # this split's, in the store
    # With text_ratio: places in `rows`, and how many text rows an epoch draws.
    visual: np.ndarray | None = None
    text: np.ndarray | None = None
    n_text: int = 0
    seed: int = 0

    def __len__(self) -> int:
        return len(self.rows) if self.visual is None else len(self.visual) + self.n_text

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
        return replace(self, visual=visual, text=text, n_text=n_text, seed=seed)

    def _places(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if self.visual is None or self.text is None:
            return indices
        places, is_text = indices.copy(), indices >= len(self.visual)
        places[~is_text] = self.visual[indices[~is_text]]
        if is_text.any():
            turns = (epoch * self.n_text + indices[is_text] - len(self.visual)) % len(self.text)
            places[is_text] = self.text[shuffled(turns, len(self.text), self.seed, 0)]
        return places


def open_scenes(
    sources: list[Path],
    named_splits: dict[Path, str],
    reader: SceneReader,
    collator: Collator,
    model_settings: Any,
    paired: bool,
    skip_broken: bool,
    val_fraction: float,
    checks_rows: bool,
    cache: Path | None,
    say: Callable[[str], None],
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

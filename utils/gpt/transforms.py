"""Give pretraining's rows their contexts, and a corpus its windows and crops."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from utils.data.conditioning import Chances, Conditioning
from utils.data.examples import Rows
from utils.data.folder import Data
from utils.data.links import NONE, read_artists, read_originals
from utils.data.windows import Windows
from utils.errors import UserError
from utils.files import fingerprint
from utils.train.ranks import Ranks

SHARES_IF_TRUE = {"allow_artist": 0.5, "allow_cover": 1.0, "infill_augment": 0.25, "dropout_semantic": 0.1}
_MIN_FRAMES = 8  # for a context, its mark and a target
_ByRow = dict[str, np.ndarray]  # for each split


class Transforms:
    def __init__(
        self,
        data: Data,
        ranks: Ranks,
        seed: int,
        is_kept: np.ndarray | None,
        shares: Mapping[str, float | bool],
        text_dropout: float,
        depth_share: float,
        sentence_windows: bool,
        crop_probability: float,
        crop_min_tokens: int,
        takes_any_window: bool,
    ) -> None:
        """`shares` has the keys of SHARES_IF_TRUE. A row that `is_kept` leaves out is no artist's excerpt either."""
        self._seed, tokenizer = seed, data.processor.tokenizer
        self._shares = {name: float(p if shares[name] is True else shares[name]) for name, p in SHARES_IF_TRUE.items()}
        self._chances = Chances(*self._shares.values(), text_dropout, 1 - depth_share)  # type: ignore[call-arg]
        self._windows: dict[str, Any] = {"frame_rate": data.frame_rate, "takes_any_window": takes_any_window}
        self._crop = {"crop_probability": crop_probability, "crop_min_tokens": crop_min_tokens}
        self._ends_a_line = np.array(tokenizer.ends_a_line()) if sentence_windows and tokenizer else None
        self._artists = ranks.on_main(lambda: _artists(data, is_kept)) if shares["allow_artist"] else {}
        self._originals = ranks.on_main(lambda: _originals(data)) if shares["allow_cover"] else {}

    @property
    def identity(self) -> dict[str, Any]:
        """The data's own fingerprint leaves out its metas."""
        links = [array.tobytes().hex() for array in (*self._artists.values(), *self._originals.values())]
        return self._shares | {"links": fingerprint(links) if links else None}

    def apply(self, examples: Rows | Windows, training: bool) -> Rows | Windows:
        """Validation has the same kinds of context, the same each time, and no crops or dropout."""
        if isinstance(examples, Windows):
            return replace(examples, seed=self._seed if training else None, ends_a_line=self._ends_a_line, **self._crop)  # type: ignore[arg-type]
        split, layout = examples.split, examples.layout
        if not layout.audio_streams:
            return examples
        if any(self._chances[:3]) and layout.max_frames < _MIN_FRAMES:
            raise UserError(f"A context needs rows of {_MIN_FRAMES} frames besides the delay. Raise block_size.")
        if self._chances.no_semantic and not layout.coarse_n_codebooks:
            raise UserError("dropout_semantic would hide the only audio stream. Add coarse streams, or leave it out.")
        seed = self._seed if training else 0
        chances = self._chances if training else self._chances._replace(no_semantic=0, no_prompt=0, no_depth=0)
        links = (self._artists.get(split.name), self._originals.get(split.name))
        keeps_start = bool(layout.is_aligned or layout.turn_ids) or not training
        conditioning = Conditioning(
            split, layout, seed, examples.bos_id is not None, chances, *links, keeps_start, **self._windows
        )
        return replace(examples, conditioning=conditioning)


def _artists(data: Data, is_kept: np.ndarray | None) -> _ByRow:
    by_split = {split: read_artists(data, split) for split in data.splits}
    if data.kind == "pairs":  # a rejected side is no example of its artist
        for artists in by_split.values():
            artists[::2] = NONE
    if is_kept is not None:
        by_split["train"][~is_kept] = NONE
    if np.bincount(by_split["train"] + 1)[1:].max(initial=0) < 2:
        raise UserError(
            f"allow_artist needs training rows that share an 'artist' (or 'speaker') column's value, and "
            f"{data.path} has none. Add that column and prepare the data again, or leave the setting out."
        )
    return by_split


def _originals(data: Data) -> _ByRow:
    by_split = {split: read_originals(data, split) for split in data.splits}
    if (by_split["train"] == NONE).all():
        raise UserError(
            f"allow_cover needs a 'cover_of' column (in adopted shards, an idx_map), and no training row of "
            f"{data.path} has one. Add that column and prepare the data again, or leave the setting out."
        )
    return by_split

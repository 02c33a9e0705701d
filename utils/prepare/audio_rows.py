"""Records of recordings -> rows of codes."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import funcy
import numpy as np

from ..audio.clips import own_codes
from ..audio.codec import checked_codes
from ..audio.recordings import Clip
from ..data.folder import RESUMABLE, open_data
from ..errors import UserError
from ..layouts.layout import Layout
from ..text.tags import with_tags
from .encoders import Codes, Encoders
from .records import BadRow, Change, Encoded, Record, Take
from .report import Report

_MAX_DELAY = 0.04  # seconds: a copy also falls elsewhere between the codec's frames
_BATCH_TAKES = 64
_BATCH_SECONDS = 30.0
_Part = tuple[Record, list[Take]]  # a row, or the two of a pair


@dataclass(frozen=True, kw_only=True)
class Cutter:
    """What is encoded of a recording: the whole or its windows, and perhaps copies at other speeds and levels."""

    window_seconds: float | None
    augment_copies: int
    augment_speed: float
    augment_gain_db: float
    seed: int

    def changes(self, split: str, number: int) -> list[Change | None]:
        """Of the record with this number in its split. None stands for the recording as it is."""
        if split != "train" or not self.augment_copies:
            return [None]
        draws = np.random.default_rng([self.seed, number]).uniform(-1, 1, (self.augment_copies, 3)).tolist()
        return [
            None,
            *(Change(1 + s * self.augment_speed, g * self.augment_gain_db, abs(d) * _MAX_DELAY) for s, g, d in draws),
        ]

    def takes(self, clip: Clip, split: str, number: int) -> Iterator[tuple[Take, dict[str, Any]]]:
        """Each with what its row's meta says of it."""
        windows = clip.windows(self.window_seconds) if self.window_seconds else [clip]
        for copy, change in enumerate(self.changes(split, number)):
            for i, window in enumerate(windows):
                meta: dict[str, Any] = {"start_seconds": i * self.window_seconds} if self.window_seconds else {}
                if change:
                    meta["augmented_copy"] = copy
                yield Take(window, change), meta


@dataclass(frozen=True)
class AudioRows:
    layout: Layout
    cutter: Cutter
    encoders: Encoders
    report: Report

    def encode(self, records: Iterable[Record], split: str, draft: Path) -> Iterator[list[Encoded] | BadRow]:
        """In order. `draft` holds the codec. The journal lies beside it, and stays until the folder is whole."""
        parts, ahead = itertools.tee(self._parts(records, split))
        codes = self.encoders.encode(_batches(ahead), draft, draft.parent / RESUMABLE / f"{split}.jsonl", self._sizes)
        left_out = None  # the last such record's origin: its copies follow it
        for record, takes in parts:
            sides = list(itertools.islice(codes, len(takes)))
            try:
                if not takes[1:] and not takes[0].change and not self._may_say_its_text(record, sides[0]):
                    self.report.leave_out(BadRow(record.origin, "its sound doesn't match its transcript"))
                    left_out = record.origin
                if record.origin != left_out:
                    yield [self._row(record, take, side) for take, side in zip(takes, sides, strict=True)]
            except UserError as error:
                yield BadRow(record.origin, str(error))

    @property
    def _sizes(self) -> list[int]:
        return list(self.layout.shape.audio_streams.values())

    def _parts(self, records: Iterable[Record], split: str) -> Iterator[_Part]:
        for number, record in enumerate(records):
            clips = [side for side in record.sides if isinstance(side, Clip)]
            if len(clips) == 2:
                yield record, [Take(clip, context=record.context) for clip in clips]
                continue
            for take, meta in self.cutter.takes(clips[0], split, number):
                yield replace(record, meta=record.meta | meta), [take._replace(context=record.context)]

    def _may_say_its_text(self, record: Record, codes: Codes) -> bool:
        codec = self.layout.processor.codec
        if codes.problem or not (codec and codec.is_aligned):
            return True
        prompt = self.layout.tokenizer.encode_start(str(record.prompt))
        return codec.may_say(np.array(codes.frames[codes.n_context :]), prompt)

    def _row(self, record: Record, take: Take, codes: Codes) -> Encoded:
        assert isinstance(record.prompt, str)
        if codes.problem:
            raise UserError(codes.problem)
        codec, clip = self.layout.processor.codec, take.clip
        text = with_tags(record.prompt, record.meta.get("tags")) if self.layout.reads_tags else record.prompt
        meta = record.meta | {"text": text, "file_name": clip.name}
        context, frames = np.split(np.array(codes.frames, np.int64).reshape(-1, len(self._sizes)), [codes.n_context])
        prompt = self.layout.prompt_ids(text, meta, record.context, context)
        own = own_codes(clip, codec.fingerprint) if codec and not take.change else None
        if own and own.frames.shape[1] < len(self._sizes):
            raise UserError(f"{clip} is a sample of only {own.frames.shape[1]} streams. Make its pairs with rank.py.")
        if own:
            frames = checked_codes(own.frames, clip, codec, self._sizes)
        elif codec:
            frames = codec.align(frames, prompt)
        row = self.layout.stored_row(prompt, context, frames, is_cut=bool(own and own.is_cut))
        return Encoded(row.frames, meta, row.prompt, row.spans, clip.path, record.cover_of)


@dataclass(frozen=True)
class PreparedRows:
    """Of recordings in a data folder: their codes are copied, and their prompts are tokenized anew."""

    layout: Layout
    report: Report
    _open: Any = field(default_factory=lambda: cache(open_data))

    def encode(self, records: Iterable[Record], split: str, draft: Path) -> Iterator[list[Encoded] | BadRow]:
        for record in records:
            try:
                yield funcy.lcat(self._side(record, side, split) for side in record.sides)
            except UserError as error:
                yield BadRow(record.origin, str(error))

    def _side(self, record: Record, side: Any, split: str) -> Iterator[Encoded]:
        for number, meta in side.rows:
            if meta.get("augmented_copy") and split != "train":
                self.report.drop("a copy of a recording that is now held out", record.origin)
                continue
            row = self._open(side.folder, "").splits[side.split][number]
            prompt = self.layout.tokenizer.encode_start(meta["text"])
            yield Encoded(
                row.frames, meta | {"dataset": record.meta["dataset"]}, prompt, row.spans, side.path, record.cover_of
            )


def _batches(parts: Iterable[_Part]) -> Iterator[list[Take]]:
    batch: list[Take] = []
    for _, takes in parts:
        batch += takes
        if len(batch) >= _BATCH_TAKES or sum(take.clip.seconds for take in batch) >= _BATCH_SECONDS:
            yield batch
            batch = []
    if batch:
        yield batch

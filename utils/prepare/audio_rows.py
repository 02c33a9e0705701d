"""Records of recordings -> rows of codes."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from utils.audio.own_codes import own_codes
from utils.audio.recordings import Clip
from utils.data.contexts import checked_codes
from utils.data.processor import Processor
from utils.errors import UserError
from utils.prepare.code_cache import Codes, Encoders
from utils.prepare.records import BadRow, Encoded, Record
from utils.prepare.takes import Cutter, Take

_BATCH_TAKES = 64
_BATCH_SECONDS = 30.0

_Part = tuple[Record, list[Take]]  # a row, or the two of a pair


@dataclass(frozen=True)
class AudioRows:
    processor: Processor
    sizes: list[int]  # of the streams' codebooks
    cutter: Cutter
    encoders: Encoders

    def encode(
        self, records: Iterable[Record], split: str, draft: Path, cache: Path
    ) -> Iterator[list[Encoded] | BadRow]:
        """In order. `draft` holds the codec."""
        parts, ahead = itertools.tee(self._parts(records, split))
        codes = self.encoders.encode(_batches(ahead), draft, cache, self.sizes)
        for record, takes in parts:
            sides = list(itertools.islice(codes, len(takes)))
            try:
                yield [self._row(record, take, side) for take, side in zip(takes, sides, strict=True)]
            except UserError as error:
                yield BadRow(record.origin, str(error))

    def _parts(self, records: Iterable[Record], split: str) -> Iterator[_Part]:
        for number, record in enumerate(records):
            clips = [side for side in record.sides if isinstance(side, Clip)]
            if len(clips) == 2:
                yield record, [Take(clip, context=record.context) for clip in clips]
                continue
            for take, meta in self.cutter.takes(clips[0], split, number):
                yield replace(record, meta=record.meta | meta), [take._replace(context=record.context)]

    def _row(self, record: Record, take: Take, codes: Codes) -> Encoded:
        assert isinstance(record.prompt, str)
        if codes.problem:
            raise UserError(codes.problem)
        codec, clip = self.processor.codec, take.clip
        meta = record.meta | {"text": record.prompt, "file_name": clip.name}
        context, frames = np.split(codes.frames, [codes.n_context])
        prompt = self.processor.recordings_prompt(record.prompt, meta, record.context, context)
        own = own_codes(clip, codec.fingerprint) if codec and not take.change else None
        is_cut = bool(own and own.is_cut)  # such a row scores no end
        if own and own.frames.shape[1] < len(self.sizes):
            raise UserError(f"{clip} is a sample of only {own.frames.shape[1]} streams. Make its pairs with rank.py.")
        if own:
            frames = checked_codes(own.frames, clip, codec, self.sizes)
        elif codec:
            frames = codec.align(frames, prompt)
        if speech := self.processor.flattened:
            ids = np.array(prompt + speech.flatten(frames)[: -1 if is_cut else None])
            return Encoded(ids, meta, spans=np.array([[len(prompt), len(ids)]]))
        spans = np.array([[len(context), len(context) + max(1, len(frames) - is_cut)]])
        return Encoded(np.vstack([context, frames]), meta, prompt, spans, clip.path, record.cover_of)


def _batches(parts: Iterable[_Part]) -> Iterator[list[Take]]:
    batch: list[Take] = []
    for _, takes in parts:
        batch += takes
        if len(batch) >= _BATCH_TAKES or sum(take.clip.seconds for take in batch) >= _BATCH_SECONDS:
            yield batch
            batch = []
    if batch:
        yield batch

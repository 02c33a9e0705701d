"""Records of text, and sampled pairs -> rows of ids."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import funcy
import numpy as np

from utils.data.chat import rows_of
from utils.data.exchanges import exchanges_of
from utils.data.processor import Processor
from utils.data.row_layout import Streams
from utils.data.tokenizer import Tokenizer
from utils.errors import UserError
from utils.prepare.dialogues import as_conversation, takes_template
from utils.prepare.records import BadRow, Document, Encoded, Record, Sampled
from utils.prepare.text_file import pieces_of_document
from utils.prepare.workers import in_workers

_TASK_SIZE = 1 << 17  # in characters, or work that takes about as long
_SEVERAL_ROWS = (
    "{n} conversations became several rows each, so that every turn follows the ids that it would at inference: the "
    "chat template rewrites earlier turns (the first: {first})"
)


class _Part(NamedTuple):
    """A record, or a piece of a long document."""

    record: Record
    is_first: bool = True
    is_last: bool = True


@dataclass(frozen=True)
class TextRows:
    tokenizer: Tokenizer
    processor: Processor
    streams: Streams
    encoding: str | None
    chat: bool | None
    last_turn_only: bool
    workers: int

    def encode(
        self, records: Iterable[Record], split: str, draft: Path, cache: Path
    ) -> Iterator[list[Encoded] | BadRow]:
        tasks = _tasks(funcy.mapcat(self._parts, records))
        return funcy.cat(in_workers(partial(funcy.lmap, self._encode_part), tasks, self.workers))

    def _parts(self, record: Record) -> Iterator[_Part]:
        side = record.sides[0]
        if isinstance(side, Document):
            for i, (piece, following) in enumerate(funcy.with_next(pieces_of_document(side, self.encoding))):
                yield _Part(replace(record, sides=(Document(piece),)), i == 0, following is None)
        else:
            yield _Part(record)

    def _encode_part(self, part: _Part) -> list[Encoded] | BadRow:
        try:
            record = self._as_the_model_reads(part.record)
            if isinstance(record.sides[0], list):
                return self._conversation(record)
            return [self._side(part, side) for side in part.record.sides]
        except UserError as error:
            if not (part.is_first and part.is_last):  # some of the document may be written already
                raise UserError(f"{part.record.origin}: {error}") from None
            return BadRow(part.record.origin, str(error))

    def _as_the_model_reads(self, record: Record) -> Record:
        replies = [side for side in record.sides if isinstance(side, str)]
        if not (
            replies and isinstance(record.prompt, str) and takes_template(self.tokenizer, record.prompt, self.chat)
        ):
            return record
        prompt, sides = as_conversation(record.prompt, replies)
        if not all(any(turn["role"] == "assistant" for turn in side) for side in sides):
            raise UserError("it has no assistant turn to score. Add one, or remove the row.")
        return replace(record, prompt=prompt, sides=tuple(sides))

    def _side(self, part: _Part, side: Any) -> Encoded:
        tokenizer, record = self.tokenizer, part.record
        if isinstance(side, Sampled):
            return self._sampled(record, side)
        if isinstance(side, Document):
            assert isinstance(side.text, str)
            ids = tokenizer.encode_start(side.text) if part.is_first else tokenizer.encode_continuation(side.text)
            ids = tokenizer.ended(ids) if part.is_last else ids
            return Encoded(np.array(ids, np.int32), record.meta if part.is_last else None)
        assert isinstance(record.prompt, str)
        prompt = tokenizer.encode_start(record.prompt)
        ids = prompt + tokenizer.ended(tokenizer.encode_continuation(side))
        return Encoded(np.array(ids, np.int32), record.meta, spans=[(len(prompt), len(ids))])

    def _conversation(self, record: Record) -> list[Encoded]:
        remarks: set[str] = set()
        rows = []
        for side in record.sides:
            assert isinstance(record.prompt, list) and isinstance(side, list)
            exchanges = exchanges_of(self.tokenizer.template, record.prompt, side, remarks, self.last_turn_only)
            rows += rows_of(self.tokenizer, exchanges)
        if len(rows) > len(record.sides):
            if len(record.sides) == 2:
                raise UserError(
                    "a side has several turns to score, and the chat template rewrites earlier turns, so no one row "
                    "holds them. Add --last_turn_only=True, or give the earlier ones a weight of 0."
                )
            remarks.add(_SEVERAL_ROWS)
        encoded = [Encoded(np.array(row.ids, np.int32), record.meta, spans=row.spans) for row in rows]
        return [encoded[0]._replace(remarks=[(remark, record.origin) for remark in sorted(remarks)]), *encoded[1:]]

    def _sampled(self, record: Record, side: Sampled) -> Encoded:
        if not self.processor.can_read(record.meta["coding"]):
            raise UserError("it was sampled with another tokenizer or codec. Give the model that made it as --like.")
        sizes = list(self.streams.audio_streams.values()) or [self.streams.text_codebook_size]
        try:
            prompt = np.array(side.prompt_ids or (), np.int64).ravel()
            opening = [] if self.streams.audio_streams else prompt.tolist()
            ids = np.array([*opening, *side.ids], np.int64).reshape(-1, len(sizes))
            start = len(opening) + side.n_context
            is_mark = (np.arange(len(ids)) < side.n_context)[:, None]  # or may be: a context has ends and filler
            is_sound = 0 <= start < len(ids) and ((ids >= 0) & (ids < 2 * is_mark + sizes)).all()
            is_sound &= ((prompt >= 0) & (prompt < self.streams.text_codebook_size)).all()
        except (ValueError, TypeError):
            is_sound = False
        if not is_sound:
            raise UserError("its ids don't fit the model's vocabulary and streams. Make the pairs again with rank.py.")
        text = str(record.prompt).strip()
        meta = record.meta | {"text": text} if self.processor.codec or self.streams.audio_streams else record.meta
        if not self.streams.audio_streams:
            return Encoded(ids, meta, spans=np.array([[start, len(ids)]]))
        spans = np.array([[start, max(start + 1, len(ids) - side.is_cut)]])  # see `audio_row`
        return Encoded(ids, meta, prompt if len(prompt) else self.processor.recordings_prompt(text, meta), spans)


def _tasks(parts: Iterable[_Part]) -> Iterator[list[_Part]]:
    task, size = [], 0
    for part in parts:
        side = part.record.sides[0]
        task.append(part)
        size += 500 + (len(str(side.text)) if isinstance(side, Document) else 500)
        if size >= _TASK_SIZE:
            yield task
            task, size = [], 0
    if task:
        yield task

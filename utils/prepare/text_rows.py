"""Records of text, and sampled pairs -> rows of ids."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import funcy
import numpy as np

from ..errors import UserError
from ..layouts.layout import Layout
from ..text.chat import exchanges_of, rows_of
from ..text.messages import as_conversation, takes_template
from ..text.reading import compose_accents, open_text
from .encoders import in_workers
from .records import BadRow, Document, Encoded, Record, Sampled

_PARTS_IN_A_TASK = 128
_SEVERAL_ROWS = (
    "{n} conversations became several rows each, so that every turn follows the ids that it would at inference: the "
    "chat template rewrites earlier turns (the first: {first})"
)
_PIECE = 1 << 13  # characters. The tokenizer is slower on longer ones, whose working memory it faults in each time
_MAX_PIECE = 1 << 16  # where text with no word's end is cut
_PIECE_END = re.compile(r".*\w(?= )|.*\w(?=\s)", re.DOTALL)  # tokenizers don't merge across a word's end


class _Part(NamedTuple):
    """A record, or a piece of a long document."""

    record: Record
    is_first: bool = True
    is_last: bool = True


@dataclass(frozen=True)
class TextRows:
    layout: Layout
    n_workers: int
    _: KW_ONLY
    encoding: str | None
    chat: bool | None
    last_turn_only: bool

    def encode(self, records: Iterable[Record], split: str, draft: Path) -> Iterator[list[Encoded] | BadRow]:
        tasks = funcy.chunks(_PARTS_IN_A_TASK, funcy.mapcat(self._parts, records))
        return funcy.cat(in_workers(partial(funcy.lmap, self._encode_part), tasks, self.n_workers))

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
            replies
            and isinstance(record.prompt, str)
            and takes_template(self.layout.tokenizer, record.prompt, self.chat)
        ):
            return record
        prompt, sides = as_conversation(record.prompt, replies)
        if not all(any(turn["role"] == "assistant" for turn in side) for side in sides):
            raise UserError("it has no assistant turn to score. Add one, or remove the row.")
        return replace(record, prompt=prompt, sides=tuple(sides))

    def _side(self, part: _Part, side: Any) -> Encoded:
        tokenizer, record = self.layout.tokenizer, part.record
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
            exchanges = exchanges_of(self.layout.tokenizer.template, record.prompt, side, remarks, self.last_turn_only)
            rows += rows_of(self.layout.tokenizer, exchanges)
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
        if not self.layout.processor.can_read(record.meta["coding"]):
            raise UserError("it was sampled with another tokenizer or codec. Give the model that made it as --like.")
        sizes = list(self.layout.shape.audio_streams.values()) or [self.layout.shape.text_codebook_size]
        try:
            prompt = np.array(side.prompt_ids or (), np.int64).ravel()
            opening = [] if self.layout.shape.audio_streams else prompt.tolist()
            ids = np.array([*opening, *side.ids], np.int64).reshape(-1, len(sizes))
            start = len(opening) + side.n_context
            is_mark = (np.arange(len(ids)) < side.n_context)[:, None]  # or may be: a context has ends and filler
            is_sound = 0 <= start < len(ids) and ((ids >= 0) & (ids < 2 * is_mark + sizes)).all()
            is_sound &= ((prompt >= 0) & (prompt < self.layout.shape.text_codebook_size)).all()
        except (ValueError, TypeError):
            is_sound = False
        if not is_sound:
            raise UserError("its ids don't fit the model's vocabulary and streams. Make the pairs again with rank.py.")
        text = str(record.prompt).strip()
        meta = record.meta | {"text": text} if self.layout.holds_recordings else record.meta
        if not self.layout.shape.audio_streams:
            return Encoded(ids, meta, spans=np.array([[start, len(ids)]]))
        prompt_ids = prompt.tolist() or self.layout.prompt_ids(text, meta)
        row = self.layout.stored_row(prompt_ids, ids[:start], ids[start:], side.is_cut)
        return Encoded(row.frames, meta, row.prompt, row.spans)


def measure_text_file(path: Path, encoding: str | None) -> int:
    """Its characters, or 0 if it is blank."""
    n_characters, is_blank = 0, True
    for block in _blocks(path, encoding):
        if "\0" in block:
            raise UserError("it holds zero bytes, so it isn't plain text. For UTF-16, add --encoding=utf-16.")
        n_characters += len(block)
        is_blank = is_blank and block.isspace()
    return 0 if is_blank else n_characters


def pieces_of_document(document: Document, encoding: str | None) -> Iterator[str]:
    """They can be tokenized apart, so its size doesn't matter."""
    start, stop = (0, len(document.text)) if isinstance(document.text, str) else (document.start, document.stop)
    rest = ""
    for i, block in enumerate(_blocks(document.text, encoding)):
        if i * _PIECE >= stop:
            break
        rest += block[max(0, start - i * _PIECE) : stop - i * _PIECE]
        if len(rest) > _PIECE and ((match := _PIECE_END.match(rest)) or len(rest) > _MAX_PIECE):
            cut = match.end() if match else len(rest)
            yield compose_accents(rest[:cut])
            rest = rest[cut:]
    if rest:
        yield compose_accents(rest)


def _blocks(text: str | Path, encoding: str | None) -> Iterator[str]:
    if isinstance(text, str):
        yield from (text[i : i + _PIECE] for i in range(0, len(text), _PIECE))
        return
    with open_text(text, encoding) as file:
        yield from iter(lambda: file.read(_PIECE), "")

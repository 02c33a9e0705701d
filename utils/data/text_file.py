"""A plain text file as one long document, read in pieces and split by position."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import funcy
import numpy as np

from utils.data.tables import open_text
from utils.data.tokenizer import Tokenizer
from utils.errors import UserError

_PIECE = 1 << 16  # characters
_PIECES_PER_BATCH = 32
_PIECE_END = re.compile(r".*\w(?= )|.*\w(?=\s)", re.DOTALL)  # tokenizers don't merge across a word's end


class TextFile:
    def __init__(self, path: Path, encoding: str | None, val_fraction: float) -> None:
        self._path, self._encoding = path, encoding
        self.n_characters, is_blank = 0, True
        for block in self._blocks():
            if "\0" in block:
                raise UserError(f"{path} holds zero bytes, so it isn't plain text. For UTF-16, add --encoding=utf-16.")
            self.n_characters += len(block)
            is_blank = is_blank and block.isspace()
        if is_blank:
            raise UserError(f"{path} holds no text. Check the path.")
        self._boundary = max(1, int(self.n_characters * (1 - val_fraction)))

    def pieces(self, split: str) -> Iterator[str]:
        """The split's text. Validation is the end of the file."""
        start, stop = (0, self._boundary) if split == "train" else (self._boundary, self.n_characters)
        rest = ""
        for i, block in enumerate(self._blocks()):
            rest += block[max(0, start - i * _PIECE) : max(0, stop - i * _PIECE)]
            if len(rest) > _PIECE:
                match = _PIECE_END.match(rest)
                cut = match.end() if match else len(rest)
                yield rest[:cut]
                rest = rest[cut:]
        if rest:
            yield rest

    def _blocks(self) -> Iterator[str]:
        with open_text(self._path, self._encoding) as file:
            yield from iter(lambda: file.read(_PIECE), "")


def encode_document(pieces: Iterator[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    yield np.array(tokenizer.encode_start(next(pieces, "")), np.int64)
    for batch in funcy.chunks(_PIECES_PER_BATCH, pieces):
        yield np.fromiter(itertools.chain.from_iterable(tokenizer.encode_continuations(batch)), np.int64)
    yield np.array([tokenizer.end_id])

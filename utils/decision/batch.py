"""Turn questions into token sequences, and pack those side by side for one call of the encoder.

A question's sequence is its text and the state's start, then a marker and the words of each option. An option sees
that start and itself, and all options begin at the same position. So neither their order nor their number changes
what the encoder makes of one, and a long list can be split over several sequences with the same result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import funcy
import numpy as np
import tokenizers
import torch
from torch import Tensor

from ..errors import UserError
from .questions import TYPES, Question

_MIN_WIDTH = 64  # short sequences share a line of this many tokens, which wastes less than padding each
_BLANK = Question("", "", "boolean", ["no", "yes"], ["", ""], None)


@dataclass(frozen=True)
class DecisionConfig:
    """Stored with the model. train_decision.py explains the fields."""

    max_length: int
    early_state_tokens: int
    chunk_tokens: int
    max_state_chunks: int
    chunk_positions: Literal["learned", "sinusoidal"]
    options_apart: bool
    head_width: int
    head_layers: int


@dataclass(frozen=True)
class DecisionBatch:
    """L counts lines of W tokens, R rows, K options and M the tokens that a row's markers attend to."""

    tokens: Tensor  # (L, W), as are the next five
    positions: Tensor
    sequences: Tensor  # which one a token is in; padding is in -1
    branches: Tensor  # which of its options, from 1; 0 for what comes before them
    slots: Tensor  # which mean it goes into; 0: none
    chunks: Tensor  # which chunk of a state, from 1; 0: none
    slot_sizes: Tensor  # (slots,)
    question_slots: Tensor  # (R,)
    option_slots: Tensor  # (R, K); 0 for padding
    memory: Tensor  # (R, M): places in the flat lines; -1 for padding
    types: Tensor  # (R,)
    targets: Tensor  # (R, K)
    n_targets: int  # rows; with none, R is 1, so that an idle rank can run the model
    n_cut: int
    n_cropped: int = 0

    @property
    def n_positions(self) -> int:
        return self.tokens.numel()

    def pinned(self) -> "DecisionBatch":
        return self._moved(Tensor.pin_memory)

    def to(self, device: torch.device) -> "DecisionBatch":
        return self._moved(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def _moved(self, move: Callable[[Tensor], Tensor]) -> "DecisionBatch":
        moved: dict[str, Any] = {f.name: move(getattr(self, f.name)) for f in fields(self) if f.type is Tensor}
        return replace(self, **moved)

    def __str__(self) -> str:
        return f"{self.n_targets} rows: tokens {tuple(self.tokens.shape)}, options {tuple(self.option_slots.shape)}"


_Ids = tuple[int, ...]


class Tokens(NamedTuple):
    start: _Ids
    option_groups: list[list[_Ids]]  # each fits in a sequence after `start`
    chunks: list[_Ids]
    is_cut: bool  # whether the state goes on past its last chunk


class _Piece(NamedTuple):
    ids: _Ids
    first_position: int = 0
    branch: int = 0
    slot: int = 0
    chunk: int = 0


class Collator:
    def __init__(self, tokenizer: Any, config: DecisionConfig) -> None:
        self.config, self._marker, self._separator = config, tokenizer.cls_token_id, tokenizer.sep_token_id
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # a [SEP] in a user's text stays text
        self._option = lru_cache(1 << 16)(self._encode_option)

    def encode(self, question: Question) -> Tokens:
        config, state = self.config, self._ids(question.state)
        asked = (*self._ids(question.question), self._separator) if question.question else ()
        start = (self._marker, *asked, *state[: config.early_state_tokens], self._separator)
        groups: list[list[_Ids]] = [[]]
        room = left = config.max_length - (0 if config.options_apart else len(start))
        for name, option in zip(question.names, map(self._option, question.names, question.descriptions), strict=True):
            if len(option) > room or len(start) > config.max_length:
                raise UserError(
                    f"the question with the state's start has {len(start):,} tokens, the option {name!r:.40} has "
                    f"{len(option):,}, and max_length is {config.max_length}. Raise it, or lower early_state_tokens."
                )
            if len(option) > left:
                groups.append([])
                left = room
            groups[-1].append(option)
            left -= len(option)
        rest = funcy.lchunks(config.chunk_tokens - 2, state[config.early_state_tokens :])
        chunks = [(self._marker, *chunk, self._separator) for chunk in rest[: config.max_state_chunks]]
        return Tokens(start, groups, chunks, len(rest) > len(chunks))

    def size(self, tokens: Tokens, with_options: bool = True) -> int:
        """Without the chunks."""
        n_starts = 1 if self.config.options_apart else len(tokens.option_groups)
        return n_starts * len(tokens.start) + with_options * sum(map(len, funcy.cat(tokens.option_groups)))

    def collate(self, questions: Sequence[Question]) -> DecisionBatch:
        rows, plan = questions or [_BLANK], _Plan()
        encoded = [self.encode(question) for question in rows]
        question_slots, option_slots, memories = zip(
            *(plan.add(one, self.config.options_apart) for one in encoded), strict=True
        )
        columns, starts = plan.lay_out()
        memory = [
            np.concatenate([starts[i] + np.arange(len(plan.sequences[i][0].ids)) for i in one]) for one in memories
        ]
        tokens, positions, sequences, branches, slots, chunks = torch.from_numpy(columns)
        return DecisionBatch(
            *(tokens, positions, sequences, branches, slots, chunks),
            slots.flatten().bincount(),
            torch.tensor(question_slots),
            _padded(option_slots, 0),
            _padded(memory, -1),
            torch.tensor([TYPES.index(question.type) for question in rows]),
            _padded([question.target or [0.0] * len(question.names) for question in rows], 0.0).float(),
            n_targets=len(questions),
            n_cut=sum(one.is_cut for one in encoded),
        )

    def _ids(self, text: str) -> _Ids:
        return tuple(self._backend.encode(text, add_special_tokens=False).ids)

    def _encode_option(self, name: str, description: str) -> _Ids:
        words = name.replace("_", " ") + (f": {description}" if description else "")
        return (self._marker, *self._ids(words), self._separator)


class _Plan:
    """A batch's sequences. A chunk, or an option that stands apart, is there once however many rows have it."""

    def __init__(self) -> None:
        self.sequences: list[list[_Piece]] = []
        self._n_slots = 0
        self._chunks: dict[tuple[int, _Ids], int] = {}
        self._options: dict[_Ids, int] = {}

    def add(self, tokens: Tokens, options_apart: bool) -> tuple[int, list[int], list[int]]:
        """The row's slot, its options' slots, and the sequences whose first piece its markers attend to."""
        memory, question_slot, option_slots = [len(self.sequences)], self._new_slot(), []
        self.sequences.append([_Piece(tokens.start, slot=question_slot)])
        for number, group in enumerate(tokens.option_groups):
            if number and not options_apart:
                self.sequences.append([_Piece(tokens.start)])
            for branch, option in enumerate(group, 1):
                if not options_apart:
                    self.sequences[-1].append(_Piece(option, len(tokens.start), branch, self._new_slot()))
                elif option not in self._options:
                    self._options[option] = self._new_slot()
                    self.sequences.append([_Piece(option, slot=self._n_slots)])
                option_slots.append(self._options[option] if options_apart else self._n_slots)
        for place, chunk in enumerate(tokens.chunks, 1):
            if (place, chunk) not in self._chunks:
                self._chunks[place, chunk] = len(self.sequences)
                self.sequences.append([_Piece(chunk, chunk=place)])
            memory.append(self._chunks[place, chunk])
        return question_slot, option_slots, memory

    def lay_out(self) -> tuple[np.ndarray, list[int]]:
        """The batch's first six fields, and where each sequence starts. The longest goes first, wherever it fits."""
        lengths = np.array([sum(len(piece.ids) for piece in pieces) for pieces in self.sequences])
        width = max(lengths.max(), min(_MIN_WIDTH, lengths.sum()))
        used, starts = np.zeros(len(lengths), int), [0] * len(lengths)
        for i in np.argsort(-lengths, kind="stable"):
            line = np.argmax(used + lengths[i] <= width)
            starts[i] = line * width + used[line]
            used[line] += lengths[i]
        columns = np.zeros((6, np.count_nonzero(used) * width), np.int64)
        columns[2] = -1
        for i, (pieces, start) in enumerate(zip(self.sequences, starts, strict=True)):
            for ids, first_position, *labels in pieces:
                part = columns[:, start : start + len(ids)]
                part[0], part[1], part[2:].T[:] = ids, first_position + np.arange(len(ids)), (i, *labels)
                start += len(ids)
        return columns.reshape(6, -1, width), starts

    def _new_slot(self) -> int:
        self._n_slots += 1
        return self._n_slots


def _padded(rows: Sequence[Any], filler: float) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True, filler)

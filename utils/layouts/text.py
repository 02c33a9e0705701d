"""Text: one stream, in which each token predicts the next."""

from functools import cached_property
from typing import Any

import funcy
import numpy as np

from ..data.batch import NOTHING, Row, RowShape, StoredRow, text_row
from ..data.contexts import Given
from ..data.folder import Data
from ..data.processor import Processor
from ..data.samples import Sample
from ..errors import UserError
from ..text.chat import encode_chat_prompt
from ..text.messages import question_turns, take_options, takes_template, with_options
from ..text.template import Conversation
from .layout import Drafts, Layout, Prompt, Request

_ALL = 1 << 30
_FOR_FRAMES = ("allow_artist", "allow_cover", "infill_augment", "dropout_semantic", "suppress_text", "text_dropout")


class Text(Layout):
    model_type = "llama"
    holds_recordings = False

    def __init__(self, shape: RowShape, processor: Processor) -> None:
        super().__init__(shape, processor)
        reason = "it needs recordings (a 'file_name' column) and an audio model, and this one writes text"
        self.unsupported |= dict.fromkeys((*_FOR_FRAMES, "cut_prompts"), reason)

    @staticmethod
    def is_for(shape: RowShape, processor: Processor) -> bool:
        return not shape.audio_streams

    @cached_property
    def ends(self) -> list[int]:
        """The ids that end a sample."""
        return self.tokenizer.ends

    def stored_prompt(self, data: Data, split: str, place: int) -> dict[str, Any]:
        row = data.splits[split][place]
        return {"text": self.tokenizer.decode_start(row.frames[: row.spans[0, 0], 0])}

    def stored_reply(self, row: StoredRow) -> Sample:
        reply = row.frames[row.spans[0, 0] :, 0]
        return {"text": self.tokenizer.decode_continuation(reply[: len(reply) - (reply[-1] in self.ends)])}

    def rows(self, sides: list[StoredRow]) -> list[Row]:
        """If the longest reply doesn't fit, the prompt loses its start, down to half the block, and then replies
        lose their ends. So the sides keep the same prompt, and something to score.
        """
        room = self.shape.block_size + 1  # the last token is only a target
        prompt_room = self._room_for_prompt(sides)
        fitted = []
        for row in sides:
            prompt_length = row.spans[0, 0]
            first = max(0, prompt_length - prompt_room) if prompt_length else -1
            places = np.arange(first, min(len(row.frames), first + room))
            if first > 0 and row.frames[0, 0] == self.bos_id:
                places[0] = 0
            fitted.append(text_row(row, places, self.end_id, is_cut=first > 0 or first + room < len(row.frames)))
        return fitted

    def lengths(self, index: np.ndarray, loss_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        whole = index["length"] - (loss_starts > 0)
        return whole, np.minimum(whole, self.shape.block_size)

    def misfit(self, sides: list[StoredRow], may_cut: bool, frame_rate: float | None) -> str | None:
        if not may_cut and max(row.spans[0, 0] for row in sides) > self._room_for_prompt(sides):
            return f"would lose some of their prompt at block_size={self.shape.block_size}"
        return None

    def _room_for_prompt(self, sides: list[StoredRow]) -> int:
        longest_reply = max(len(row.frames) - row.spans[0, 0] for row in sides)
        return max(self.shape.block_size + 1 - longest_reply, (self.shape.block_size + 1) // 2)

    def _request(self, prompt: Prompt, may_cut: bool) -> Request:
        if prompt.context:
            raise UserError("only an audio model takes an audio context. Leave it out.")
        if isinstance(prompt.text, str) and takes_template(self.tokenizer, prompt.text, prompt.chat):
            prompt = as_chat(prompt)
        ids = self._encode(prompt.text)
        self._require_known(ids, self.shape.block_size)
        return Request(ids, self._encode(""))

    def _encode(self, text: str | Conversation) -> list[int]:
        ids = self.tokenizer.encode_start(text) if isinstance(text, str) else encode_chat_prompt(self.tokenizer, text)
        return ids or [self.end_id]

    @property
    def n_drawn_ids(self) -> dict[str, int]:
        return {"text": self.shape.text_codebook_size}

    def n_draws(self, seconds: float, n_tokens: int) -> int:
        return n_tokens

    def room_after(self, request: Request) -> int:
        return self.shape.block_size + 1 - len(request.prompt)

    def start(self, prompt: list[int], given: Given | None) -> np.ndarray:
        return np.array(prompt, np.int64)[:, None]

    def drafts(self, requests: list[Request], limit: int | None) -> Drafts:
        return _TextDrafts(np.minimum(funcy.lmap(self.room_after, requests), limit or _ALL), self.ends)

    def sample(self, request: Request, ids: np.ndarray, limit: int | None) -> Sample:
        drawn = ids[:, 0].tolist()
        has_ended = drawn[-1] in self.ends
        text = self.tokenizer.decode_continuation(drawn[: len(drawn) - has_ended])
        return {"is_cut": not has_ended, "text": text, "prompt_ids": request.prompt, "ids": drawn}

    def drawn_row(self, number: int, request: Request, sample: Sample) -> Row:
        tokens = np.array([*request.prompt, *sample["ids"]])[:, None]
        targets = np.array([NOTHING] * (len(request.prompt) - 1) + sample["ids"])[:, None]
        return Row(number, tokens[:-1], targets, sample["is_cut"])


class _TextDrafts:
    def __init__(self, lengths: np.ndarray, ends: list[int]) -> None:
        self._lengths = lengths
        self._ends = ends
        self.n_steps = int(lengths.max())
        self._ids = np.zeros((len(lengths), self.n_steps, 1), np.int64)

    def append(self, rows: np.ndarray, steps: np.ndarray, picks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._ids[rows, steps] = picks
        has_ended = np.isin(picks[:, 0], self._ends)
        self._lengths[rows[has_ended]] = steps[has_ended] + 1
        return picks, steps + 1 < self._lengths[rows]

    def result(self, row: int, n_steps: int = _ALL) -> np.ndarray:
        """With the end, if it came."""
        return self._ids[row, : min(n_steps, self._lengths[row])]


def as_chat(prompt: Prompt) -> Prompt:
    row = dict(prompt.fields)
    turns = with_options(question_turns(str(prompt.text)), take_options(row))
    return prompt._replace(text=turns, fields=row)

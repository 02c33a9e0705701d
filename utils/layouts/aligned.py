"""Aligned speech: the first stream stays on a token of the prompt or advances, and each position reads that token.

So no token can be skipped, or said twice. utils/audio/wrapping_codecs.py finds that stream for a recording.

    text        a b   . a a b .
    semantic_0      _ > = > >       > advances, and = stays
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ..data.batch import NOTHING, Row, RowShape
from ..data.contexts import ARTIST, Context, room_for
from ..data.processor import Processor
from ..data.samples import Sample
from ..errors import UserError
from .delay import Delay, DelayDrafts
from .layout import Drafts, Prompt, Request

STAY, ADVANCE = 0, 1
_FRAMES_FOR_A_TOKEN = 3  # with some to spare
_LONGEST_STAY = 20  # frames. Below a temperature of 1, a voice that has stayed too long would go on staying


class Aligned(Delay):
    says_whole_prompt = True
    usual_settings: ClassVar[dict[str, Any]] = {
        "hears_itself": False,
        "start_from_codec": True,
        "semantic_shift_factor": 3,  # so that a frame's sound knows the next token
        "coarse_shift_factor": 0,
        "semantic_codebook_weight": 1.0,
        "last_codebook_weight": 1.0,
    }

    def __init__(self, shape: RowShape, processor: Processor) -> None:
        super().__init__(shape, processor)
        del self.unsupported["hears_itself"]
        names = ("infill_augment", "dropout_semantic", "suppress_text", "window_seconds")
        self.unsupported |= dict.fromkeys(names, "this data is aligned, so each row says all of its prompt, in order")

    @staticmethod
    def is_for(shape: RowShape, processor: Processor) -> bool:
        return shape.is_aligned or bool(processor.codec and processor.codec.is_aligned)

    def shape_fields(self, earlier: RowShape, longest_prompt: int) -> dict[str, Any]:
        return {"is_aligned": True, "hears_itself": earlier.hears_itself}

    def prompt_ids(
        self, text: str, row: Mapping[str, Any], context: Context | None = None, codes: np.ndarray | None = None
    ) -> list[int]:
        if context and (context.continue_from or context.infill_audio):
            raise UserError("an aligned row says all of its prompt, so it can't continue or mend a clip. Drop that.")
        return super().prompt_ids(text, row, context, codes)

    def _rearranged(self, row: Row, prompt: Any, n_context: int) -> Row:
        """Give each audio position the token that is being said. Before and after the words, there is none."""
        inputs = row.tokens[min(len(prompt), self.shape.t_text) :]
        position = np.arange(len(inputs))
        inputs[(inputs[:, 1] == ADVANCE) & (position <= n_context), 1] = STAY  # a reference comes with no alignment
        n_advances = np.cumsum(inputs[:, 1] == ADVANCE)
        inputs[:, 0] = np.array([NOTHING, *map(int, prompt), NOTHING])[n_advances.clip(max=len(prompt) + 1)]
        if not self.shape.hears_itself:
            inputs[:, 2:][position[:, None] - self.shape.delays[1:] > n_context] = NOTHING
        return row

    def _request(self, prompt: Prompt, may_cut: bool) -> Request:
        request = super()._request(prompt, may_cut)
        if not request.prompt:
            raise UserError("it has nothing to say. Give it some words.")
        return request

    def _reads_by_sentence(self, prompt: Prompt) -> bool:
        return not prompt.context or prompt.context.is_only_a_voice

    def _room_for_a_sentence(self, prompt: Prompt) -> int:
        n_context = room_for(ARTIST, self.shape.max_frames) if prompt.context else 0
        return min(self.shape.t_text, (self.shape.max_frames - n_context) // _FRAMES_FOR_A_TOKEN)

    @property
    def usual_sampling(self) -> dict[str, Any]:
        """Whisper understands a steady pace best. Above 0, a prompt's samples still differ."""
        return {} if self.shape.hears_itself else {"temperature": 0.1, "draws_durations": True}

    def temperatures(self, temperature: float, coarse_temperature: float | None) -> dict[str, float]:
        """Draws that nothing follows up on are just noise."""
        is_greedy = coarse_temperature is None and not self.shape.hears_itself
        return super().temperatures(temperature, 0.0 if is_greedy else coarse_temperature)

    def drafts(self, requests: list[Request], limit: int | None) -> Drafts:
        return _AlignedDrafts(self, requests, limit)

    def sample(self, request: Request, ids: np.ndarray, limit: int | None) -> Sample:
        return {"token_frames": np.bincount(ids[:, 0].cumsum()).tolist()} | super().sample(request, ids, limit)


class _AlignedDrafts(DelayDrafts):
    """It knows where each row is in its prompt. Only past the last token can a row end."""

    def __init__(self, layout: Aligned, requests: list[Request], limit: int | None) -> None:
        super().__init__(layout, requests, limit)
        self._hears_itself = layout.shape.hears_itself
        self._places = np.zeros(len(requests), np.int64)
        self._n_stayed = np.zeros(len(requests), np.int64)
        self._last = np.array([len(request.prompt) + 1 for request in requests])  # the silence after the words
        self._said = np.full((len(requests), self._last.max() + 1), NOTHING)
        for said, request in zip(self._said, requests, strict=True):
            said[1 : 1 + len(request.prompt)] = request.prompt

    def append(self, rows: np.ndarray, steps: np.ndarray, picks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A draw that isn't STAY moves on: to the next token, or from the last place to the end."""
        onward = np.where(self._places[rows] == self._last[rows], self.ends[0], ADVANCE)
        stays = (picks[:, 0] == STAY) & (self._hears_itself | (self._n_stayed[rows] < _LONGEST_STAY))
        self._n_stayed[rows] = (self._n_stayed[rows] + 1) * stays
        picks[:, 0] = np.where(stays, STAY, onward)
        self._places[rows] += (picks[:, 0] == ADVANCE) & (self.n_context[rows] + steps < self.lengths[rows])
        inputs, is_going = super().append(rows, steps, picks)
        inputs[:, 0] = self._said[rows, self._places[rows]]
        if not self._hears_itself:
            inputs[:, 2:][steps[:, None] >= self.delays[1:]] = NOTHING
        return inputs, is_going

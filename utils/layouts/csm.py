"""Sesame's CSM: each turn is its speaker and words, and then whole frames with no delay, up to a frame of zeros.

A stored row has the earlier turns' frames as its context, and placeholders for them in its prompt.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..data.batch import NOTHING, Row, RowShape
from ..data.contexts import Context, EarlierTurn
from ..data.processor import Processor, SpeechFormat
from ..data.samples import Sample
from ..errors import UserError
from ..text.tokenizer import Tokenizer
from .delay import Delay, DelayDrafts
from .layout import Drafts, Layout, Prompt, Request

_TOKENS = ("<|begin_of_text|>", "<|end_of_text|>", "<|AUDIO|>", "<|audio_eos|>")
_SPARE_IDS = 3  # of each head, in the published model
_NO_PLACE_FOR = ("infill_augment", "dropout_semantic", "suppress_text", "allow_artist", "allow_cover", "text_dropout")


class Csm(Delay):
    model_type = "csm"
    says_whole_prompt = True
    wraps_prompt = True

    def __init__(self, shape: RowShape, processor: Processor) -> None:
        super().__init__(shape, processor)
        self._format = processor.speech_format
        self._turn_ids = shape.turn_ids or (self._format and self._format.turn_ids) or []  # of a frame, and of an end
        self.n_drawn_ends = len(self.ends) - 1
        self.unsupported |= dict.fromkeys(_NO_PLACE_FOR, "CSM's rows have no place for it: see earlier_turns")
        self.unsupported["guidance_scale"] = "CSM has no empty prompt to steer away from"

    @staticmethod
    def is_for(shape: RowShape, processor: Processor) -> bool:
        return bool(shape.turn_ids or processor.speech_format)

    def shape_fields(self, earlier: RowShape, longest_prompt: int) -> dict[str, Any]:
        if not self.shape.depth_decoder or max(self.shape.delays):
            raise UserError("The data is laid out for CSM, with a depth decoder and no shifts. Add --depth_n_layer=2.")
        if longest_prompt > self.shape.t_text:
            raise UserError(f"CSM's prompts hold its earlier turns, and can't be cut. Set t_text to {longest_prompt}.")
        n_spare_ids = earlier.n_spare_ids if earlier.turn_ids else _SPARE_IDS
        return {"turn_ids": self._turn_ids, "n_spare_ids": n_spare_ids}

    def prompt_ids(
        self, text: str, row: Mapping[str, Any], context: Context | None = None, codes: np.ndarray | None = None
    ) -> list[int]:
        marks: Any = [] if codes is None else np.flatnonzero(codes[:, 0] == self.ends[0])  # one ends each turn
        ids: list[int] = []
        for turn, length in zip(_earlier_turns(context, row), np.diff(marks, prepend=-1), strict=True):
            ids += self._words(turn.text, turn.speaker) + self._turn_ids[:1] * (length - 1) + self._turn_ids[1:]
        return ids + self._words(text, row.get("speaker"))

    def _words(self, text: str, speaker: Any) -> list[int]:
        assert self._format
        name = ("" if speaker is None else str(speaker).strip()).removesuffix(".0") or "0"  # as pandas may write it
        if not name.isdecimal():
            raise UserError(f"CSM numbers its speakers, and this one is {name!r:.40}. Give speaker as 0, 1 and so on.")
        if re.match(r"\[\d+\]", text):
            raise UserError("its text starts with a speaker's number, which we add. Give that as speaker.")
        in_ascii = "".join(str(int(digit)) for digit in name)  # full-width digits would be another speaker
        ids = self._format.words(self.tokenizer, text, in_ascii)
        if set(self._turn_ids) & set(ids):
            raise UserError(f"its text spells {' or '.join(_TOKENS[2:])}, which stand for sound. Remove that.")
        return ids

    def _rearranged(self, row: Row, prompt: Any, n_context: int) -> Row:
        """The context's frames move into the prompt, whose last token starts the audio. An end becomes zeros."""
        n = min(len(prompt), self.shape.t_text)
        ends = np.array([NOTHING - 1, *self.ends])
        tokens, targets = (np.where(ids == ends, 0, ids) for ids in (row.tokens, row.targets))
        first = n + 1 + n_context
        places = np.flatnonzero(np.isin(tokens[:n, 0], self._turn_ids))
        tokens[places] = tokens[n + 1 : n + 1 + len(places)]
        targets[n - 1] = targets[first - 1]
        return row._replace(tokens=np.delete(tokens, np.s_[n:first], 0), targets=np.delete(targets, np.s_[n:first], 0))

    requests = Layout.requests  # nothing is ever cut, so there is nothing to remark on

    def _request(self, prompt: Prompt, may_cut: bool) -> Request:
        _earlier_turns(prompt.context, prompt.fields)  # to refuse them before any is encoded
        given = prompt.context.encode(self.processor.codec, self.ends.tolist()) if prompt.context else None
        ids = self.prompt_ids(str(prompt.text).strip(), prompt.fields, prompt.context, given.context if given else None)
        request = Request(ids, self.prompt_ids("", {}), given=given)
        self._require_known(ids, self.shape.t_text)
        if self.room_after(request) < 1:
            raise UserError(f"its context has {request.n_context} frames, which fill t_audio. Shorten it.")
        return request

    @property
    def n_drawn_ids(self) -> dict[str, int]:
        return self.shape.audio_streams

    def drafts(self, requests: list[Request], limit: int | None) -> Drafts:
        return _CsmDrafts(self, requests, limit)

    def sample(self, request: Request, ids: np.ndarray, limit: int | None) -> Sample:
        return {"prompt_ids": request.prompt} | super().sample(request, ids, limit)


class _CsmDrafts(DelayDrafts):
    def append(self, rows: np.ndarray, steps: np.ndarray, picks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As transformers has it, the last code of the frame of zeros doesn't count."""
        picks[~picks[:, :-1].any(axis=1) & (steps > 0), 0] = self.ends[0]
        return super().append(rows, steps, picks)


def _earlier_turns(context: Context | None, row: Mapping[str, Any]) -> Sequence[EarlierTurn]:
    """A `reference_audio` is one, by the same speaker."""
    said = str(row.get("reference_text") or "").strip()
    if said and not (context and context.reference_audio):
        raise UserError("it has a reference_text, and no reference_audio that says it. Add that, or drop the text.")
    if context is None or context.earlier_turns:
        return context.earlier_turns if context else ()
    if not (context.reference_audio and context.is_only_a_voice):
        raise UserError("CSM's only contexts are earlier_turns and reference_audio. Leave this one out.")
    if not said:
        raise UserError("CSM reads a reference as an earlier turn, with its words. Give those as reference_text.")
    return [EarlierTurn(context.reference_audio, said, row.get("speaker"))]


def csm_format(tokenizer: Tokenizer) -> SpeechFormat:
    names = (tokenizer.settings.get("bos_token"), tokenizer.settings["eos_token"], *_TOKENS[2:])
    if None in (ids := [tokenizer.id_of(name or "") for name in names]):
        raise UserError(f"CSM's tokenizer needs a bos_token, and {' and '.join(_TOKENS[2:])}. Restore its files.")
    start, end, *turn_ids = map(int, ids)  # type: ignore[arg-type]
    return SpeechFormat(before_text=[start], after_text=[end], with_speaker="[{speaker}]{text}", turn_ids=turn_ids)


def as_csm(processor: Processor) -> Processor:
    tokenizer, codec, speech = processor.tokenizer, processor.codec, processor.speech_format
    if speech and speech.turn_ids:
        return processor
    if speech or not (tokenizer and tokenizer.gives_text_back and codec) or codec.is_aligned:
        raise UserError("speech_format=csm takes plain text tokens and a codec, with no phonemes and no align.")
    tokenizer = tokenizer.with_tokens(_TOKENS, bos_token=_TOKENS[0], eos_token=_TOKENS[1])
    return Processor(tokenizer, codec, csm_format(tokenizer))

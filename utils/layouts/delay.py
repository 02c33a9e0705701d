"""The delay pattern: the prompt, one position of filler, and then all streams at once, each later one a little behind.

text        a b c
semantic_0        _ 0 1 2 E _       _ is filler, which is never scored, and E is the end token
coarse_0          _ _ 0 1 2 E
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.batch import NOTHING, Row, RowShape, StoredRow, in_spans
from ..data.conditioning import holds_for_any_window
from ..data.contexts import NAMES, Context, Given, without_context
from ..data.folder import Data
from ..data.processor import Processor
from ..data.samples import Sample
from ..errors import UserError
from .layout import Drafts, Layout, Prompt, Request

if TYPE_CHECKING:
    from ..audio.codec import Codec

_ALL = 1 << 30
_CONTINUED_SHARE = 2 / 3  # of a row: the most that is read of a clip to continue


def delay(frames: np.ndarray, delays: list[int], filler: np.ndarray | int) -> np.ndarray:
    """(frames, streams) -> (frames + the longest delay, streams), with stream s moved `delays[s]` later."""
    delayed = np.full((len(frames) + max(delays), len(delays)), filler)
    delayed[np.arange(len(frames))[:, None] + delays, np.arange(len(delays))] = frames
    return delayed


def undo_delay(delayed: np.ndarray, delays: list[int]) -> np.ndarray:
    return delayed[np.arange(len(delayed) - max(delays))[:, None] + delays, np.arange(len(delays))]


class Delay(Layout):
    def __init__(self, shape: RowShape, processor: Processor) -> None:
        super().__init__(shape, processor)
        self.ends = np.array(list(shape.audio_streams.values()))  # each stream's end token; the next id is its filler
        self.n_drawn_ends = 1  # the first stream decides where a clip ends, and the others are given their ends
        self.unsupported["repetition_penalty"] = "it is for models that write one stream of ids"

    @staticmethod
    def is_for(shape: RowShape, processor: Processor) -> bool:
        return True

    @property
    def player(self) -> "Codec | None":
        """A speech encoder's stream alone has no sound."""
        codec = self.processor.codec
        return codec if codec and len(self.ends) > codec.n_silent_streams else self.processor.decoder

    def prompt_ids(
        self, text: str, row: Mapping[str, Any], context: Context | None = None, codes: np.ndarray | None = None
    ) -> list[int]:
        if context and context.earlier_turns:
            raise UserError("earlier_turns are for CSM. Give this model a reference_audio in their place.")
        return super().prompt_ids(text, row)

    def stored_prompt(self, data: Data, split: str, place: int) -> dict[str, Any]:
        if self.tokenizer.gives_text_back and not self.wraps_prompt:
            return {"text": self.tokenizer.decode_start(data.splits[split][place].prompt)}
        return super().stored_prompt(data, split, place)

    def stored_reply(self, row: StoredRow) -> Sample:
        is_cut = bool(len(row.spans) and row.spans[-1, 1] < len(row.frames))
        return {"is_cut": is_cut, "codes": without_context(row.frames, self.ends[0]).tolist()}

    def rows(self, sides: list[StoredRow]) -> list[Row]:
        return [self._row(side) for side in sides]

    def _row(self, row: StoredRow) -> Row:
        """Only the frames in its spans are scored. `stored_row` sets those, and data/conditioning.py shifts them."""
        frames = row.frames[: self.shape.max_frames, : len(self.ends)].astype(np.int64)
        is_scored = in_spans(np.arange(len(frames)), row.spans)
        is_too_long = len(row.frames) >= self.shape.max_frames
        if not is_too_long:
            has_ended = row.spans[-1, 1] >= len(frames)
            frames, is_scored = np.vstack([frames, self.ends]), np.append(is_scored, has_ended)
        prompt = row.prompt[: self.shape.t_text]
        tokens, targets = self._positions(prompt, frames, np.where(is_scored[:, None], frames, NOTHING))
        if self.shape.use_text_loss and len(prompt):
            targets[: len(prompt) - 1, 0] = prompt[1:]
        is_cut = is_too_long or 0 < len(prompt) < len(row.prompt)
        return self._rearranged(Row(row.number, tokens, targets, is_cut), row.prompt, max(0, row.spans[0, 0]))

    def _positions(self, prompt: Any, frames: np.ndarray, scored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, each (positions, input streams). `scored` is `frames`, with NOTHING for no target."""
        delayed = delay(frames, self.shape.delays, self.ends + 1)
        tokens, targets = np.full((2, len(prompt) + len(delayed), 1 + len(self.ends)), NOTHING)
        tokens[: len(prompt), 0] = prompt
        tokens[len(prompt), 1:] = self.ends + 1
        tokens[len(prompt) + 1 :, 1:] = delayed[:-1]
        targets[len(prompt) :, 1:] = delay(scored, self.shape.delays, NOTHING)
        return tokens, targets

    def _rearranged(self, row: Row, prompt: Any, n_context: int) -> Row:
        """The last step of every row, in training and in sampling. Layouts that build on this one differ here."""
        return row

    def lengths(self, index: np.ndarray, loss_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        audio = index["length"] + 1 + max(self.shape.delays)
        prompt = index["prompt_length"] * (self.shape.t_text > 0)
        return audio + prompt, np.minimum(audio, self.shape.t_audio) + np.minimum(prompt, self.shape.t_text)

    def misfit(self, sides: list[StoredRow], may_cut: bool, frame_rate: float | None) -> str | None:
        if self.shape.t_text and max(len(row.prompt) for row in sides) > self.shape.t_text:
            return f"have a prompt longer than t_text={self.shape.t_text}"
        long = [row for row in sides if row.spans[-1, 1] >= self.shape.max_frames and not may_cut]
        if not all(holds_for_any_window(len(row.prompt), len(row.frames), self, frame_rate) for row in long):
            return f"are longer than t_audio={self.shape.t_audio}, under what may be a transcript"
        return None

    def requests(
        self,
        prompts: Sequence[Prompt],
        say: Callable[[str], None],
        may_cut: bool = False,
        by_sentence: bool | None = False,
    ) -> list[Request]:
        requests = super().requests(prompts, say, may_cut, by_sentence)
        if not (self.shape.t_text or may_cut) and any(prompt.text for prompt in prompts):
            raise UserError(
                "This model was trained with no prompts (suppress_text, or t_text=0), and reads none. Leave the "
                "prompt out, or add --cut_prompts=True."
            )
        if may_cut and (n_long := sum(map(self._is_too_long, prompts))):
            say(f"note: {n_long:,} prompts are cut to t_text={self.shape.t_text} tokens")
        kinds = {prompt.context.kind for prompt in prompts if prompt.context}
        for name in (NAMES[kind] for kind in kinds if kind and NAMES[kind] not in self.shape.trained_contexts):
            say(f"warning: the model wasn't pretrained with {name}, so it may not know what to do with that context")
        if n_cut := sum(request.given.is_cut for request in requests if request.given):
            say(f"note: of {n_cut:,} contexts the model reads only as much as its training rows had room for")
        return requests

    def _request(self, prompt: Prompt, may_cut: bool) -> Request:
        t_text, room = self.shape.t_text, self.shape.max_frames
        ids = self.prompt_ids(str(prompt.text).strip() if t_text else "", prompt.fields, prompt.context)
        if 0 < t_text < len(ids) and not may_cut:
            raise UserError(
                f"it has {len(ids)} tokens, and the model was trained on at most t_text={t_text}. "
                "Shorten or split it, or add --cut_prompts=True."
            )
        self._require_known(ids[:t_text], t_text)
        given = prompt.context.encode(self.processor.codec, self.ends.tolist(), room) if prompt.context else None
        most = int(_CONTINUED_SHARE * room)
        if given and self.reads_tags and prompt.context and not prompt.context.kind and len(given.context) > most:
            given = given._replace(context=given.context[-most:], is_cut=True)  # a song goes on from its end
        if given and len(given.context) >= room:
            raise UserError(f"its context has {len(given.context)} frames, and the model holds {room}. Cut it.")
        return Request(ids[:t_text], self.tokenizer.encode_start("")[:t_text], given=given)

    def _is_too_long(self, prompt: Prompt) -> bool:
        return 0 < self.shape.t_text < len(self.tokenizer.encode_start(str(prompt.text).strip()))

    def _reads_by_sentence(self, prompt: Prompt) -> bool:
        is_speech = not self.tokenizer.gives_text_back and (not prompt.context or prompt.context.is_only_a_voice)
        return is_speech and self._is_too_long(prompt)

    @property
    def n_drawn_ids(self) -> dict[str, int]:
        return {stream: size + (i == 0) for i, (stream, size) in enumerate(self.shape.audio_streams.items())}

    def n_draws(self, seconds: float, n_tokens: int) -> int:
        return round(seconds * (self.player.frame_rate if self.player else 25))

    def room_after(self, request: Request) -> int:
        return self.shape.max_frames - request.n_context

    def start(self, prompt: list[int], given: Given | None) -> np.ndarray:
        frames = np.vstack([given.context, self.ends]) if given else self.ends[None]
        tokens, targets = (ids[: len(prompt) + len(frames)] for ids in self._positions(prompt, frames, frames))
        return self._rearranged(Row(0, tokens, targets), prompt, len(frames) - 1).tokens

    def drafts(self, requests: list[Request], limit: int | None) -> Drafts:
        return DelayDrafts(self, requests, limit)

    def sample(self, request: Request, ids: np.ndarray, limit: int | None) -> Sample:
        sample: Sample = {"is_cut": len(ids) >= min(self.room_after(request), limit or _ALL)}
        if request.given:
            context, before, after, _ = request.given
            sample |= {"context_codes": context.tolist(), "new_frames": [len(before), len(before) + len(ids)]}
            ids = np.vstack([before, ids, after])
        return sample | {"codes": ids.tolist()}

    def drawn_row(self, number: int, request: Request, sample: Sample) -> Row:
        drawn = sample["codes"][slice(*sample.get("new_frames", [None]))]
        frames = np.array([*sample.get("context_codes", ()), *drawn, self.ends])
        scored = frames.copy()
        scored[: request.n_context] = NOTHING
        scored[-1, 0 if sample["is_cut"] else self.n_drawn_ends :] = NOTHING
        tokens, targets = self._positions(request.prompt, frames, scored)
        length = np.flatnonzero((targets != NOTHING).any(axis=1))[-1] + 1
        row = Row(number, tokens[:length], targets[:length], sample["is_cut"])
        return self._rearranged(row, request.prompt, request.n_context)


class DelayDrafts:
    """Around the clip, each stream is given what training gave it, whatever it draws."""

    def __init__(self, layout: Delay, requests: list[Request], limit: int | None) -> None:
        shape = layout.shape
        self.delays = np.array(shape.delays)
        self.ends = layout.ends
        self.n_context = np.array([request.n_context for request in requests])
        self.lengths = np.minimum(shape.max_frames, self.n_context + (limit or shape.max_frames))
        self.n_steps = int((self.lengths - self.n_context).max()) + max(shape.delays)
        self._grid = np.full((len(requests), self.n_context.max() + self.n_steps, len(self.ends)), self.ends + 1)
        for grid, request in zip(self._grid, requests, strict=True):
            if request.given:
                grid[: request.n_context + max(shape.delays)] = delay(
                    request.given.context, shape.delays, self.ends + 1
                )

    def append(self, rows: np.ndarray, steps: np.ndarray, picks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        position = self.n_context[rows] + steps
        self.lengths[rows] = np.minimum(self.lengths[rows], np.where(picks[:, 0] == self.ends[0], position, _ALL))
        frame = position[:, None] - self.delays
        length = self.lengths[rows, None]
        cases = [frame < self.n_context[rows, None], frame < length, frame == length]
        codes = np.select(cases, [self._grid[rows, position], picks, self.ends], self.ends + 1)
        self._grid[rows, position] = codes
        return np.column_stack([np.full(len(rows), NOTHING), codes]), frame.min(axis=1) + 1 < length[:, 0]

    def result(self, row: int, n_steps: int = _ALL) -> np.ndarray:
        longest = self.delays.max()
        stop = min(self.lengths[row] + longest, max(longest, self.n_context[row] + n_steps))
        return undo_delay(self._grid[row, :stop], self.delays.tolist())[self.n_context[row] :]

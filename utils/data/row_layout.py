"""How a stored row becomes the positions that a model reads: streams, lengths and the delay pattern."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from utils.audio.aligned_codec import ADVANCE, STAY
from utils.data.shards import StoredRow

NOTHING = -1  # no input in this stream at this position, or no target


@dataclass(frozen=True, kw_only=True)
class Streams:
    """What the data decides. A text model has no audio streams."""

    text_codebook_size: int
    semantic_n_codebooks: int = 0
    semantic_codebook_size: int = 0
    coarse_n_codebooks: int = 0
    coarse_codebook_size: int = 0

    @cached_property
    def audio_streams(self) -> dict[str, int]:
        """Name -> codebook size. That number is also the stream's end token, and the next is its filler."""
        semantic = {f"semantic_{i}": self.semantic_codebook_size for i in range(self.semantic_n_codebooks)}
        return semantic | {f"coarse_{i}": self.coarse_codebook_size for i in range(self.coarse_n_codebooks)}

    @cached_property
    def input_streams(self) -> list[str]:
        return ["text", *self.audio_streams]


@dataclass(frozen=True, kw_only=True)
class RowLayout(Streams):
    block_size: int
    t_text: int = 0
    t_audio: int = 0
    semantic_shift_factor: int = 0
    coarse_shift_factor: int = 0
    use_text_loss: bool = False
    is_aligned: bool = False  # each audio position also reads the token that its first stream has reached
    hears_itself: bool = True
    depth_decoder: dict[str, Any] | None = None  # the fields of the model's config in which its own blocks differ
    turn_ids: list[int] | None = None  # of CSM's layout: the text ids that stand for an earlier turn's frames and end
    n_spare_ids: int = 1  # that an audio stream's head scores after its codes: our end token, or CSM's unused ones

    @cached_property
    def scored_streams(self) -> list[str]:
        return [*self.audio_streams, *(["text"] if self.use_text_loss or not self.audio_streams else [])]

    @cached_property
    def delays(self) -> list[int]:
        coarse = [self.semantic_shift_factor + i * self.coarse_shift_factor for i in range(self.coarse_n_codebooks)]
        return [0] * self.semantic_n_codebooks + coarse

    @cached_property
    def depth_streams(self) -> list[str]:
        """The streams of a frame that a position writes in order. The depth decoder writes all but the first."""
        last = [name for name, lag in zip(self.audio_streams, self.delays, strict=True) if lag == max(self.delays)]
        return last if self.depth_decoder else []

    @cached_property
    def n_ids(self) -> dict[str, int]:
        """That each stream's head scores."""
        return {"text": self.text_codebook_size} | {s: n + self.n_spare_ids for s, n in self.audio_streams.items()}

    @cached_property
    def n_drawn_ids(self) -> dict[str, int]:
        """That a sampler chooses from. Only the first audio stream draws an end token, and CSM has none."""
        audio = {s: n + (i == 0 and not self.turn_ids) for i, (s, n) in enumerate(self.audio_streams.items())}
        return audio or {"text": self.text_codebook_size}

    def table_size(self, stream: str) -> int:
        """With an audio stream's filler, and padded."""
        return math.ceil((self.n_ids[stream] + (stream != "text")) / 64) * 64

    @cached_property
    def max_frames(self) -> int:
        """Room in each audio stream, for frames and the end token."""
        return self.t_audio - max(self.delays)

    def stream_weights(self, semantic_codebook_weight: float, last_codebook_weight: float) -> list[float]:
        """One for each scored stream, with sum 1. Text counts like the first coarse stream."""
        semantic = np.linspace(1, last_codebook_weight, self.semantic_n_codebooks) * semantic_codebook_weight
        coarse = np.linspace(1, last_codebook_weight, self.coarse_n_codebooks)
        weights = np.array([*semantic, *coarse, 1.0][: len(self.scored_streams)])
        return (weights / weights.sum()).tolist()


class Row(NamedTuple):
    number: int
    tokens: np.ndarray  # (positions, input streams)
    targets: np.ndarray  # (positions, input streams): what each position predicts
    is_cut: bool = False
    is_cropped: bool = False  # it is only counted


def delay(frames: np.ndarray, delays: list[int], filler: np.ndarray | int) -> np.ndarray:
    """(frames, streams) -> (frames + the longest delay, streams), with stream s moved `delays[s]` later."""
    delayed = np.full((len(frames) + max(delays), len(delays)), filler)
    delayed[np.arange(len(frames))[:, None] + delays, np.arange(len(delays))] = frames
    return delayed


def undo_delay(delayed: np.ndarray, delays: list[int]) -> np.ndarray:
    return delayed[np.arange(len(delayed) - max(delays))[:, None] + delays, np.arange(len(delays))]


def audio_row(layout: RowLayout, row: StoredRow) -> Row:
    """The prompt, one position of filler that starts the audio, then the delayed frames."""
    ends = np.array(list(layout.audio_streams.values()))
    frames = row.frames[: layout.max_frames, : len(ends)].astype(np.int64)
    is_scored = _in_spans(np.arange(len(frames)), row.spans)
    is_cut = len(row.frames) >= layout.max_frames
    if not is_cut:
        has_ended = row.spans[-1, 1] >= len(frames)  # a sample that was cut off is scored to just before its end
        frames, is_scored = np.vstack([frames, ends]), np.append(is_scored, has_ended)
    delayed = delay(frames, layout.delays, ends + 1)
    prompt = row.prompt[: layout.t_text]
    n = len(prompt)
    tokens, targets = np.full((2, n + len(delayed), 1 + len(ends)), NOTHING)
    tokens[:n, 0] = prompt
    tokens[n, 1:] = ends + 1
    tokens[n + 1 :, 1:] = delayed[:-1]
    targets[n:, 1:] = delay(np.where(is_scored[:, None], frames, NOTHING), layout.delays, NOTHING)
    if layout.use_text_loss and n:
        targets[: n - 1, 0] = prompt[1:]
    laid_out = Row(row.number, tokens, targets, is_cut or 0 < n < len(row.prompt))
    return as_the_model_reads(layout, laid_out, row.prompt, n_context=max(0, row.spans[0, 0]))


def as_the_model_reads(layout: RowLayout, row: Row, prompt: np.ndarray | list[int], n_context: int) -> Row:
    """Turn a plain audio row into an aligned model's, or into CSM's."""
    n = min(len(prompt), layout.t_text)
    if layout.is_aligned:
        _follow_prompt(layout, row.tokens[n:], prompt, n_context)
    if not layout.turn_ids:
        return row
    ends = np.array([NOTHING - 1, *layout.audio_streams.values()])
    tokens, targets = (np.where(ids == ends, 0, ids) for ids in (row.tokens, row.targets))  # CSM ends on zeros
    first = n + 1 + n_context  # the frames before it move into the prompt, whose last token starts the audio
    places = np.flatnonzero(np.isin(tokens[:n, 0], layout.turn_ids))
    tokens[places] = tokens[n + 1 : n + 1 + len(places)]
    targets[n - 1] = targets[first - 1]
    return row._replace(tokens=np.delete(tokens, np.s_[n:first], 0), targets=np.delete(targets, np.s_[n:first], 0))


def _follow_prompt(layout: RowLayout, inputs: np.ndarray, prompt: np.ndarray | list[int], n_context: int) -> None:
    """Give an aligned row's audio `inputs` the token that is being said. Before and after the words, there is none."""
    position = np.arange(len(inputs))
    inputs[(inputs[:, 1] == ADVANCE) & (position <= n_context), 1] = STAY  # a reference comes with no alignment
    n_advances = np.cumsum(inputs[:, 1] == ADVANCE)
    inputs[:, 0] = np.array([NOTHING, *map(int, prompt), NOTHING])[n_advances.clip(max=len(prompt) + 1)]
    if not layout.hears_itself:
        inputs[:, 2:][position[:, None] - layout.delays[1:] > n_context] = NOTHING


def text_row(row: StoredRow, places: np.ndarray, end_id: int, is_cut: bool = False) -> Row:
    """The tokens at `places`, each predicting the next. Place -1 is the end of the text before."""
    ids = np.where(places < 0, end_id, row.frames[places, 0].astype(np.int64))
    targets = np.where(_in_spans(places, row.spans), ids, NOTHING)
    return Row(row.number, ids[:-1, None], targets[1:, None], is_cut)


def text_rows(rows: list[StoredRow], block_size: int, end_id: int, bos_id: int | None) -> list[Row]:
    """Fit a row, or both sides of a pair, into the block.

    If the longest reply doesn't fit, the prompt loses its start, down to half the block, and then replies
    lose their ends. So the sides keep the same prompt, and something to score.
    """
    room, prompt_room = block_size + 1, room_for_prompt(rows, block_size)  # the last token is only a target
    fitted = []
    for row in rows:
        prompt_length = row.spans[0, 0]
        first = max(0, prompt_length - prompt_room) if prompt_length else -1
        places = np.arange(first, min(len(row.frames), first + room))
        if first > 0 and row.frames[0, 0] == bos_id:
            places[0] = 0
        fitted.append(text_row(row, places, end_id, is_cut=first > 0 or first + room < len(row.frames)))
    return fitted


def room_for_prompt(rows: list[StoredRow], block_size: int) -> int:
    longest_reply = max(len(row.frames) - row.spans[0, 0] for row in rows)
    return max(block_size + 1 - longest_reply, (block_size + 1) // 2)


def _in_spans(places: np.ndarray, spans: np.ndarray) -> np.ndarray:
    return np.searchsorted(spans.ravel(), places, side="right") % 2 == 1

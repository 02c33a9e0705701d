"""The sampler, for text and for delayed audio streams: rows leave when they end, and waiting ones take their places.

A step draws all streams of all rows on the device, and then copies those ids to the host, which keeps the drafts.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import funcy
import numpy as np
import torch
from torch import Tensor

from utils.data.batch import to_device
from utils.data.row_layout import NOTHING
from utils.errors import UserError
from utils.nn.drafts import AudioDrafts, Request, TextDrafts
from utils.nn.kv_cache import KVCache, Prefill
from utils.nn.linear import FrozenLinear
from utils.nn.sampling import Sampling, draw, penalised

_FIRST_STEPS = 32  # that the cache has room for. It then doubles, since most samples end long before the limit


class Sampler:
    def __init__(self, model: Any, dtype: torch.dtype = torch.float32, is_compiled: bool = False) -> None:
        """If the model `is_compiled`, steps on CUDA are padded to a few shapes, and each is captured as a graph."""
        n_ids, later = model.config.n_drawn_ids, model.config.depth_streams[1:]
        weights = {stream: model.head(stream).weight[:n] for stream, n in n_ids.items()}
        self.model, self.dtype, self._is_compiled = model, dtype, is_compiled
        self.device = next(iter(weights.values())).device
        self.is_static = is_compiled and self.device.type == "cuda"
        self._depth_heads = [FrozenLinear(weights.pop(stream), None, self.device, dtype) for stream in later]
        together = list(weights.values())
        self._heads = FrozenLinear(torch.cat(together) if together[1:] else together[0], None, self.device, dtype)
        sizes = torch.tensor(funcy.lmap(len, together), device=self.device)[:, None]
        ids = torch.arange(max(map(len, together)), device=self.device)
        self._is_padding = ids >= sizes  # (streams, ids)
        self._places = (sizes.cumsum(0) - sizes + ids).masked_fill(self._is_padding, 0).flatten()
        self._first_end = funcy.first(model.config.audio_streams.values())

    def generate(
        self, requests: list[Request], sampling: Sampling, text_ends: list[int], batch_size: int | None = None
    ) -> list[np.ndarray]:
        """For audio, (frames, streams) of the new codes. For text, (tokens, 1), with the end if it came."""
        sampling.check(self.model.config)
        if not requests:
            return []
        drafts = funcy.last(self._steps(requests, sampling, text_ends, batch_size or len(requests)))
        return funcy.lmap(drafts.result, range(len(requests)))

    def stream(self, request: Request, sampling: Sampling, text_ends: list[int]) -> Iterator[np.ndarray]:
        """The same for one request, in pieces."""
        n_given = 0
        for n_steps, drafts in enumerate(self._steps([request], sampling, text_ends, 1), 1):
            if len(piece := drafts.result(0, n_steps)[n_given:]):
                n_given += len(piece)
                yield piece

    @torch.inference_mode()
    def _steps(
        self, requests: list[Request], sampling: Sampling, text_ends: list[int], n_slots: int
    ) -> Iterator[AudioDrafts | TextDrafts]:
        layout, limit = self.model.config, sampling.max_new_tokens
        drafts: AudioDrafts | TextDrafts
        if layout.audio_streams:
            drafts = AudioDrafts(layout, requests, limit)
        else:
            drafts = TextDrafts(layout, requests, limit, text_ends)
        slots = _Slots(self, requests, drafts, sampling, min(n_slots, len(requests)))
        while True:
            with self.autocast():  # which mustn't reach the caller's code between steps
                if not slots.refill():
                    return
                slots.step()
            yield drafts

    def logits(self, hidden: Tensor, guidance_scale: float, is_first_draw: Tensor) -> Tensor:
        """(rows, streams, ids), without a depth decoder's streams."""
        logits = _guided(self._heads(hidden), guidance_scale)
        if self._first_end is None:
            return logits[:, None]
        if not self.model.config.turn_ids:
            logits[:, self._first_end].masked_fill_(is_first_draw, -torch.inf)  # no clip is empty
        by_stream = logits.index_select(1, self._places).view(-1, *self._is_padding.shape)
        return by_stream.masked_fill_(self._is_padding, -torch.inf)

    def rest_of_frame(
        self, hidden: Tensor, picks: Tensor, cache: KVCache, draw_from: Callable[[Tensor, int], Tensor], scale: float
    ) -> Tensor:
        """`picks` with the depth decoder's streams. `draw_from` gets logits, and the place of their first stream."""

        def step(x: Tensor, k: int) -> Tensor:
            positions = torch.full((len(x),), k, device=self.device)
            return self.model.depth(x, positions, cache.at(positions, k + 1))

        step(hidden, 0)
        for k, (stream, head) in enumerate(zip(self.model.config.depth_streams, self._depth_heads, strict=False), 1):
            codes = picks[:, -1:].clamp(min=0).expand(-1, len(hidden) // len(picks)).flatten()
            logits = _guided(head(step(self.model.embeddings[stream](codes), k)), scale)
            picks = torch.cat([picks, draw_from(logits[:, None], picks.shape[1])], dim=1)
        return picks

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def uncompiled(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager") if self._is_compiled else nullcontext()


def _guided(logits: Tensor, scale: float) -> Tensor:
    """With guidance, each sample has two rows: with its prompt, and without."""
    logits = logits.float()
    return logits if scale == 1 else logits[1::2] + scale * (logits[::2] - logits[1::2])


class _Slots:
    """The requests that are being written, in the first slots. A slot has a row of the cache, or with guidance two."""

    def __init__(
        self, sampler: Sampler, requests: list[Request], drafts: AudioDrafts | TextDrafts, sampling: Sampling, n: int
    ) -> None:
        self._sampler, self._drafts, self._sampling = sampler, drafts, sampling
        layout, device = sampler.model.config, sampler.device
        self._n_sides = 1 if sampling.guidance_scale == 1 else 2
        sides = [[request.prompt, request.blank_prompt][: self._n_sides] for request in requests]
        self._starts = [[drafts.start(i, prompt) for prompt in prompts] for i, prompts in enumerate(sides)]
        self._seeds = [request.seed for request in requests]
        self._temperatures = torch.tensor([*sampling.temperatures(layout).values()], device=device).float()
        self._n_entered = 0
        self._n_live = 0
        self._requests = np.zeros(n, np.int64)  # the place of each slot's
        self._is_going = np.zeros(n, bool)
        self._steps = np.zeros(n, np.int64)
        self._positions = np.zeros((n, self._n_sides), np.int64)
        self._tokens = np.zeros((n, self._n_sides, len(layout.input_streams)), np.int64)
        self._uniforms = np.zeros((n, drafts.n_steps, len(self._temperatures)), np.float32)
        n_penalised = layout.text_codebook_size if sampling.repetition_penalty != 1 else 0
        self._is_seen = torch.zeros(n, n_penalised, dtype=torch.bool, device=device)
        longest = max(len(start) for starts in self._starts for start in starts)
        self._most_columns = longest + drafts.n_steps
        n_columns = self._most_columns if sampler.is_static else min(self._most_columns, longest + _FIRST_STEPS)
        self._cache = KVCache(layout, n * self._n_sides, n_columns, sampler.dtype, device)
        self._depth_cache = None
        if layout.depth_decoder:
            shape = (n * self._n_sides, len(layout.depth_streams))
            self._depth_cache = KVCache(layout.depth_config, *shape, sampler.dtype, device)
        self._prefilled: dict[bytes, int] = {}  # a start -> its place in `_prefill`
        self._graphs: dict[tuple[int, int], Callable[..., Tensor]] = {}
        self._graph_memory = torch.cuda.graph_pool_handle() if sampler.is_static and device.type == "cuda" else None

    def refill(self) -> bool:
        """Give free slots to waiting requests, or else to the last live ones. Return whether any is live."""
        if entering := np.flatnonzero(~self._is_going)[: len(self._starts) - self._n_entered].tolist():
            self._enter(np.array(entering))
        self._n_live = n = int(self._is_going.sum())
        if len(gaps := np.flatnonzero(~self._is_going[:n])):
            last = n + np.flatnonzero(self._is_going[n:])
            self._cache.move(self._rows(last), self._rows(gaps), int(self._positions[last].max()))
            for values in (self._requests, self._is_going, self._steps, self._positions, self._tokens, self._uniforms):
                values[gaps] = values[last]
            if self._is_seen.numel():
                self._is_seen[gaps] = self._is_seen[last]
            self._is_going[last] = False
        return n > 0

    def step(self) -> None:
        n = n_slots = self._n_live
        n_columns = int(self._positions[:n].max()) + 1
        if self._sampler.is_static:  # the slots past the live ones draw too, for nothing
            n_slots = min(1 << (n - 1).bit_length(), len(self._steps))
            n_columns = min(1 << max(n_columns - 1, _FIRST_STEPS).bit_length(), self._most_columns)
            self._steps[n:] = self._positions[n:] = 0
        elif n_columns > self._cache.n_columns:
            self._cache.grow(min(2 * n_columns, self._most_columns))
        steps = self._steps[:n_slots]
        inputs = (self._tokens[:n_slots], self._positions[:n_slots], self._uniforms[range(n_slots), steps], steps == 0)
        decode = self._replayed if self._graph_memory else self._decode
        picks = decode(n_columns, *(to_device(values, self._sampler.device) for values in inputs))
        ids = picks[:n].cpu().numpy()
        if ids.min() < 0:
            raise UserError(
                "The model's logits aren't finite, so nothing can be drawn. Use float32 or bfloat16 in place of "
                "float16, or if its training diverged, an earlier checkpoint and a lower learning_rate."
            )
        tokens, self._is_going[:n] = self._drafts.append(self._requests[:n], steps[:n], ids)
        self._tokens[:n] = tokens[:, None]
        if self._sampler.model.config.is_aligned:
            self._tokens[:n, 1:, 0] = NOTHING  # guidance's side without a prompt
        self._positions[:n] += 1
        self._steps[:n] += 1

    def _decode(self, n_columns: int, tokens: Tensor, positions: Tensor, uniforms: Tensor, is_first: Tensor) -> Tensor:
        """All that the device does in a step: (slots, streams) of ids."""
        positions, sampling = positions.flatten(), self._sampling
        hidden = self._sampler.model.hidden(tokens.flatten(0, 1), positions, self._cache.at(positions, n_columns))

        def draw_from(logits: Tensor, first: int) -> Tensor:
            own = slice(first, first + logits.shape[1])
            return draw(logits, uniforms[:, own], self._temperatures[own], sampling.top_k, sampling.top_p)

        logits = self._sampler.logits(hidden, sampling.guidance_scale, is_first)
        if self._is_seen.numel():
            is_seen = self._is_seen[: len(logits)]
            picks = draw_from(penalised(logits, is_seen[:, None], sampling.repetition_penalty), 0)
            is_seen.scatter_(1, picks.clamp(min=0), True)
            return picks
        picks = draw_from(logits, 0)
        if self._depth_cache:
            picks = self._sampler.rest_of_frame(hidden, picks, self._depth_cache, draw_from, sampling.guidance_scale)
        return picks

    def _replayed(self, n_columns: int, *inputs: Tensor) -> Tensor:
        shape = (len(inputs[0]), n_columns)
        if shape not in self._graphs:
            self._graphs[shape] = _captured(funcy.partial(self._decode, n_columns), inputs, self._graph_memory)
        return self._graphs[shape](*inputs)

    def _enter(self, slots: np.ndarray) -> None:
        """A start's last position is its first step's input, and the rest goes into the cache."""
        first = self._n_entered
        self._n_entered += len(slots)
        starts = funcy.lcat(self._starts[first : self._n_entered])
        if any(start.tobytes() not in self._prefilled for start in starts):
            coming = {start.tobytes(): start[:-1] for start in funcy.cat(self._starts[first:][: len(self._steps)])}
            self._prefilled = {key: place for place, key in enumerate(coming)}
            with self._sampler.uncompiled():  # its shapes change every time
                self._prefill = Prefill(self._sampler.model, list(coming.values()), self._sampler.device)
        places = np.array([self._prefilled[start.tobytes()] for start in starts])
        self._cache.fill(self._rows(slots), self._prefill, places)
        self._requests[slots] = range(first, self._n_entered)
        self._is_going[slots] = True
        self._steps[slots] = 0
        self._positions[slots] = np.reshape([len(start) - 1 for start in starts], (len(slots), -1))
        self._tokens[slots] = np.reshape([start[-1] for start in starts], (len(slots), self._n_sides, -1))
        for slot, seed in zip(slots, self._seeds[first : self._n_entered], strict=True):
            np.random.default_rng(seed).random(dtype=np.float32, out=self._uniforms[slot])
        for slot, start in zip(slots, starts[:: self._n_sides], strict=True) if self._is_seen.numel() else ():
            self._is_seen[slot] = False
            self._is_seen[slot, start[start >= 0]] = True

    def _rows(self, slots: np.ndarray) -> np.ndarray:
        return (slots[:, None] * self._n_sides + range(self._n_sides)).ravel()


def _captured(work: Callable[..., Tensor], example: tuple[Tensor, ...], memory: Any) -> Callable[..., Tensor]:
    """`work` as a CUDA graph. Doing a step twice writes the same keys twice, so the trial run does no harm."""
    fixed = [tensor.clone() for tensor in example]
    work(*fixed)  # compiling and tuning can't be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):  # NCCL and the prefetcher go on
        output = work(*fixed)

    def replay(*inputs: Tensor) -> Tensor:
        for target, source in zip(fixed, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return output

    return replay

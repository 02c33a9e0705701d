"""The sampler, for every layout: rows leave when they end, and waiting ones take their places.

A step draws all streams of all rows on the device, and then copies those ids to the host, which keeps the drafts.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

import funcy
import numpy as np
import torch
from torch import Tensor

from ..data.batch import NOTHING, to_device
from ..errors import UserError
from ..layouts.layout import Drafts, Layout, Request
from .frozen import FrozenLinear, state_dtype
from .kv_cache import KVCache, Prefill

_FIRST_STEPS = 32  # that the cache has room for. It then doubles, since most samples end long before the limit


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    guidance_scale: float = 1.0
    max_new_tokens: int | None = None  # or frames; None: as many as fit
    coarse_temperature: float | None = None  # None: temperature
    repetition_penalty: float = 1.0
    draws_durations: bool = False  # of an aligned voice: see `moves_on`

    @classmethod
    def of(cls, settings: Mapping[str, Any], published: Mapping[str, Any]) -> "Sampling":
        """A setting that is None is the model's `published` one, if it has that."""
        given = {field.name: settings[field.name] for field in fields(cls) if settings.get(field.name) is not None}
        follows_temperature = {"coarse_temperature": None} if "temperature" in given else {}
        return cls(**{**published, **follows_temperature, **given})


def published_sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    """What a generation_config.json states. As in transformers, the settings of a draw count only with do_sample."""
    names = {"repetition_penalty": "repetition_penalty"}
    if generation.get("do_sample"):
        names |= {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p"}
        names["coarse_temperature"] = "depth_decoder_temperature"
    return {ours: generation[theirs] for ours, theirs in names.items() if generation.get(theirs) is not None}


def published_for(layout: Layout) -> dict[str, Any]:
    """A model of our own may have an imported one's tokenizer, and none of its habits."""
    is_imported = layout.shape.max_position_embeddings and layout.model_type and layout.processor.tokenizer
    return (published_sampling(layout.tokenizer.generation) if is_imported else {}) | layout.usual_sampling


def penalised(logits: Tensor, is_seen: Tensor, penalty: float) -> Tensor:
    """Keskar et al. 2019: the logit of an id that the row holds already moves down by that factor."""
    return torch.where(is_seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def draw(logits: Tensor, uniforms: Tensor, temperatures: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """(rows, streams, ids), and a number from [0, 1) for each row and stream -> (rows, streams).

    `temperatures` is (streams,), and where it is 0 the likeliest id is taken. That one always survives the filters.
    Logits that aren't finite give -1.
    """
    highest, likeliest = logits.max(dim=2, keepdim=True)
    is_greedy = temperatures == 0
    logits = (logits - highest).div_((temperatures + is_greedy)[:, None])
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(min(top_k or logits.shape[2], logits.shape[2]))
    probabilities = logits.softmax(dim=2)
    if top_p < 1:
        probabilities *= probabilities.cumsum(dim=2) - probabilities < top_p
    cumulative = probabilities.cumsum_(dim=2)
    # Never the total itself, which would land on a trailing id of no probability.
    thresholds = uniforms[..., None].clamp(max=1 - 1e-6) * cumulative[..., -1:]
    picks = torch.searchsorted(cumulative, thresholds, right=True).clamp_(max=cumulative.shape[2] - 1)
    picks = picks if ids is None else ids.gather(2, picks)
    return torch.where(is_greedy, likeliest[..., 0], picks[..., 0]).masked_fill_(~highest[..., 0].isfinite(), -1)


def moves_on(logits: Tensor, uniforms: Tensor, patience: Tensor, temperature: float) -> Tensor:
    """An aligned voice's first stream, in which id 0 stays on a token: (rows, ids) -> (rows,). It updates `patience`.

    A draw at each frame makes some sounds too short to hear, and cooling it makes others drag. So each token gets one
    exponential draw, and lasts until the surprise of staying has used that up. At a temperature of 1 this is the
    model's own distribution, and at 0 each sound has a typical length.
    """
    fresh = (-torch.log1p(-uniforms)) ** temperature
    patience.copy_(torch.where(patience > 0, patience, fresh) + logits.log_softmax(dim=1)[:, 0])
    return patience <= 0


class Sampler:
    def __init__(
        self, model: Any, layout: Layout, dtype: torch.dtype = torch.float32, is_compiled: bool = False
    ) -> None:
        self.layout = layout
        n_ids, later = layout.n_drawn_ids, model.config.depth_streams[1:]
        weights = {stream: model.head(stream).weight[:n] for stream, n in n_ids.items()}
        self.model, self._is_compiled = model, is_compiled
        self.device = next(iter(weights.values())).device
        self.dtype = state_dtype(self.device, dtype, pack=not is_compiled)
        self._depth_heads = [FrozenLinear(weights.pop(stream), None, self.device, dtype) for stream in later]
        together = list(weights.values())
        self._heads = FrozenLinear(torch.cat(together) if together[1:] else together[0], None, self.device, dtype)
        sizes = torch.tensor(funcy.lmap(len, together), device=self.device)[:, None]
        ids = torch.arange(max(map(len, together)), device=self.device)
        self._is_padding = ids >= sizes  # (streams, ids)
        self._places = (sizes.cumsum(0) - sizes + ids).masked_fill(self._is_padding, 0).flatten()
        self._first_end = funcy.first(model.config.audio_streams.values())
        self._draws_an_end = len(together[0]) > (self._first_end or 0)

    def generate(self, requests: list[Request], sampling: Sampling, batch_size: int | None = None) -> list[np.ndarray]:
        """Each request's draws, as (new frames or tokens, streams)."""
        if not requests:
            return []
        drafts = funcy.last(self._steps(requests, sampling, batch_size or len(requests)))
        return funcy.lmap(drafts.result, range(len(requests)))

    def stream(self, request: Request, sampling: Sampling) -> Iterator[np.ndarray]:
        """The same for one request, in pieces."""
        n_given = 0
        for n_steps, drafts in enumerate(self._steps([request], sampling, 1), 1):
            if len(piece := drafts.result(0, n_steps)[n_given:]):
                n_given += len(piece)
                yield piece

    @torch.inference_mode()
    def _steps(self, requests: list[Request], sampling: Sampling, n_slots: int) -> Iterator[Drafts]:
        drafts = self.layout.drafts(requests, sampling.max_new_tokens)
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
        if self._draws_an_end:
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

    def __init__(self, sampler: Sampler, requests: list[Request], drafts: Drafts, sampling: Sampling, n: int) -> None:
        self._sampler, self._drafts, self._sampling = sampler, drafts, sampling
        config, device = sampler.model.config, sampler.device
        self._n_sides = 1 if sampling.guidance_scale == 1 else 2
        self._starts = [
            [sampler.layout.start(prompt, one.given) for prompt in (one.prompt, one.blank_prompt)[: self._n_sides]]
            for one in requests
        ]
        self._seeds = [request.seed for request in requests]
        temperatures = sampler.layout.temperatures(sampling.temperature, sampling.coarse_temperature)
        self._temperatures = torch.tensor([*temperatures.values()], device=device).float()
        self._n_entered = 0
        self._n_live = 0
        self._requests = np.zeros(n, np.int64)  # the place of each slot's
        self._is_going = np.zeros(n, bool)
        self._steps = np.zeros(n, np.int64)
        self._positions = np.zeros((n, self._n_sides), np.int64)
        self._tokens = np.zeros((n, self._n_sides, len(config.input_streams)), np.int64)
        self._uniforms = np.zeros((n, drafts.n_steps, len(self._temperatures)), np.float32)
        n_penalised = config.text_codebook_size if sampling.repetition_penalty != 1 else 0
        self._is_seen = torch.zeros(n, n_penalised, dtype=torch.bool, device=device)
        self._patience = torch.zeros(n, device=device)
        longest = max(len(start) for starts in self._starts for start in starts)
        self._most_columns = longest + drafts.n_steps
        n_columns = min(self._most_columns, longest + _FIRST_STEPS)
        self._cache = KVCache(config, n * self._n_sides, n_columns, sampler.dtype, device)
        self._depth_cache = None
        if config.depth_decoder:
            shape = (n * self._n_sides, len(config.depth_streams))
            self._depth_cache = KVCache(config.depth_config, *shape, sampler.dtype, device)
        self._prefilled: dict[bytes, int] = {}  # a start -> its place in `_prefill`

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
            if self._sampling.draws_durations:
                self._patience[gaps] = self._patience[last]
            self._is_going[last] = False
        return n > 0

    def step(self) -> None:
        n = self._n_live
        n_columns = int(self._positions[:n].max()) + 1
        if n_columns > self._cache.n_columns:
            self._cache.grow(min(2 * n_columns, self._most_columns))
        steps = self._steps[:n]
        inputs = (self._tokens[:n], self._positions[:n], self._uniforms[range(n), steps], steps == 0)
        picks = self._decode(n_columns, *(to_device(values, self._sampler.device) for values in inputs))
        ids = picks.cpu().numpy()
        if ids.min() < 0:
            raise UserError(
                "The model's logits aren't finite, so nothing can be drawn. Use float32 or bfloat16 in place of "
                "float16, or if its training diverged, an earlier checkpoint and a lower learning_rate."
            )
        tokens, self._is_going[:n] = self._drafts.append(self._requests[:n], steps, ids)
        self._tokens[:n] = tokens[:, None]
        if self._sampler.model.config.audio_streams:
            self._tokens[:n, 1:, 0] = NOTHING  # guidance's other side reads no text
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
        if sampling.draws_durations:
            moves = moves_on(logits[:, 0], uniforms[:, 0], self._patience[: len(picks)], sampling.temperature)
            picks[:, 0] = torch.where(picks[:, 0] < 0, -1, moves)
        if self._depth_cache:
            picks = self._sampler.rest_of_frame(hidden, picks, self._depth_cache, draw_from, sampling.guidance_scale)
        return picks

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
        self._patience[slots] = 0
        self._positions[slots] = np.reshape([len(start) - 1 for start in starts], (len(slots), -1))
        self._tokens[slots] = np.reshape([start[-1] for start in starts], (len(slots), self._n_sides, -1))
        for slot, seed in zip(slots, self._seeds[first : self._n_entered], strict=True):
            np.random.default_rng(seed).random(dtype=np.float32, out=self._uniforms[slot])
        for slot, start in zip(slots, starts[:: self._n_sides], strict=True) if self._is_seen.numel() else ():
            self._is_seen[slot] = False
            self._is_seen[slot, start[start >= 0]] = True

    def _rows(self, slots: np.ndarray) -> np.ndarray:
        return (slots[:, None] * self._n_sides + range(self._n_sides)).ravel()

"""What pretraining does to a recording: choose its window, give it a context, and hide some of its inputs.

Every choice is drawn from (seed, epoch, row), and from the index alone, so a row's size is known without reading it.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from ..files import read_json
from .batch import NOTHING, Row, RowLayout
from .contexts import ARTIST, COVER, INFILL, marked, room_for
from .folder import Data
from .order import uniform
from .shards import Split

NONE = -1


def holds_for_any_window(n_tokens: Any, n_frames: Any, layout: RowLayout, frame_rate: float | None) -> Any:
    """Whether a row's prompt is a title or tags. Speech has several tokens a second, and those have under one."""
    seconds = np.maximum(n_frames / (frame_rate or 25), 1)
    return (n_tokens * (layout.shape.t_text > 0) <= seconds) & (not layout.says_whole_prompt)


class Chances(NamedTuple):
    artist: float = 0.0
    cover: float = 0.0
    infill: float = 0.0
    no_semantic: float = 0.0
    no_prompt: float = 0.0
    no_depth: float = 0.0  # of each frame, where the others are of a row
    no_tag: float = 0.0  # of each tag. A row's size counts them all


class _Draws(NamedTuple):
    """An array each, with an entry for each row."""

    kind: np.ndarray  # of its context; 0: none
    source: np.ndarray  # the row that the context comes from
    start: np.ndarray  # the frames of the context there; for infill, those of the span
    stop: np.ndarray
    first: np.ndarray  # the row's own window
    last: np.ndarray
    n_prompt: np.ndarray
    hides_semantic: np.ndarray
    n_positions: np.ndarray


@dataclass(frozen=True)
class Conditioning:
    split: Split
    layout: RowLayout
    seed: int
    chances: Chances = Chances()  # noqa: RUF009 (immutable)
    artists: np.ndarray | None = None  # these two are by row number, so they also hold for a node's share
    originals: np.ndarray | None = None
    keeps_start: bool = False  # of a long row, as evaluation does
    frame_rate: float | None = None
    takes_any_window: bool = False  # whatever a row's prompt may be

    def sizes(self, places: np.ndarray, epoch: int) -> np.ndarray:
        return self._draw(places, epoch).n_positions

    def rows(self, places: np.ndarray, epoch: int) -> list[Row]:
        shape, rows = self.layout.shape, []
        ends = np.array(list(shape.audio_streams.values()))
        for place, *draws in zip(places, *self._draw(places, epoch), strict=True):
            kind, source, start, stop, first, last, n_prompt, hides_semantic, _ = draws
            stored = self.split[place]
            own = stored.frames[:, : len(ends)]
            frames, spans = own[first:last], stored.spans - first
            if kind == INFILL:
                frames = np.vstack([marked(own[stop:last], INFILL, ends), own[first:stop]])
                spans = np.array([[len(frames) - (stop - start), len(frames)]])
            elif kind:
                context = marked(self.split[source].frames[start:stop], kind, ends)
                frames, spans = np.vstack([context, frames]), spans.clip(min=0) + len(context)
            prompt = stored.prompt[:n_prompt]
            if self.chances.no_tag:
                rng = np.random.default_rng([self.seed, epoch, stored.number, 1])
                prompt = self.layout.with_fewer_tags(prompt, self.chances.no_tag, rng)
            (row,) = self.layout.rows([stored._replace(frames=frames, spans=spans, prompt=prompt)])
            if hides_semantic:
                semantic = row.tokens[:, 1 : 1 + shape.semantic_n_codebooks]
                semantic[semantic < shape.semantic_codebook_size] = NOTHING  # marks stay
            if self.chances.no_depth:
                dice = np.random.default_rng([self.seed, epoch, row.number]).random(len(row.targets))
                row.targets[dice < self.chances.no_depth, 1 - len(shape.depth_streams) :] = NOTHING
            rows.append(row)
        return rows

    def _draw(self, places: np.ndarray, epoch: int) -> _Draws:
        index, chances, room = self.split.index[places], self.chances, self.layout.shape.max_frames
        dice = iter(uniform(index["number"], 10, self.seed, epoch))

        def below(limit: np.ndarray) -> np.ndarray:
            return (next(dice) * np.maximum(limit, 1)).astype(np.int64)

        length, is_plain = index["length"], self.split.spans[index["span_start"], 0] == 0  # no context of its own
        original, colleague = self._original_of(index["number"]), self._colleague_of(places, next(dice))
        is_drawn = [next(dice) < chance for chance in (chances.cover, chances.artist, chances.infill)]
        is_possible = [original != NONE, colleague != NONE, length > 0]
        kind = np.select(list(np.array(is_drawn) & is_possible & is_plain), [COVER, ARTIST, INFILL], 0)
        source = np.select([kind == COVER, kind == ARTIST], [original, colleague], places)
        available = self.split.index["length"][source]
        most = np.select([kind == COVER, kind == ARTIST], [room_for(COVER, room), room_for(ARTIST, room)], 0)
        n_context = np.minimum(available, most)

        is_free = (
            holds_for_any_window(index["prompt_length"], length, self.layout, self.frame_rate) | self.takes_any_window
        )
        # Under a transcript, a context gets only the room that the whole row leaves.
        spare = np.where(is_free, room, room - length - 1 - kind)
        kind = np.where(spare >= (kind != INFILL), kind, 0)
        n_context = np.minimum(n_context, spare) * (kind > 0)
        # A span is scored up to its end token, so an infilled row leaves a frame for that.
        n_own = np.minimum(length, room - n_context - kind - (kind == INFILL))
        first = below(length - n_own + 1) * is_plain * is_free * (not self.keeps_start)
        n_span = 1 + below(n_own // 2)
        slack = np.where(kind == INFILL, n_own - n_span, available - n_context)
        start = np.where(kind == COVER, np.minimum(first, slack), below(slack + 1) + first * (kind == INFILL))
        stop = start + np.where(kind == INFILL, n_span, n_context)

        n_prompt = np.where(next(dice) < chances.no_prompt, int(self.layout.bos_id is not None), index["prompt_length"])
        n_audio = np.minimum(n_context + kind + n_own + 1, room) + max(self.layout.shape.delays)
        n_positions = np.minimum(n_prompt, self.layout.shape.t_text) + n_audio
        hides_semantic = next(dice) < chances.no_semantic
        return _Draws(kind, source, start, stop, first, first + n_own, n_prompt, hides_semantic, n_positions)

    def _original_of(self, numbers: np.ndarray) -> np.ndarray:
        if self.originals is None:
            return np.full(len(numbers), NONE)
        wanted = self.originals[numbers]
        return np.where(wanted == NONE, NONE, np.searchsorted(self._numbers, wanted))

    def _colleague_of(self, places: np.ndarray, dice: np.ndarray) -> np.ndarray:
        """Another row of the same artist, if there is one."""
        if self.artists is None:
            return np.full(len(places), NONE)
        by_artist, artists, seats = self._by_artist
        own = artists[seats[places]]
        first, stop = np.searchsorted(artists, own), np.searchsorted(artists, own, side="right")
        others = stop - first - 1
        seat = first + (seats[places] - first + 1 + (dice * others).astype(np.int64)) % (others + 1)
        return np.where((own != NONE) & (others > 0), by_artist[seat], NONE)

    @cached_property
    def _numbers(self) -> np.ndarray:
        return np.ascontiguousarray(self.split.index["number"])

    @cached_property
    def _by_artist(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows sorted by artist, their artists, and each row's seat in that order."""
        assert self.artists is not None
        artists = self.artists[self._numbers]
        order = np.argsort(artists, kind="stable")
        return order, artists[order], np.argsort(order)


def read_artists(data: Data, split: str) -> np.ndarray:
    """A number for each row's `artist`, or else its `speaker`, within its data set."""
    path, datasets = data.notes.get(split, {}).get("metas"), data.splits[split].index["dataset"]
    artists, numbers = np.full(len(datasets), NONE), dict[tuple[int, str], int]()
    if path is None:
        return artists
    with path.open("rb") as file:
        try:
            for row, (line, dataset) in enumerate(zip(filter(bytes.strip, file), datasets, strict=True)):
                meta = json.loads(line)
                names = (str(meta[key]).strip() for key in ("artist", "speaker") if meta.get(key) is not None)
                if name := next(filter(None, names), None):
                    artists[row] = numbers.setdefault((int(dataset), name), len(numbers))
        except (ValueError, AttributeError):
            raise UserError(f"{path} doesn't hold one JSON object for each row. Prepare the data again.") from None
    return artists


def read_originals(data: Data, split: str) -> np.ndarray:
    """The row that each row is a cover of."""
    path, originals = data.notes.get(split, {}).get("info"), np.full(len(data.splits[split]), NONE)
    if path is None or "covers" not in data.datasets.values():
        return originals
    try:
        for entry in (entry for entry in read_json(path).values() if entry.get("task") == "covers"):
            for original, covers in entry.get("idx_map", {}).items():
                originals[[cover for cover in covers if cover != int(original)]] = range(len(originals))[int(original)]
    except (AttributeError, IndexError, TypeError, ValueError):
        raise UserError(f"{path} has an idx_map that isn't one of row numbers. Prepare the data again.") from None
    return originals


def families(originals: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """A label for each row, shared by rows that are linked by any chain of covers and equal `groups`."""
    _, members = np.unique(np.arange(len(originals)) if groups is None else groups, return_inverse=True)
    labels, covers = np.arange(len(originals)), np.flatnonzero(originals != NONE)
    ours, theirs = members[covers], members[originals[covers]]
    while (labels[ours] != labels[theirs]).any():
        np.minimum.at(labels, ours, labels[theirs])
        np.minimum.at(labels, theirs, labels[ours])
    return labels[members]

"""Audio that a row reads before its target, and that is never scored.

A context is frames of codes, then a mark that says what they were. The target follows at once:

    artist:  an excerpt              end | target
    cover:   the original     filler end | target
    infill:  what follows the span   filler filler end, what precedes it | target
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import UserError

if TYPE_CHECKING:
    from ..audio.codec import Codec

ARTIST, COVER, INFILL = 1, 2, 3  # also the length of each one's mark
NAMES = {ARTIST: "allow_artist", COVER: "allow_cover", INFILL: "infill_augment"}
_SHARES = {ARTIST: 4, COVER: 2, INFILL: 4}  # each takes at most one in so many of a row's frames; infill, on each side


def marked(frames: np.ndarray, kind: int, ends: np.ndarray) -> np.ndarray:
    """`ends` has each stream's end token, which is also its codebook's size."""
    return np.vstack([frames[:, : len(ends)], *[ends + 1] * (kind - 1), ends])


def without_context(frames: np.ndarray, end: int) -> np.ndarray:
    """What follows the mark, if there is one."""
    return frames[np.flatnonzero(frames[:, 0] == end).max(initial=-1) + 1 :]


def context_share(kinds: Iterable[int]) -> float:
    """The most of a row's frames that one of these contexts takes from elsewhere."""
    return max((1 / _SHARES[kind] for kind in kinds if kind != INFILL), default=0.0)


def room_for(kind: int, max_frames: int) -> int:
    return max(1, (max_frames - kind) // _SHARES[kind])


class Given(NamedTuple):
    """Codes, each (frames, streams)."""

    context: np.ndarray  # what the model reads
    before: np.ndarray  # and what stands around the target in the finished clip
    after: np.ndarray
    is_cut: bool


class EarlierTurn(NamedTuple):
    recording: Path
    text: str
    speaker: Any


def _turns(listed: Any, folder: Path) -> tuple[EarlierTurn, ...]:
    try:
        turns = tuple(
            EarlierTurn(
                folder / turn["file_name"].strip().replace("\\", "/"), turn["text"].strip(), turn.get("speaker")
            )
            for turn in (json.loads(listed) if isinstance(listed, str) else listed)  # a CSV file has it as text
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError("earlier_turns must be a list of {file_name, text, speaker}. Correct it.") from None
    if lost := next((turn for turn in turns if not turn.recording.is_file()), None):
        raise UserError(f"there is no recording at {lost.recording}. Check earlier_turns.")
    return turns


class Context(NamedTuple):
    """Recordings, or .npy codes, as settings of sample.py or as fields of a row."""

    reference_audio: Path | None = None
    original_audio: Path | None = None
    continue_from: Path | None = None
    infill_audio: Path | None = None
    infill_start: float | None = None
    infill_end: float | None = None
    earlier_turns: tuple[EarlierTurn, ...] = ()  # of CSM, whose every turn has an artist's mark

    @classmethod
    def of(cls, values: Mapping[str, Any], folder: Path) -> "Context | None":
        stated = {name: str(values[name]).strip() for name in cls._fields[:-1] if values.get(name) not in (None, "")}
        if turns := _turns(values.get("earlier_turns") or (), folder):
            if stated:
                raise UserError(f"earlier_turns and {', '.join(stated)} can't be combined. Leave one out.")
            return cls(earlier_turns=turns)
        if not stated:
            return None
        files = {name: folder / stated[name].replace("\\", "/") for name in cls._fields[:4] if name in stated}
        if name := next((name for name, path in files.items() if not path.is_file()), None):
            raise UserError(f"there is no recording at {files[name]}. Check {name}.")
        if len(files.keys() - {"continue_from"}) > 1 or files.keys() >= {"continue_from", "infill_audio"}:
            raise UserError(f"{' and '.join(files)} can't be combined. Leave one out.")
        if not any(name.startswith("infill") for name in stated):
            return cls(**files)  # type: ignore[arg-type]
        try:
            start, end = float(stated["infill_start"]), float(stated["infill_end"])
            if 0 <= start < end < np.inf:
                return cls(infill_audio=files["infill_audio"], infill_start=start, infill_end=end)
        except (KeyError, ValueError):
            pass
        raise UserError("a span needs infill_audio, infill_start and a later infill_end, in seconds such as 0.5.")

    @property
    def kind(self) -> int | None:
        return (
            ARTIST if self.reference_audio else COVER if self.original_audio else INFILL if self.infill_audio else None
        )

    @property
    def is_only_a_voice(self) -> bool:
        return bool(self.earlier_turns) or (self.kind == ARTIST and not self.continue_from)

    @property
    def files(self) -> list[Path]:
        return [*filter(None, self[:4]), *(turn.recording for turn in self.earlier_turns)]

    def encode(self, codec: "Codec | None", sizes: list[int], max_frames: int = 1 << 40) -> Given:
        """Given a model's `max_frames`, as much is read as its training rows had room for."""
        from ..audio.codec import codes_of  # which a job on text doesn't need
        from ..audio.recordings import Clip

        ends, kind = np.array(sizes), self.kind
        before = after = nothing = np.zeros((0, len(sizes)), np.int64)
        if self.earlier_turns:
            turns = [marked(codes_of(Clip(turn.recording), codec, sizes), ARTIST, ends) for turn in self.earlier_turns]
            return Given(np.vstack(turns), nothing, nothing, False)
        if self.continue_from:
            before = codes_of(Clip(self.continue_from), codec, sizes)
            # An encoded clip's last frame straddles its end, and would tell the model to stop.
            before = before if Clip(self.continue_from).is_codes else before[:-1]
        if kind is None:
            return Given(before, before, after, False)
        room = room_for(kind, max_frames)
        codec = codec.keeping_time() if codec and kind == INFILL else codec
        codes = codes_of(Clip(self.reference_audio or self.original_audio or self.infill_audio or Path()), codec, sizes)
        if kind != INFILL:
            return Given(np.vstack([marked(codes[:room], kind, ends), before]), before, nothing, len(codes) > room)
        if codec is None:
            raise UserError("a span's seconds need a codec's frame rate. Prepare the model's data with --like.")
        start, end = (round((seconds or 0) * codec.frame_rate) for seconds in (self.infill_start, self.infill_end))
        if start >= len(codes):
            raise UserError(f"{self.infill_audio} ends at {len(codes) / codec.frame_rate:g} s. Lower infill_start.")
        before, after = codes[:start], codes[end:]
        context = np.vstack([marked(after[:room], INFILL, ends), before[-room:]])
        return Given(context, before, after, max(len(before), len(after)) > room)

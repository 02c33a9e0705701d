"""How a published speech model lays out its prompt and its codes. It travels with the tokenizer and the codec.

CSM:        before, text, after, then frames. An earlier turn is the same, with a placeholder for each of its frames.
Flattened:  before, text, after, then each frame's codes as ids of the text vocabulary, then an end. Orpheus is one.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import funcy
import numpy as np

from utils.data.contexts import Context, Turn
from utils.data.tokenizer import Tokenizer
from utils.errors import UserError
from utils.files import checked, fingerprint, read_json, write_json

SPEECH_FORMAT_FILE = "speech_format.json"
CSM_TOKENS = ("<|begin_of_text|>", "<|end_of_text|>", "<|AUDIO|>", "<|audio_eos|>")
_FORMAT = 1
_PRESETS = Path(__file__).resolve().parents[2] / "config"


@dataclass(frozen=True, kw_only=True)
class SpeechFormat:
    """docs/flattened.md explains the fields."""

    before_text: list[int]
    after_text: list[int]
    with_speaker: str = "{speaker}: {text}"
    # of CSM
    turn_ids: list[int] | None = None  # the placeholders of a frame, and of a turn's end
    # of a flattened model
    codec: str | None = None
    streams: Sequence[int] = ()  # a frame's, in the order in which they are written
    offsets: Sequence[int] = ()  # of each of those
    end_id: int | None = None
    sampling: dict[str, float] = field(default_factory=dict)  # that its makers use

    @classmethod
    def of_csm(cls, tokenizer: Tokenizer) -> "SpeechFormat":
        names = (tokenizer.settings.get("bos_token"), tokenizer.settings["eos_token"], *CSM_TOKENS[2:])
        if None in (ids := [tokenizer.id_of(name or "") for name in names]):
            raise UserError(
                f"CSM's tokenizer needs a bos_token, and {' and '.join(CSM_TOKENS[2:])}. Restore its files."
            )
        start, end, *turn_ids = map(int, ids)  # type: ignore[arg-type]
        spoken = "[{speaker}]{text}"
        return cls(before_text=[start], after_text=[end], with_speaker=spoken, turn_ids=turn_ids)

    @classmethod
    def named(cls, name: str) -> "SpeechFormat":
        """A flattened one: `orpheus`, or a file like it."""
        path = _PRESETS / "orpheus.json" if name == "orpheus" else Path(name)
        if not path.is_file():
            raise UserError(f"speech_format={name} is unknown. Give orpheus, or a file like config/orpheus.json.")
        if "format" not in read_json(path):
            raise UserError(f'{path} needs its version: add "format": {_FORMAT}.')
        found = cls.read(path)
        n_streams = len(found.offsets)
        if not (
            n_streams and sorted(found.streams) == [*range(n_streams)] and found.codec and found.end_id is not None
        ):
            raise UserError(f"{path} needs a codec, an end_id, and each of the streams once, with an offset for each.")
        if unknown := found.sampling.keys() - {"temperature", "top_p", "repetition_penalty"}:
            raise UserError(f"{path}: sampling has {min(unknown)}. It takes temperature, top_p and repetition_penalty.")
        if "{text}" not in found.with_speaker:
            raise UserError(f"{path}: with_speaker would lose the words. Put {{text}} into it.")
        return found

    @classmethod
    def read(cls, path: Path) -> "SpeechFormat":
        stored = read_json(path, _FORMAT)
        del stored["format"]
        return checked(cls, stored, path, "Correct it.")

    def save(self, folder: Path) -> None:
        write_json(folder / SPEECH_FORMAT_FILE, {"format": _FORMAT, **asdict(self)})

    @property
    def fingerprint(self) -> str:
        """Of what the ids mean. The codec has its own, wherever it came from."""
        return fingerprint(funcy.omit(asdict(self), ["sampling"]) | {"codec": None})

    @property
    def is_flattened(self) -> bool:
        return bool(self.offsets)

    def earlier_turns(self, context: Context | None, fields: Mapping[str, Any]) -> Sequence[Turn]:
        """A `reference_audio` is one, by the same speaker."""
        if fields.get("reference_text") and not (context and context.reference_audio):
            raise UserError("it has a reference_text, and no reference_audio that says it. Add that, or drop the text.")
        if context is None:
            return []
        if self.is_flattened:
            raise UserError("a flattened model reads no audio context. Leave it out, and name the voice as speaker.")
        if context.earlier_turns:
            return context.earlier_turns
        if not (context.reference_audio and context.is_only_a_voice):
            raise UserError("CSM's only contexts are earlier_turns and reference_audio. Leave this one out.")
        if not str(fields.get("reference_text") or "").strip():
            raise UserError("CSM reads a reference as an earlier turn, with its words. Give those as reference_text.")
        return [Turn(context.reference_audio, str(fields["reference_text"]).strip(), fields.get("speaker"))]

    def prompt(
        self,
        tokenizer: Tokenizer,
        text: str,
        speaker: Any,
        turns: Sequence[Turn] = (),
        is_mark: np.ndarray | None = None,
    ) -> list[int]:
        """`is_mark` has an entry for each frame of the turns' codes, and is true after each turn."""
        ids: list[int] = []
        lengths = [] if is_mark is None else np.diff(np.flatnonzero(is_mark), prepend=-1).tolist()
        for turn, length in zip(turns, lengths, strict=True):
            assert self.turn_ids
            ids += (
                self._words(tokenizer, turn.text, turn.speaker) + self.turn_ids[:1] * (length - 1) + self.turn_ids[1:]
            )
        return ids + self._words(tokenizer, text, speaker)

    def flatten(self, codes: np.ndarray) -> list[int]:
        return [*(codes[:, list(self.streams)] + self.offsets).ravel().tolist(), self.end_id or 0]

    def frames(self, ids: Iterable[int], codebook_size: int) -> Iterator[np.ndarray]:
        """Each (1, streams). As in Orpheus's own player, an id that doesn't belong in its place is passed over."""
        frame: list[int] = []
        for i in ids:
            if 0 <= (code := i - self.offsets[len(frame)]) < codebook_size:
                frame.append(code)
            if len(frame) == len(self.offsets):
                yield np.array([frame])[:, np.argsort(self.streams)]
                frame = []

    def require_room(self, n_ids: int, codebook_size: int) -> None:
        """Of a flattened one, in a tokenizer of `n_ids`."""
        codes = [offset + step for offset in self.offsets for step in (0, codebook_size - 1)]
        used = [*self.before_text, *self.after_text, self.end_id or 0, *codes]
        if min(used) < 0 or max(used) >= n_ids:
            raise UserError(
                f"speech_format uses ids from {min(used):,} to {max(used):,}, and the tokenizer has {n_ids:,}. "
                "Name the model that it is for, with --like or as the checkpoint."
            )
        if any(0 <= (self.end_id or 0) - offset < codebook_size for offset in self.offsets):
            raise UserError(f"speech_format's end_id={self.end_id} is also a code's id. Correct it, or the offsets.")

    def _words(self, tokenizer: Tokenizer, text: str, speaker: Any) -> list[int]:
        name = "" if speaker is None else str(speaker).strip()
        if not self.is_flattened:
            name = name.removesuffix(".0") or "0"  # as pandas may write a whole number
            if not name.isdecimal():
                raise UserError(
                    f"CSM numbers its speakers, and this one is {name!r:.40}. Give speaker as 0, 1 and so on."
                )
            name = "".join(str(int(digit)) for digit in name)  # full-width digits would be another speaker
            if re.match(r"\[\d+\]", text):
                raise UserError("its text starts with a speaker's number, which we add. Give that as speaker.")
        said = re.sub("{(speaker|text)}", lambda part: name if part[1] == "speaker" else text, self.with_speaker)
        ids = tokenizer.encode_whole(said if name else text)
        if set(self.turn_ids or ()) & set(ids):
            raise UserError(f"its text spells {' or '.join(CSM_TOKENS[2:])}, which stand for sound. Remove that.")
        return [*self.before_text, *ids, *self.after_text]

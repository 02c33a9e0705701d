"""Flattened, as in Orpheus: a text model writes each frame's codes, one after another, as ids of its vocabulary.

before, text, after | a frame's ids, the next frame's ids, ..., end
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import funcy
import numpy as np

from ..data.batch import RowShape, StoredRow, Streams
from ..data.contexts import Context
from ..data.processor import Processor, SpeechFormat
from ..data.samples import Sample
from ..errors import UserError
from ..files import read_json
from .layout import Layout, Prompt, Request
from .text import Text

_ORPHEUS = Path(__file__).resolve().parents[2] / "config" / "orpheus.json"


class Flattened(Text):
    holds_recordings = True
    wraps_prompt = True

    def __init__(self, shape: RowShape, processor: Processor) -> None:
        super().__init__(shape, processor)
        assert processor.speech_format and processor.codec
        self._format = processor.speech_format
        self._codec = processor.codec
        self.ends = [self._format.end_id or 0]

    @staticmethod
    def is_for(shape: RowShape, processor: Processor) -> bool:
        return bool(processor.speech_format and processor.speech_format.offsets)

    @property
    def stored_streams(self) -> Streams:
        return Streams(text_codebook_size=self.shape.text_codebook_size)

    def prompt_ids(
        self, text: str, row: Mapping[str, Any], context: Context | None = None, codes: np.ndarray | None = None
    ) -> list[int]:
        if context or row.get("reference_text"):
            raise UserError("a flattened model reads no audio context. Leave it out, and name the voice as speaker.")
        return self._format.words(
            self.tokenizer, text, "" if row.get("speaker") is None else str(row["speaker"]).strip()
        )

    def stored_row(self, prompt: list[int], context: np.ndarray, frames: np.ndarray, is_cut: bool) -> StoredRow:
        sound = (frames[:, list(self._format.streams)] + self._format.offsets).ravel()
        ids = np.array([*prompt, *sound, *([] if is_cut else self.ends)])
        return StoredRow(0, ids[:, None], np.zeros(0), np.array([[len(prompt), len(ids)]]))

    stored_prompt = Layout.stored_prompt

    def stored_reply(self, row: StoredRow) -> Sample:
        ids = row.frames[row.spans[0, 0] :].astype(np.int64)
        return {"is_cut": int(ids[-1, 0]) not in self.ends, "codes": [one[0].tolist() for one in self.frames([ids])]}

    def misfit(self, sides: list[StoredRow], may_cut: bool, frame_rate: float | None) -> str | None:
        loses_the_end = f"would lose the end of their speech at block_size={self.shape.block_size}"
        return super().misfit(sides, False, frame_rate) or (None if may_cut else loses_the_end)

    def _request(self, prompt: Prompt, may_cut: bool) -> Request:
        ids = self.prompt_ids(str(prompt.text).strip(), prompt.fields, prompt.context)
        self._require_known(ids, self.shape.block_size)
        return Request(ids, self.prompt_ids("", {}))

    def _room_for_a_sentence(self, prompt: Prompt) -> int:
        return self.shape.block_size

    def n_draws(self, seconds: float, n_tokens: int) -> int:
        return round(seconds * self._codec.frame_rate) * len(self._format.streams)

    def sample(self, request: Request, ids: np.ndarray, limit: int | None) -> Sample:
        drawn = ids[:, 0].tolist()
        is_cut = drawn[-1] not in self.ends
        codes = [frame[0].tolist() for frame in self.frames([ids])]
        n_stray_ids = len(drawn) - (not is_cut) - sum(map(len, codes))
        return {
            "prompt_ids": request.prompt,
            "is_cut": is_cut,
            "ids": drawn,
            "codes": codes,
            "n_stray_ids": n_stray_ids,
        }

    def frames(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Each (1, streams). As in Orpheus's own player, an id that doesn't belong in its place is passed over."""
        offsets = self._format.offsets
        frame: list[int] = []
        for i in funcy.cat(piece[:, 0].tolist() for piece in pieces):
            if 0 <= (code := i - offsets[len(frame)]) < self._codec.streams["semantic_codebook_size"]:
                frame.append(code)
            if len(frame) == len(offsets):
                yield np.array([frame])[:, np.argsort(self._format.streams)]
                frame = []


def as_flattened(processor: Processor, name: str) -> Processor:
    """`name` is orpheus, or a file that tells where a text model's vocabulary holds sound."""
    from ..audio.codec_table import fetch_codec

    speech = _read_format(name)
    if processor.speech_format and processor.speech_format.fingerprint == speech.fingerprint:
        return processor
    if processor.codec or not processor.tokenizer:
        raise UserError(f"speech_format={name} is for a text model with a tokenizer and no codec. Leave it out.")
    codec = fetch_codec(str(speech.codec), len(speech.streams))
    if codec.streams["coarse_n_codebooks"] + 1 != len(speech.streams):
        raise UserError(f"speech_format={name} doesn't list each of the streams of {speech.codec}. Correct it.")
    size = codec.streams["semantic_codebook_size"]
    codes = [offset + step for offset in speech.offsets for step in (0, size - 1)]
    used = [*speech.before_text, *speech.after_text, speech.end_id or 0, *codes]
    if min(used) < 0 or max(used) >= processor.tokenizer.size:
        raise UserError(
            f"speech_format uses ids from {min(used):,} to {max(used):,}, and the tokenizer has "
            f"{processor.tokenizer.size:,}. Name the model that it is for, with --like or as the checkpoint."
        )
    if any(0 <= (speech.end_id or 0) - offset < size for offset in speech.offsets):
        raise UserError(f"speech_format's end_id={speech.end_id} is also a code's id. Correct it, or the offsets.")
    return Processor(processor.tokenizer, codec, speech)


def _read_format(name: str) -> SpeechFormat:
    path = _ORPHEUS if name == "orpheus" else Path(name)
    if not path.is_file():
        raise UserError(f"speech_format={name} is unknown. Give orpheus, or a file like config/orpheus.json.")
    if "format" not in read_json(path):
        raise UserError(f'{path} needs its version: add "format": 1.')
    found = SpeechFormat.read(path)
    has_each_stream = found.offsets and sorted(found.streams) == [*range(len(found.offsets))]
    if not (has_each_stream and found.codec and found.end_id is not None):
        raise UserError(f"{path} needs a codec, an end_id, and each of the streams once, with an offset for each.")
    if unknown := found.sampling.keys() - {"temperature", "top_p", "repetition_penalty"}:
        raise UserError(f"{path}: sampling has {min(unknown)}. It takes temperature, top_p and repetition_penalty.")
    if "{text}" not in found.with_speaker:
        raise UserError(f"{path}: with_speaker would lose the words. Put {{text}} into it.")
    return found

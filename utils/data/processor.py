"""The tokenizer, codec and speech format that give ids their meaning. They travel with every data folder and model.

A job on text needs no codec, so utils/audio/ is imported only where there is one.
"""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import funcy

from ..errors import UserError
from ..files import checked, fingerprint, read_json, write_json
from ..text.tokenizer import Tokenizer
from ..text.tokenizer_files import load_tokenizer

if TYPE_CHECKING:
    from ..audio.codec import Codec

SPEECH_FORMAT_FILE = "speech_format.json"
_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class SpeechFormat:
    """How a published speech model lays out its prompt and its codes. docs/formats.md explains the fields."""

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

    def words(self, tokenizer: Tokenizer, text: str, speaker: str) -> list[int]:
        said = re.sub("{(speaker|text)}", lambda part: speaker if part[1] == "speaker" else text, self.with_speaker)
        return [*self.before_text, *tokenizer.encode_whole(said if speaker else text), *self.after_text]


@dataclass(frozen=True)
class Processor:
    tokenizer: Tokenizer | None = None  # None with dummy data
    codec: "Codec | None" = None  # None for text
    speech_format: SpeechFormat | None = None  # None: our own
    decoder: "Codec | None" = None  # the user's, which only plays, and is never stored

    @classmethod
    def load(cls, folder: Path, as_stored: bool = False) -> "Processor":
        has_tokenizer = (folder / "tokenizer.json").exists()
        return cls.with_tokenizer(load_tokenizer(folder, as_stored=as_stored) if has_tokenizer else None, folder)

    @classmethod
    def with_tokenizer(cls, tokenizer: Tokenizer | None, folder: Path) -> "Processor":
        speech = SpeechFormat.read(folder / SPEECH_FORMAT_FILE) if (folder / SPEECH_FORMAT_FILE).exists() else None
        if (folder / "codec.json").exists():
            from ..audio.codec_table import load_codec

            return cls(tokenizer, load_codec(folder), speech)
        if speech or (folder / "codec.safetensors").exists():
            raise UserError(f"{folder / 'codec.json'} is missing. Copy it from the model's data folder.")
        return cls(tokenizer)

    def with_decoder(self, spec: str | None, n_streams: int) -> "Processor":
        """With the setting `decoder`."""
        if not spec:
            return self
        if self.codec or not n_streams:
            raise UserError("decoder is for an audio model that has no codec of its own. Leave it out.")
        from ..audio.clips import UsersDecoder

        return replace(self, decoder=UsersDecoder(spec, n_streams))

    @property
    def fingerprint(self) -> str:
        return "-".join(part.fingerprint for part in (self.tokenizer, self.codec, self.speech_format) if part)

    def can_read(self, fingerprint: str) -> bool:
        """Whether ids that were made under that fingerprint mean the same here. Added tokens change no other's id."""
        return fingerprint in (
            self.fingerprint,
            self.tokenizer and not self.codec and self.tokenizer.fingerprint_of_file,
        )

    def require_same(self, models: "Processor", data_path: Path, model_path: Path) -> None:
        """Call this on the data's processor, with the model's."""
        for part in ("tokenizer", "codec", "speech_format"):
            ours, theirs = getattr(self, part), getattr(models, part)
            if ours and theirs and not Processor(**{part: theirs}).can_read(ours.fingerprint):
                raise UserError(
                    f"The data in {data_path} has another {part} ({ours.fingerprint}) than the model in {model_path} "
                    f"({theirs.fingerprint}), so its ids mean other things. Prepare it with --like={model_path}."
                )
        if models.speech_format and self.tokenizer and not self.speech_format:
            raise UserError(f"The rows of {data_path} aren't laid out for {model_path}. Prepare them with --like.")

    def save(self, folder: Path) -> None:
        if self.tokenizer:
            self.tokenizer.save(folder)
        if self.codec:
            self.codec.store(folder)
        if self.speech_format:
            self.speech_format.save(folder)

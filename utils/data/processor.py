"""The tokenizer and codec that give ids their meaning. They travel with every data folder and model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from utils.audio.codec import Codec
from utils.audio.storage import fetch_codec, load_codec, save_codec
from utils.audio.users_decoder import UsersDecoder
from utils.data.contexts import Context
from utils.data.speech_format import CSM_TOKENS, SPEECH_FORMAT_FILE, SpeechFormat
from utils.data.tokenizer import Tokenizer
from utils.data.tokenizer_files import load_tokenizer
from utils.errors import UserError


@dataclass(frozen=True)
class Processor:
    tokenizer: Tokenizer | None = None  # None with dummy data
    codec: Codec | None = None  # None for text
    speech_format: SpeechFormat | None = None  # None: our own
    decoder: Codec | None = None  # the user's, which only plays, and is never stored

    @classmethod
    def load(cls, folder: Path, as_stored: bool = False) -> "Processor":
        has_tokenizer = (folder / "tokenizer.json").exists()
        return cls.with_tokenizer(load_tokenizer(folder, as_stored=as_stored) if has_tokenizer else None, folder)

    @classmethod
    def with_tokenizer(cls, tokenizer: Tokenizer | None, folder: Path) -> "Processor":
        speech = SpeechFormat.read(folder / SPEECH_FORMAT_FILE) if (folder / SPEECH_FORMAT_FILE).exists() else None
        if speech and not (folder / "codec.json").exists():
            raise UserError(f"{folder / 'codec.json'} is missing. Copy it from the model's data folder.")
        return cls(tokenizer, load_codec(folder), speech)

    def flattened_as(self, name: str | None) -> "Processor":
        """With the setting `speech_format`, which tells where a text model's vocabulary holds sound."""
        if name is None:
            return self
        speech = SpeechFormat.named(name)
        if self.speech_format and self.speech_format.fingerprint == speech.fingerprint:
            return self
        if self.codec or not self.tokenizer:
            raise UserError(f"speech_format={name} is for a text model with a tokenizer and no codec. Leave it out.")
        codec = fetch_codec(str(speech.codec), len(speech.streams))
        if codec.streams["coarse_n_codebooks"] + 1 != len(speech.streams):
            raise UserError(f"speech_format={name} doesn't list each of the streams of {speech.codec}. Correct it.")
        speech.require_room(self.tokenizer.size, codec.streams["semantic_codebook_size"])
        return Processor(self.tokenizer, codec, speech)

    def with_decoder(self, spec: str | None, n_streams: int) -> "Processor":
        """With the setting `decoder`."""
        if spec and (self.codec or not n_streams):
            raise UserError("decoder is for an audio model that has no codec of its own. Leave it out.")
        return replace(self, decoder=UsersDecoder(spec, n_streams)) if spec else self

    def as_csm(self) -> "Processor":
        if self.speech_format and not self.flattened:
            return self
        if (
            not (self.tokenizer and self.tokenizer.gives_text_back and self.codec)
            or self.codec.is_aligned
            or self.flattened
        ):
            raise UserError("speech_format=csm takes plain text tokens and a codec, with no phonemes and no align.")
        tokenizer = self.tokenizer.with_tokens(CSM_TOKENS, bos_token=CSM_TOKENS[0], eos_token=CSM_TOKENS[1])
        return Processor(tokenizer, self.codec, SpeechFormat.of_csm(tokenizer))

    @property
    def flattened(self) -> SpeechFormat | None:
        return self.speech_format if self.speech_format and self.speech_format.is_flattened else None

    @property
    def ends(self) -> list[int]:
        """The ids that end a text model's sample."""
        assert self.tokenizer
        return [self.flattened.end_id or 0] if self.flattened else self.tokenizer.ends

    def codes_in(self, ids: Iterable[int]) -> Iterator[np.ndarray]:
        """The frames that a flattened model has written, each (1, streams)."""
        assert self.flattened and self.codec
        return self.flattened.frames(ids, self.codec.streams["semantic_codebook_size"])

    def recordings_prompt(
        self, text: str, fields: Mapping[str, Any], context: Context | None = None, codes: np.ndarray | None = None
    ) -> list[int]:
        """`codes` are those of the context."""
        assert self.tokenizer
        if self.speech_format is None:
            if context and context.earlier_turns:
                raise UserError("earlier_turns are for CSM. Give this model a reference_audio in their place.")
            return self.tokenizer.encode_start(text)
        assert self.codec
        turns = self.speech_format.earlier_turns(context, fields)
        is_mark = None if codes is None else codes[:, 0] == self.codec.streams["semantic_codebook_size"]
        return self.speech_format.prompt(self.tokenizer, text, fields.get("speaker"), turns, is_mark)

    @property
    def fingerprint(self) -> str:
        return "-".join(part.fingerprint for part in (self.tokenizer, self.codec, self.speech_format) if part)

    def can_read(self, fingerprint: str) -> bool:
        """Whether ids that were made under that fingerprint mean the same here. Added tokens change no other's id."""
        return fingerprint in (
            self.fingerprint,
            self.tokenizer and not self.codec and self.tokenizer.fingerprint_of_file,
        )

    def player(self, n_streams: int) -> Codec | None:
        """The codec, if it can make sound of so many streams: a speech encoder's stream alone has none."""
        return (
            self.codec if self.codec and (self.flattened or n_streams > self.codec.n_silent_streams) else self.decoder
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
            save_codec(self.codec, folder)
        if self.speech_format:
            self.speech_format.save(folder)

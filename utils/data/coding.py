"""The tokenizer and codec that give ids their meaning. They travel with every data folder and model."""

from dataclasses import dataclass
from pathlib import Path

from utils.audio.codec import Codec
from utils.audio.storage import load_codec, save_codec
from utils.data.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Coding:
    tokenizer: Tokenizer | None = None  # None with dummy data
    codec: Codec | None = None  # None for text

    @classmethod
    def load(cls, folder: Path) -> "Coding":
        return cls(load_tokenizer(folder) if (folder / "tokenizer.json").exists() else None, load_codec(folder))

    def save(self, folder: Path) -> None:
        if self.tokenizer:
            self.tokenizer.save(folder)
        if self.codec:
            save_codec(self.codec, folder)

"""What every codec offers. Codes are (frames, streams): the semantic streams, then the coarse ones."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import UserError
from ..files import write_json
from .recordings import Clip, read_codes, read_recording

CODEC_FORMAT = 1


class Codec(ABC):
    """A kind of codec gives the attributes, the four abstract methods, and its line in codec_table.py."""

    sample_rate: int
    frame_rate: float
    streams: dict[str, int]  # `semantic_` and `coarse_` `n_codebooks` and `codebook_size`
    fingerprint: str
    device = torch.device("cpu")
    n_silent_streams = 0  # the first ones, which alone make no sound
    ignores_level = False  # whether a louder wave gives the same codes
    network: Any = None  # a Network, if it is one of transformers'
    is_aligned = False  # whether the first stream walks through the prompt: see AlignedCodec

    @abstractmethod
    def encode(self, wave: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Later streams only refine earlier ones, so `codes` may hold just the first few."""

    @abstractmethod
    def save(self, folder: Path) -> dict[str, Any]:
        """Write the weights, and return the settings, with its `kind`."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "Codec":
        """In `settings`, a codec that this one wraps is loaded already."""

    @classmethod
    def fetch(cls, name: str, config: dict[str, Any], n_streams: int) -> "Codec | None":
        """A published model, if its config.json is of this kind."""
        return None

    def store(self, folder: Path) -> None:
        write_json(folder / "codec.json", {"format": CODEC_FORMAT, **self.save(folder)})

    def decode_batch(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(self.decode, clips))

    def decode_stream(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The sound of one clip, as early as this codec can give it."""
        yield self.decode(np.vstack(list(pieces)))

    def code_vectors(self) -> torch.Tensor:
        """(streams that have sound, codes, features). A frame is the sum of its codes' vectors."""
        raise UserError(
            "align, start_from_codec and objective=diffro need the built-in codec, with no semantic_model. "
            "Leave them out."
        )

    def spectra(self, frames: torch.Tensor) -> torch.Tensor:
        """Such sums -> magnitudes, with a gradient: (100 a second, one for each 31.25 Hz). A full-scale sine is 1."""
        raise NotImplementedError

    def may_say(self, codes: np.ndarray, prompt: list[int]) -> bool:
        """False where it can tell that the recording says something else."""
        return True

    def align(self, codes: np.ndarray, prompt: list[int]) -> np.ndarray:
        """What is stored of a recording that says `prompt`."""
        return codes

    def move_to(self, device: torch.device) -> None:  # noqa: B027
        """Compute there from now on, unless it is too light to gain from it."""

    def keeping_time(self) -> "Codec":
        """The same codec, with frames that count from the wave's very start."""
        return self


def streams_of(semantic_size: int, n_coarse: int, coarse_size: int) -> dict[str, int]:
    return {
        "semantic_n_codebooks": 1,
        "semantic_codebook_size": semantic_size,
        "coarse_n_codebooks": n_coarse,
        "coarse_codebook_size": coarse_size,
    }


def require_real_codes(codes: np.ndarray, size: int) -> None:
    if codes.size and (codes.min() < 0 or codes.max() >= size):
        raise ValueError(f"codes must lie in [0, {size}): remove end tokens and filler first")


def codes_of(clip: Clip, codec: Codec | None, sizes: list[int]) -> np.ndarray:
    """(frames, streams), of the first `len(sizes)` streams."""
    if not sizes or not (codec or clip.is_codes):
        raise UserError(f"{clip} needs an audio model with a codec, or else codes as .npy.")
    codes = codec.encode(read_recording(clip, codec.sample_rate)) if codec and not clip.is_codes else read_codes(clip)
    return checked_codes(codes, clip, codec, sizes)


def checked_codes(codes: np.ndarray, clip: Clip, codec: Codec | None, sizes: list[int]) -> np.ndarray:
    if codes.shape[1] not in (len(sizes), codec and 1 + codec.streams["coarse_n_codebooks"]):
        raise UserError(
            f"{clip} is shaped {codes.shape}, not (frames, {len(sizes)}). Transpose it, or check the streams."
        )
    codes = np.array(codes[:, : len(sizes)], np.int64)
    if ((codes < 0) | (codes >= sizes)).any():
        raise UserError(
            f"{clip} has codes from {codes.min()} to {codes.max()}, for codebooks of {sizes}. Check the sizes."
        )
    return codes

"""What every codec offers, and how one is stored."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np

from utils.audio.mel_codec import MelCodec
from utils.errors import UserError
from utils.files import read_json, write_json

_FORMAT = 1


class Codec(Protocol):
    """Codes are (frames, streams): the semantic streams, then the coarse ones."""

    @property
    def sample_rate(self) -> int: ...
    @property
    def frame_rate(self) -> float: ...
    @property
    def streams(self) -> dict[str, int]:
        """`semantic_` and `coarse_` `n_codebooks` and `codebook_size`."""

    @property
    def fingerprint(self) -> str: ...
    def encode(self, wave: np.ndarray) -> np.ndarray: ...
    def decode(self, codes: np.ndarray) -> np.ndarray: ...
    def save(self, folder: Path) -> dict[str, Any]:
        """Write the weights, and return the settings, with a `kind` that `load_codec` knows."""


def save_codec(codec: Codec, folder: Path) -> None:
    write_json(folder / "codec.json", {"format": _FORMAT, **codec.save(folder)})


def load_codec(folder: Path) -> Codec | None:
    path = folder / "codec.json"
    if not path.exists():
        return None
    settings = read_json(path, _FORMAT)
    if settings.get("kind") != "mel":
        raise UserError(f"{path} names the codec {settings.get('kind')!r}, unknown here. Upgrade nanopref.")
    return MelCodec.load(folder, settings)

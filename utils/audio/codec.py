"""What every codec offers. Codes are (frames, streams): the semantic streams, then the coarse ones."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np


class Codec(Protocol):
    sample_rate: int
    frame_rate: float
    streams: dict[str, int]  # `semantic_` and `coarse_` `n_codebooks` and `codebook_size`
    fingerprint: str

    def encode(self, wave: np.ndarray) -> np.ndarray: ...
    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Later streams only refine earlier ones, so `codes` may hold just the first few."""

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the weights, and return the settings, with a `kind` that utils/audio/storage.py knows."""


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

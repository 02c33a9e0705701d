"""A user's own function as the player of codes whose codec we don't have."""

from pathlib import Path
from typing import Any

import numpy as np

from utils.audio.codec import Codec
from utils.errors import UserError
from utils.users_code import load_function

_PROBE_FRAMES = 50


class UsersDecoder(Codec):
    """It is never stored with a model, since opening a model must run no code."""

    def __init__(self, spec: str, n_streams: int) -> None:
        duty = "It gets codes, shaped (frames, streams), and must return (mono samples, their rate)."
        self._call = load_function(spec, duty, _as_sound)
        self.fingerprint = spec
        wave, self.sample_rate = self._call(np.zeros((_PROBE_FRAMES, n_streams), np.int64), "on a first try")
        self.frame_rate = _PROBE_FRAMES * self.sample_rate / len(wave)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return self._call(codes, "on a sample")[0]

    def encode(self, wave: np.ndarray) -> np.ndarray:
        raise UserError("A decoder can't encode a recording. Give its codes, as .npy.")

    def save(self, folder: Path) -> dict[str, Any]:
        raise NotImplementedError


def _as_sound(result: Any) -> tuple[np.ndarray, int]:
    samples, rate = result
    wave = np.asarray(samples, np.float32).squeeze()
    if wave.ndim != 1 or not len(wave) or int(rate) <= 0:
        raise ValueError(f"samples of shape {wave.shape}, at a rate of {rate}")
    return wave, int(rate)

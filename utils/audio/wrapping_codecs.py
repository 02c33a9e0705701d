"""What can be put around any codec: one level for all recordings, and a semantic stream from a speech encoder."""

import hashlib
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ..files import fingerprint
from .codec import Codec, WrappingCodec
from .mel_codec import kmeans, nearest, sample_frames
from .neural_codecs import SPEECH_ENCODERS, Network
from .recordings import resample

LEVEL_DB = -23.0  # of the sound's RMS, from full scale
SILENCE_DB = -40.0  # from the loudest block
_BLOCK_SECONDS = 0.02
_MARGIN_BLOCKS = 3  # left at each end, for a soft first or last consonant
_ENCODER_RATE = 16_000
_ENCODER_SECONDS = 20  # at a time: its attention is quadratic


class LevelledCodec(WrappingCodec):
    """Brings each wave to one level, or trims its silent ends. A reference then gets what training clips got."""

    def __init__(self, inner: Codec, level_db: float | None, silence_db: float | None) -> None:
        super().__init__(inner)
        self._level_db = level_db
        self._silence_db = silence_db
        self.network = inner.network
        self.ignores_level |= level_db is not None
        self.fingerprint = fingerprint([inner.fingerprint, level_db, silence_db])

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "LevelledCodec":
        return cls(settings["inner"], settings["level_db"], settings["silence_db"])

    def save(self, folder: Path) -> dict[str, Any]:
        settings = {"level_db": self._level_db, "silence_db": self._silence_db}
        return {"kind": "levelled", **settings, "inner": self.inner.save(folder)}

    def keeping_time(self) -> Codec:
        return LevelledCodec(self.inner, self._level_db, None)

    def encode(self, wave: np.ndarray) -> np.ndarray:
        return self.inner.encode(self._levelled(wave))

    def _levelled(self, wave: np.ndarray) -> np.ndarray:
        size = round(_BLOCK_SECONDS * self.sample_rate)
        powers = np.array([np.square(wave[i : i + size]).sum() / size for i in range(0, len(wave), size)], float)
        if not powers.any():
            return wave
        sounding = np.flatnonzero(powers >= powers.max() * 10 ** ((self._silence_db or SILENCE_DB) / 10))
        if self._silence_db is not None:
            wave = wave[max(0, sounding[0] - _MARGIN_BLOCKS) * size : (sounding[-1] + 1 + _MARGIN_BLOCKS) * size]
        if self._level_db is None:
            return wave
        gain = 10 ** (self._level_db / 20) / np.sqrt(powers[sounding].mean())  # pauses don't count
        peak = max(wave.max(), -wave.min())
        return wave * np.float32(min(gain, 1 / peak))


class SemanticCodec(WrappingCodec):
    """Puts a stream of clustered speech features before an acoustic codec's streams, which all count as coarse."""

    def __init__(self, acoustic: Codec, encoder: Network, centres: Tensor) -> None:
        super().__init__(acoustic, first_size=len(centres))
        self._encoder = encoder
        self._centres = centres
        digest = hashlib.sha256(centres.numpy().data).hexdigest()
        self.fingerprint = fingerprint([acoustic.fingerprint, encoder.weights.digest, digest])

    @classmethod
    def fit(
        cls, acoustic: Codec, name: str, layer: int, size: int, waves: Callable[[int], Iterable[np.ndarray]], seed: int
    ) -> "SemanticCodec":
        """`waves` gives recordings at a sample rate, in random order. Layers above `layer` are left out."""
        encoder = Network.fetch(name, "semantic_model", SPEECH_ENCODERS, num_hidden_layers=layer)
        generator = torch.Generator().manual_seed(seed)
        frames = sample_frames((_features(encoder.model, wave) for wave in waves(_ENCODER_RATE)), generator)
        return cls(acoustic, encoder, kmeans(frames, size, generator))

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "SemanticCodec":
        centres = safetensors.torch.load((folder / "codec_centres.safetensors").read_bytes())["centres"]
        return cls(settings["acoustic"], Network.load(folder / "codec_encoder.safetensors", settings), centres)

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / "codec_centres.safetensors").write_bytes(safetensors.torch.save({"centres": self._centres}))
        encoder = self._encoder.save(folder / "codec_encoder.safetensors")
        return {"kind": "semantic", "acoustic": self.inner.save(folder), **encoder}

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self.inner.move_to(device)

    def encode(self, wave: np.ndarray) -> np.ndarray:
        coarse = self.inner.encode(wave)
        features = _features(self._encoder.model.to(self.device), resample(wave, self.sample_rate, _ENCODER_RATE))
        at_frame_rate = F.adaptive_avg_pool1d(features.T, len(coarse)).T
        return np.column_stack([nearest(at_frame_rate, self._centres).numpy(), coarse])

    def code_vectors(self) -> Tensor:
        return Codec.code_vectors(self)  # its first stream has none


def _features(model: Any, wave: np.ndarray) -> Tensor:
    """(frames, width), of a wave at the encoder's rate."""
    samples = torch.tensor(wave, dtype=torch.float32)
    samples = F.layer_norm(samples, samples.shape, eps=1e-7)
    samples = F.pad(samples, (0, max(0, _ENCODER_RATE // 20 - len(samples))))  # its convolutions need 25 ms
    parts = samples.chunk(math.ceil(len(samples) / (_ENCODER_RATE * _ENCODER_SECONDS)))
    return torch.cat([model(part[None].to(model.device)).last_hidden_state[0].cpu() for part in parts])

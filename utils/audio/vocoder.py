"""Natural sound from the built-in codec's codes: a small network turns them into latents, which Mimi plays."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .codec import Codec, require_real_codes
from .neural_codecs import MimiLatents, Network
from .recordings import resample
from .wrapping_codecs import WrappingCodec

_MAPPER_FILE, _MIMI_FILE = "codec_mapper.safetensors", "codec_mimi.safetensors"
_WIDTH, _N_BLOCKS, _REACH = 256, 6, 7  # stored weights depend on these


class Mapper(nn.Module):
    """ConvNeXt blocks: (clips, frames, log-mel features) -> (clips, half as many frames, latent features)."""

    frame_mean: Tensor
    frame_spread: Tensor
    latent_mean: Tensor
    latent_spread: Tensor

    def __init__(self, frames: Tensor, latents: Tensor) -> None:
        """Some of each, (n, features), give the sizes and the scales."""
        super().__init__()
        for name, values in (("frame", frames), ("latent", latents)):
            self.register_buffer(f"{name}_mean", values.mean(dim=0))
            self.register_buffer(f"{name}_spread", values.var(dim=0).mean().sqrt())
        self.first = nn.Conv1d(frames.shape[1], _WIDTH, 3, padding="same")
        self.mixers = nn.ModuleList(
            nn.Conv1d(_WIDTH, _WIDTH, _REACH, padding="same", groups=_WIDTH) for _ in range(_N_BLOCKS)
        )
        self.mlps = nn.ModuleList(map(_mlp, [_WIDTH] * _N_BLOCKS))
        self.norm = nn.LayerNorm(_WIDTH)
        self.last = nn.Conv1d(_WIDTH, latents.shape[1], 4, stride=2, padding=1)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.first(((frames - self.frame_mean) / self.frame_spread).mT)
        for mixer, mlp in zip(self.mixers, self.mlps, strict=True):
            x = x + mlp(mixer(x).mT).mT
        return self.last(self.norm(x.mT).mT).mT.float() * self.latent_spread + self.latent_mean


def _mlp(width: int) -> nn.Module:
    layers = (nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width))
    return nn.Sequential(*layers, nn.Dropout(0.1))


def frames_of(codes: np.ndarray, codec: Codec) -> Tensor:
    vectors, codes = codec.code_vectors(), codes[:, codec.n_silent_streams :]
    require_real_codes(codes, vectors.shape[1])
    return vectors[torch.arange(codes.shape[1]), torch.tensor(codes).long()].sum(dim=1)


class VocodedCodec(WrappingCodec):
    """Its codes are those of the codec that it wraps, so it has that one's fingerprint."""

    def __init__(self, inner: Codec, mapper: Mapper, mimi: Network) -> None:
        super().__init__(inner)
        self._mapper = mapper.eval().requires_grad_(False)
        self._mimi = MimiLatents(mimi)
        self.sample_rate = self._mimi.sample_rate
        self.fingerprint = inner.fingerprint
        self.is_aligned = inner.is_aligned

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "VocodedCodec":
        weights = safetensors.torch.load((folder / _MAPPER_FILE).read_bytes())
        with torch.device("meta"):
            mapper = Mapper(*(torch.empty(2, len(weights[f"{name}_mean"])) for name in ("frame", "latent")))
        mapper.load_state_dict(weights, assign=True)
        return cls(settings["inner"], mapper, Network.load(folder / _MIMI_FILE, settings))

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / _MAPPER_FILE).write_bytes(safetensors.torch.save(self._mapper.state_dict()))
        return {"kind": "vocoded", "inner": self.inner.save(folder), **self._mimi.network.save(folder / _MIMI_FILE)}

    def move_to(self, device: torch.device) -> None:
        self._mimi.move_to(device)

    def keeping_time(self) -> Codec:
        return VocodedCodec(self.inner.keeping_time(), self._mapper, self._mimi.network)

    def may_say(self, codes: np.ndarray, prompt: list[int]) -> bool:
        return self.inner.may_say(codes, prompt)

    def align(self, codes: np.ndarray, prompt: list[int]) -> np.ndarray:
        return self.inner.align(codes, prompt)

    def encode(self, wave: np.ndarray) -> np.ndarray:
        resampled = resample(wave, self.sample_rate, self.inner.sample_rate)
        return self.inner.encode(resampled if len(resampled) else wave)

    def decode_batch(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self._played(codes) if len(codes) else np.zeros(0, np.float32) for codes in clips]

    def decode_stream(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return Codec.decode_stream(self, pieces)  # a sentence at a time, since the mapper looks ahead

    def _played(self, codes: np.ndarray) -> np.ndarray:
        frames = F.pad(frames_of(codes, self.inner)[None], (0, 0, 0, len(codes) % 2), "replicate")
        with torch.autocast("cpu", enabled=False):
            latents = self._mapper(frames)[0]
        return self._mimi.play(latents)[: round(len(codes) * self.sample_rate / self.frame_rate)]

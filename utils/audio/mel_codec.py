"""The built-in codec: log-mel frames, residual k-means, and Griffin-Lim for the way back.

The first codebook takes the broad shape of a frame's spectrum, and serves as the semantic stream.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import funcy
import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ..files import fingerprint
from .codec import Codec, require_real_codes, streams_of

_FRAME_RATE = 25
_GRIFFIN_LIM_ROUNDS = 32
_PIECE_FRAMES = 2048  # analysed at a time
_BATCH_FRAMES = 256  # decoded at a time, which stay in a CPU's cache
_SPECTRA = 4  # in a frame: one long spectrum would smear the consonants
_MAX_FRAMES = 60_000
_MAX_FRAMES_PER_CLIP = 1_000  # so that a few long recordings don't make up the whole sample
_ROUNDS = 15


@dataclass(frozen=True)
class _MelFrames:
    """Waveform <-> frames, each a few log-mel spectra side by side."""

    sample_rate: int
    hop: int  # from one spectrum to the next
    window: int
    n_mels: int
    floor: float  # added before the logarithm: quieter detail isn't worth codes

    @cached_property
    def _filters(self) -> Tensor:
        """(n_mels, bins): triangles evenly spaced in mel, each of sum 1."""
        mel = torch.log1p(torch.linspace(0, self.sample_rate / 2, self.window // 2 + 1) / 700)
        spacing = mel[-1] / (self.n_mels + 1)
        centres = spacing * torch.arange(1, self.n_mels + 1)
        return F.normalize((1 - (mel - centres[:, None]).abs() / spacing).clamp(min=0), p=1, dim=1)

    @cached_property
    def _inverse_filters(self) -> Tensor:
        return torch.linalg.pinv(self._filters)

    def analyse(self, wave: np.ndarray) -> Iterator[Tensor]:
        """(samples,) -> pieces of (frames, spectra x n_mels). Clips are brought to one peak level first."""
        peak = torch.tensor(max(wave.max(), -wave.min(), 1e-4), dtype=torch.float32)
        frame_size = _SPECTRA * self.hop
        n_frames = len(wave) // frame_size + 1
        for first in range(0, n_frames, _PIECE_FRAMES):
            start = first * frame_size - self.window // 2
            stop = min(n_frames, first + _PIECE_FRAMES) * frame_size + self.window // 2
            samples = torch.tensor(wave[max(0, start) : stop], dtype=torch.float32) / peak
            samples = F.pad(samples, (max(0, -start), max(0, stop - len(wave))))
            taper = torch.hann_window(self.window)
            spectra = torch.stft(samples, self.window, self.hop, window=taper, center=False, return_complex=True)[
                :, :-1
            ]
            magnitude = spectra.abs() / (self.window / 4)  # a full-scale sine is 1
            yield torch.log(self._filters @ magnitude + self.floor).T.reshape(-1, _SPECTRA * self.n_mels)

    def magnitudes(self, log_mels: Tensor) -> Tensor:
        """(..., n_mels) -> (..., bins)."""
        return ((log_mels.exp() - self.floor).clamp(min=0) @ self._inverse_filters.T.to(log_mels)).clamp(min=0)

    def synthesise(self, frames: Tensor) -> np.ndarray:
        """(clips, frames, spectra x n_mels) -> (clips, samples)."""
        spectra = frames.reshape(len(frames), -1, self.n_mels)
        magnitude = self.magnitudes(torch.cat([spectra, spectra[:, -1:]], dim=1)) * (self.window / 4)
        taper = torch.hann_window(self.window)
        edge, length = self.window // 2, spectra.shape[1] * self.hop
        scale = 1 / self._overlap_add(taper.square().expand(1, magnitude.shape[1], -1))[:, edge : edge + length]

        def wave_of(spectrum: Tensor) -> Tensor:
            """As torch.istft, which takes several times as long."""
            factor = magnitude / torch.from_numpy(np.abs(spectrum.numpy())).clamp_(min=1e-15)  # torch's abs is slower
            pieces = torch.fft.irfft(torch.from_numpy(spectrum.numpy() * factor.numpy()), self.window).mul_(taper)
            return self._overlap_add(pieces)[:, edge : edge + length] * scale

        generator = torch.Generator().manual_seed(0)
        guess = torch.randn(magnitude.shape[:0:-1], dtype=torch.cfloat, generator=generator).T[None]
        guess = previous = guess.expand(magnitude.shape).contiguous()
        for _ in range(_GRIFFIN_LIM_ROUNDS):  # with momentum: Perraudin, Balazs and Søndergaard 2013
            current = torch.fft.rfft(F.pad(wave_of(guess), (edge, edge)).unfold(1, self.window, self.hop) * taper)
            ahead = torch.view_as_real(previous).lerp(torch.view_as_real(current), 1.9)  # complex sums are slow
            guess, previous = torch.view_as_complex(ahead), current
        wave = wave_of(guess)
        return (wave / wave.abs().amax(dim=1, keepdim=True).clamp(min=1)).numpy()

    def _overlap_add(self, pieces: Tensor) -> Tensor:
        """(clips, spectra, window), each a hop after the last -> (clips, samples)."""
        parts = pieces.split(self.hop, dim=2)
        total = pieces.new_zeros(len(pieces), pieces.shape[1] + len(parts) - 1, self.hop)
        for shift, part in enumerate(parts):
            total[:, shift : shift + pieces.shape[1], : part.shape[2]] += part
        return total.flatten(1)


class MelCodec(Codec):
    ignores_level = True

    def __init__(self, frames: _MelFrames, codebooks: Tensor) -> None:
        self._frames = frames
        self._codebooks = codebooks  # (streams, codebook size, features)
        self.sample_rate = frames.sample_rate
        self.frame_rate = frames.sample_rate / (_SPECTRA * frames.hop)
        n_streams, size, _ = codebooks.shape
        self.streams = streams_of(size, n_streams - 1, size)
        self.fingerprint = fingerprint([asdict(frames), hashlib.sha256(codebooks.numpy().tobytes()).hexdigest()])

    @classmethod
    def fit(
        cls,
        waves: Iterable[np.ndarray],
        sample_rate: int,
        n_streams: int,
        size: int,
        seed: int,
        is_parallel: bool = False,
    ) -> "MelCodec":
        """Fit to the first of `waves`, which should come in random order."""
        hop, window = round(sample_rate / _FRAME_RATE / _SPECTRA), 2 * round(0.016 * sample_rate)
        frames = _MelFrames(sample_rate, hop, window, n_mels=40 if sample_rate < 16_000 else 80, floor=1e-4)
        generator = torch.Generator().manual_seed(seed)
        sample = sample_frames((torch.cat([*frames.analyse(wave)]) for wave in waves), generator)
        return cls(
            frames, (parallel_codebooks if is_parallel else residual_codebooks)(sample, n_streams, size, generator)
        )

    def code_vectors(self) -> Tensor:
        return self._codebooks

    def spectra(self, frames: Tensor) -> Tensor:
        return self._frames.magnitudes(frames.reshape(-1, self._frames.n_mels))

    def encode(self, wave: np.ndarray) -> np.ndarray:
        return np.vstack(list(map(self._quantise, self._frames.analyse(wave))))

    def _quantise(self, residual: Tensor) -> np.ndarray:
        codes = []
        for codebook in self._codebooks:
            codes.append(nearest(residual, codebook))
            residual = residual - codebook[codes[-1]]
        return torch.stack(codes, dim=1).numpy()

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return self.decode_batch([codes])[0]

    def decode_batch(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Clips of one length go together, so that none is padded."""
        waves: dict[int, np.ndarray] = {}
        for length, places in funcy.group_by(lambda i: len(clips[i]), range(len(clips))).items():
            for batch in funcy.chunks(max(1, _BATCH_FRAMES // length), places) if length else ():
                codes = np.stack([clips[i] for i in batch]).astype(np.int64)
                require_real_codes(codes, self._codebooks.shape[1])
                frames = self._codebooks[torch.arange(codes.shape[2]), torch.from_numpy(codes)].sum(dim=2)
                waves |= dict(zip(batch, self._frames.synthesise(frames), strict=True))
        return [waves.get(i, np.zeros(0, np.float32)) for i in range(len(clips))]

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / "codec.safetensors").write_bytes(safetensors.torch.save({"codebooks": self._codebooks}))
        return {"kind": "mel", "frames": asdict(self._frames)}

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "MelCodec":
        codebooks = safetensors.torch.load((folder / "codec.safetensors").read_bytes())["codebooks"]
        return cls(_MelFrames(**settings["frames"]), codebooks)


def sample_frames(clips: Iterable[Tensor], generator: torch.Generator) -> Tensor:
    """From the first of `clips`, which should come in random order."""
    sample, n_frames = [], 0
    for clip in clips:
        sample.append(clip[torch.randperm(len(clip), generator=generator)[:_MAX_FRAMES_PER_CLIP]])
        n_frames += len(sample[-1])
        if n_frames >= _MAX_FRAMES:
            break
    return torch.cat(sample)


def nearest(points: Tensor, centres: Tensor, each: Callable[..., Iterable[Tensor]] = map) -> Tensor:
    half_norms = centres.square().sum(dim=1) / 2

    def of_part(part: Tensor) -> Tensor:
        return torch.addmm(half_norms, part, centres.T, alpha=-1).min(dim=1)[1]

    return torch.cat(list(each(of_part, points.split(2048))))


def kmeans(points: Tensor, size: int, generator: torch.Generator) -> Tensor:
    centres = points.new_zeros(size, points.shape[1])
    unused = torch.ones(size, dtype=torch.bool)
    for _ in range(_ROUNDS):
        centres[unused] = points[torch.randint(len(points), (int(unused.sum()),), generator=generator)]
        # Each part on one thread, since torch's own threads could round by their number.
        with ThreadPoolExecutor(os.cpu_count(), initializer=torch.set_num_threads, initargs=(1,)) as pool:
            owner = nearest(points, centres, pool.map)
        counts = torch.bincount(owner, minlength=size)
        unused = counts == 0
        means = torch.zeros_like(centres).index_add_(0, owner, points) / counts[:, None]
        centres = torch.where(unused[:, None], centres, means)
    return centres


def residual_codebooks(points: Tensor, n_streams: int, size: int, generator: torch.Generator) -> Tensor:
    """(streams, size, features). Each is fitted to what those before it leave."""
    codebooks = []
    for _ in range(n_streams):
        codebooks.append(kmeans(points, size, generator))
        points = points - codebooks[-1][nearest(points, codebooks[-1])]
    return torch.stack(codebooks)


def parallel_codebooks(points: Tensor, n_streams: int, size: int, generator: torch.Generator) -> Tensor:
    """The same, but each has principal components of its own, so that a code means the same whatever the others are.

    They lie at right angles, so encoding residuals finds these codes too.
    """
    mean = points.mean(dim=0)
    variances, directions = (part.flip(-1) for part in torch.linalg.eigh(torch.cov(points.T, correction=0)))
    counts = _share_out(variances, n_streams, size)
    codebooks = []
    for own in directions[:, : sum(counts)].split(counts, dim=1):
        codebooks.append(kmeans((points - mean) @ own, size, generator) @ own.T)
    codebooks[0] += mean
    return torch.stack(codebooks)


def _share_out(variances: Tensor, n_streams: int, size: int) -> list[int]:
    """How many components each stream takes, largest first, so that all are left with about the same error."""
    halves = variances.clamp(min=1e-12).log2() / 2
    ranks = torch.arange(1, len(halves) + 1)
    levels = (halves.cumsum(dim=0) - n_streams * math.log2(size)) / ranks  # reverse water-filling
    bits = (halves - levels.max()).clamp(min=0)
    owners = (bits.cumsum(dim=0) - bits / 2)[bits > 0] // max(math.log2(size), 1)
    return owners.long().clamp(max=n_streams - 1).bincount(minlength=n_streams).clamp(min=1).tolist()

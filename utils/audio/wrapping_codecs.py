"""What can be put around a codec: one level for all recordings, a speech encoder's stream, or an aligner's."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import funcy
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError
from ..files import fingerprint
from .aligner import Aligner, can_align
from .codec import Codec, streams_of
from .mel_codec import kmeans, nearest, sample_frames
from .neural_codecs import SPEECH_ENCODERS, Network
from .recordings import resample

LEVEL_DB = -23.0  # of the sound's RMS, from full scale
SILENCE_DB = -40.0  # from the loudest block
_BLOCK_SECONDS = 0.02
_MARGIN_BLOCKS = 3  # left at each end, for a soft first or last consonant
_ENCODER_RATE = 16_000
_ENCODER_SECONDS = 20  # at a time: its attention is quadratic
_ALIGNER_FILE = "codec_aligner.safetensors"
_ALIGNER_FRAMES = 80_000  # to fit to, at most


class WrappingCodec(Codec):
    """Changes how another codec encodes. Given `first_size`, it puts a silent stream before that one's."""

    def __init__(self, inner: Codec, first_size: int | None = None) -> None:
        self.inner = inner
        self.sample_rate = inner.sample_rate
        self.frame_rate = inner.frame_rate
        self.ignores_level = inner.ignores_level
        self.streams = inner.streams
        self._n_own_streams = int(first_size is not None)
        self.n_silent_streams = inner.n_silent_streams + self._n_own_streams
        if first_size is not None:
            n_coarse = inner.streams["coarse_n_codebooks"] + 1
            self.streams = streams_of(first_size, n_coarse, inner.streams["coarse_codebook_size"])

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return self.decode_batch([codes])[0]

    def decode_batch(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.inner.decode_batch([codes[:, self._n_own_streams :] for codes in clips])

    def decode_stream(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return self.inner.decode_stream(codes[:, self._n_own_streams :] for codes in pieces)

    def code_vectors(self) -> torch.Tensor:
        return self.inner.code_vectors()

    def spectra(self, frames: torch.Tensor) -> torch.Tensor:
        return self.inner.spectra(frames)

    def move_to(self, device: torch.device) -> None:
        self.inner.move_to(device)
        self.device = self.inner.device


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


class AlignedCodec(WrappingCodec):
    """A first stream that says when the voice moves on to the prompt's next token, so a model can't lose its place.

    `encode` knows no text, so its first stream is all 0, which stays, as a context's should. `align` fills it in.
    """

    is_aligned = True

    def __init__(self, acoustic: Codec, aligner: Aligner, checks_rows: bool = False) -> None:
        """It can check only the rows of the corpus that it is fitted to, so that isn't stored."""
        super().__init__(acoustic, first_size=2)
        self._aligner = aligner
        self._checks_rows = checks_rows
        self.fingerprint = fingerprint([acoustic.fingerprint, hashlib.sha256(self._stored()).hexdigest()])

    @classmethod
    def fit(cls, acoustic: Codec, clips: Iterable[tuple[np.ndarray, list[int]]], n_tokens: int) -> "AlignedCodec":
        """To the first of `clips`, each a wave and its prompt, which should come in random order."""
        vectors = acoustic.code_vectors().double().numpy()
        rows, n_frames = [], 0
        for wave, prompt in clips:
            codes = acoustic.encode(wave)
            if can_align(codes, prompt):  # the others are refused by name, when their rows are made
                rows.append((codes, prompt))
                n_frames += len(codes)
            if n_frames >= _ALIGNER_FRAMES:
                break
        if not rows:
            raise UserError("align finds no recording with a transcript that fits it. Check the transcripts.")
        aligner = Aligner.fit(vectors, rows, n_tokens)
        return cls(acoustic, aligner, aligner.check_corpus(rows))

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "AlignedCodec":
        return cls(settings["acoustic"], Aligner(**safetensors.numpy.load((folder / _ALIGNER_FILE).read_bytes())))

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / _ALIGNER_FILE).write_bytes(self._stored())
        return {"kind": "aligned", "acoustic": self.inner.save(folder)}

    def may_say(self, codes: np.ndarray, prompt: list[int]) -> bool:
        return not self._checks_rows or self._aligner.may_say(codes[:, 1:], prompt)

    def align(self, codes: np.ndarray, prompt: list[int]) -> np.ndarray:
        """The same codes, whose first stream advances onto each token, and once more into the silence after them."""
        if not can_align(codes, prompt):
            raise UserError(
                f"its transcript has {len(prompt)} tokens, and align needs from 1 to {max(1, len(codes) - 2)} for "
                f"{len(codes)} frames of sound. Check that the two belong together, or prepare the corpus with "
                "--align=False."
            )
        places = self._aligner.places(codes[:, 1:], prompt)
        return np.column_stack([np.diff(places, prepend=0), codes[:, 1:]])

    def encode(self, wave: np.ndarray) -> np.ndarray:
        return np.pad(self.inner.encode(wave), ((0, 0), (1, 0)))

    def _stored(self) -> bytes:
        return safetensors.numpy.save(funcy.walk_values(np.ascontiguousarray, self._aligner._asdict()))

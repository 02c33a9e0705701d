"""Codecs from transformers (EnCodec, DAC, Mimi), and a semantic stream from a speech encoder's features."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from utils.audio.codec import Codec, require_real_codes, streams_of
from utils.audio.kmeans import kmeans, nearest, sample_frames
from utils.audio.recordings import resample
from utils.errors import UserError
from utils.extras import require
from utils.files import fingerprint
from utils.hub import load_from_transformers

_CODECS, _ENCODERS = ("encodec", "dac", "mimi"), ("wav2vec2", "hubert", "wavlm")
_ENCODER_RATE = 16_000
_ENCODER_SECONDS = 20  # at a time: its attention is quadratic


class _Network:
    """A transformers model that is stored with the data. It is built on first use, so trainers never build it."""

    def __init__(self, config: dict[str, Any], weights: np.ndarray, digest: str) -> None:
        self.config, self._weights, self.digest = config, weights, digest  # weights: the bytes of a safetensors file

    @classmethod
    def fetch(cls, name: str, setting: str, model_types: tuple[str, ...], **changes: Any) -> "_Network":
        stored = load_from_transformers("AutoConfig", name, setting)
        if stored.model_type not in model_types:
            raise UserError(f"{setting}={name} is a {stored.model_type}. Give one of {', '.join(model_types)}.")
        if changes and changes["num_hidden_layers"] > stored.num_hidden_layers:
            raise UserError(f"{setting}={name} has {stored.num_hidden_layers} layers. Lower semantic_layer.")
        model = load_from_transformers("AutoModel", name, setting, dtype=torch.float32, **changes)
        tensors = {key: value.contiguous().clone() for key, value in model.state_dict().items()}
        if "masked_spec_embed" in tensors:  # serves only in pretraining, and is random where a checkpoint lacks it
            tensors["masked_spec_embed"].zero_()
        content = safetensors.torch.save(tensors)
        config = json.loads(model.config.to_json_string())
        return cls(config, np.frombuffer(content, np.uint8), hashlib.sha256(content).hexdigest())

    @classmethod
    def load(cls, path: Path, settings: dict[str, Any]) -> "_Network":
        if settings["config"]["model_type"] not in (*_CODECS, *_ENCODERS):
            raise ValueError(f"unknown model_type {settings['config']['model_type']}")
        weights = np.memmap(path, np.uint8, "r")
        with safe_open(path, "np"):  # finds a file that was cut short now, and not after a run has copied it
            return cls(settings["config"], weights, settings["sha256"])

    def save(self, path: Path) -> dict[str, Any]:
        path.write_bytes(self._weights.data)
        return {"config": self.config, "sha256": self.digest}

    @cached_property
    def model(self) -> Any:
        if hashlib.sha256(self._weights.data).hexdigest() != self.digest:
            raise UserError("The stored codec's weights are damaged. Restore its .safetensors files.")
        transformers = require("transformers", "A neural codec")
        # An attention implementation may name code on the hub, as auto_map may.
        plain = {name: value for name, value in self.config.items() if "implementation" not in name}
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**plain), trust_remote_code=False)
        model.load_state_dict(safetensors.torch.load(self._weights.tobytes()))
        return model.eval().requires_grad_(False)


class NeuralCodec:
    """Its first codebook serves as the semantic stream."""

    def __init__(self, network: _Network, n_streams: int, hop: int) -> None:
        self._network, self._n_streams, self._hop, self._family = network, n_streams, hop, network.config["model_type"]
        size = network.config["codebook_size"]
        self.sample_rate: int = network.config["sampling_rate"]
        self.frame_rate = self.sample_rate / hop
        self.streams = streams_of(size, n_streams - 1, size)
        self.fingerprint = fingerprint([network.digest, n_streams, hop, self.sample_rate])

    @classmethod
    def fetch(cls, name: str, n_streams: int) -> "NeuralCodec":
        network = _Network.fetch(name, "codec", _CODECS)
        config = network.model.config
        for option, plain in (("audio_channels", 1), ("normalize", False), ("chunk_length_s", None)):
            if getattr(config, option, plain) != plain:
                raise UserError(
                    f"codec={name} has {option}={getattr(config, option)}, which isn't implemented. Use a mono codec."
                )
        available = config.n_codebooks if config.model_type == "dac" else config.num_quantizers
        if n_streams > available:
            raise UserError(
                f"codec={name} has {available} codebooks, and {n_streams} are asked for. Lower coarse_n_codebooks."
            )
        hop = config.frame_size if config.model_type == "mimi" else config.hop_length
        return cls(network, n_streams, int(hop))

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "NeuralCodec":
        return cls(_Network.load(folder / "codec.safetensors", settings), settings["n_streams"], settings["hop"])

    def save(self, folder: Path) -> dict[str, Any]:
        return {
            "kind": "neural",
            "n_streams": self._n_streams,
            "hop": self._hop,
            **self._network.save(folder / "codec.safetensors"),
        }

    def encode(self, wave: np.ndarray) -> np.ndarray:
        model = self._network.model
        samples = F.pad(torch.tensor(wave, dtype=torch.float32), (0, -len(wave) % self._hop))[None, None]
        options = {"bandwidth": max(model.config.target_bandwidths)} if self._family == "encodec" else {}
        codes = model.encode(samples, **options).audio_codes
        return codes.flatten(0, -2)[: self._n_streams].T.numpy()

    def decode(self, codes: np.ndarray) -> np.ndarray:
        require_real_codes(codes, self.streams["coarse_codebook_size"])
        if len(codes) == 0:
            return np.zeros(0, np.float32)
        ids = torch.from_numpy(codes.T.astype(np.int64))[None]
        inputs = (
            {"audio_codes": ids[None], "audio_scales": [None]} if self._family == "encodec" else {"audio_codes": ids}
        )
        return self._network.model.decode(**inputs).audio_values.flatten().numpy()


class SemanticCodec:
    """Puts a stream of clustered speech features before an acoustic codec's streams, which all count as coarse."""

    def __init__(self, acoustic: Codec, encoder: _Network, centres: Tensor) -> None:
        self._acoustic, self._encoder, self._centres = acoustic, encoder, centres
        self.sample_rate, self.frame_rate = acoustic.sample_rate, acoustic.frame_rate
        n_coarse, size = acoustic.streams["coarse_n_codebooks"] + 1, acoustic.streams["coarse_codebook_size"]
        self.streams = streams_of(len(centres), n_coarse, size)
        self.fingerprint = fingerprint(
            [acoustic.fingerprint, encoder.digest, hashlib.sha256(centres.numpy().data).hexdigest()]
        )

    @classmethod
    def fit(
        cls, acoustic: Codec, name: str, layer: int, size: int, waves: Callable[[int], Iterable[np.ndarray]], seed: int
    ) -> "SemanticCodec":
        """`waves` gives recordings at a sample rate, in random order. Layers above `layer` are left out."""
        encoder = _Network.fetch(name, "semantic_model", _ENCODERS, num_hidden_layers=layer)
        generator = torch.Generator().manual_seed(seed)
        frames = sample_frames((_features(encoder, wave) for wave in waves(_ENCODER_RATE)), generator)
        return cls(acoustic, encoder, kmeans(frames, size, generator))

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any], acoustic: Codec) -> "SemanticCodec":
        centres = safetensors.torch.load((folder / "codec_centres.safetensors").read_bytes())["centres"]
        return cls(acoustic, _Network.load(folder / "codec_encoder.safetensors", settings), centres)

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / "codec_centres.safetensors").write_bytes(safetensors.torch.save({"centres": self._centres}))
        encoder = self._encoder.save(folder / "codec_encoder.safetensors")
        return {"kind": "semantic", "acoustic": self._acoustic.save(folder), **encoder}

    def encode(self, wave: np.ndarray) -> np.ndarray:
        coarse = self._acoustic.encode(wave)
        features = _features(self._encoder, resample(wave, self.sample_rate, _ENCODER_RATE))
        at_frame_rate = F.adaptive_avg_pool1d(features.T, len(coarse)).T
        return np.column_stack([nearest(at_frame_rate, self._centres).numpy(), coarse])

    def decode(self, codes: np.ndarray) -> np.ndarray:
        if codes.shape[1] < 2:
            raise UserError("This codec's semantic stream alone has no sound. Use a model with coarse streams.")
        return self._acoustic.decode(codes[:, 1:])


def _features(encoder: _Network, wave: np.ndarray) -> Tensor:
    """(frames, width), of a wave at the encoder's rate."""
    samples = torch.tensor(wave, dtype=torch.float32)
    samples = F.layer_norm(samples, samples.shape, eps=1e-7)
    samples = F.pad(samples, (0, max(0, _ENCODER_RATE // 20 - len(samples))))  # its convolutions need 25 ms
    parts = samples.chunk(math.ceil(len(samples) / (_ENCODER_RATE * _ENCODER_SECONDS)))
    return torch.cat([encoder.model(part[None]).last_hidden_state[0] for part in parts])

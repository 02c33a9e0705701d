"""The published codecs: transformers' Mimi, EnCodec and DAC, which take a clip of any length in windows, and SNAC."""

import hashlib
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import funcy
import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError, require
from ..files import fingerprint, hash_file
from ..hub import download, is_hub_id, load_from_transformers
from .codec import Codec, require_real_codes, streams_of

CODECS = ("encodec", "dac", "mimi")
SPEECH_ENCODERS = ("wav2vec2", "hubert", "wavlm")
# Frames in a window, and in its margins, which reach further than any convolution. Mimi's don't look ahead.
_WINDOWS = {"mimi": (50, 8, 0), "encodec": (1000, 64, 64), "dac": (1000, 64, 64)}
_STREAMED_FRAMES = 6  # with fewer, a CPU spends its time on reading the weights
_LATENT_STREAMS = 8
_WITH_MEMORY = ("LSTM", "MimiTransformerModel")
_IMPLEMENTED = {"audio_channels": 1, "normalize": False, "chunk_length_s": None}
_WEIGHTS = "pytorch_model.bin"


class Weights:
    """A safetensors file, known by its hash. It is mapped, so it outlasts its name, and processes share it."""

    def __init__(self, path: Path, digest: str) -> None:
        self.digest = digest
        self._file = (path.resolve(), path.stat())
        self._content = np.memmap(path, np.uint8, "r")
        self._tensors = safetensors.torch.load_file(path)  # finds a file that was cut short before a run copies it

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Weights":
        stored = {name: (x.float() if x.is_floating_point() else x).contiguous() for name, x in tensors.items()}
        with tempfile.TemporaryDirectory() as scratch:
            safetensors.torch.save_file(stored, path := Path(scratch) / "weights")
            return cls(path, hash_file(path))

    def save(self, path: Path) -> None:
        """As a hard link where that can be: it takes no space, and is an ordinary file to whoever copies the folder."""
        path.unlink(missing_ok=True)  # writing through an earlier link would change every folder that shares it
        with suppress(OSError):  # such as another file system, or one without links
            if os.path.samestat(self._file[0].stat(), self._file[1]):
                path.hardlink_to(self._file[0])
        if not path.exists():
            path.write_bytes(self._content.data)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        if hashlib.sha256(self._content.data).hexdigest() != self.digest:
            raise UserError("The stored codec's weights are damaged. Restore its .safetensors files.")
        return self._tensors


def _flat_name(name: str) -> str:
    """Some releases of transformers nest Mimi's weights in an encoder and a decoder."""
    return re.sub(r"^(en|de)coder\.(?!layers)", "", name).replace("_seanet", "")


class Network:
    """A transformers model that is stored with the data. It is built on first use, so trainers never build it."""

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self.config = config
        self.weights = weights

    @classmethod
    def fetch(cls, name: str, setting: str, model_types: tuple[str, ...], **changes: Any) -> "Network":
        stored = load_from_transformers("AutoConfig", name, setting)
        if stored.model_type not in model_types:
            raise UserError(f"{setting}={name} is a {stored.model_type}. Give one of {', '.join(model_types)}.")
        if changes and changes["num_hidden_layers"] > stored.num_hidden_layers:
            raise UserError(f"{setting}={name} has {stored.num_hidden_layers} layers. Lower semantic_layer.")
        model = load_from_transformers("AutoModel", name, setting, dtype=torch.float32, **changes)
        tensors = {key: value.clone() for key, value in model.state_dict().items()}  # some share their memory
        if "masked_spec_embed" in tensors:  # serves only in pretraining, and is random where a checkpoint lacks it
            tensors["masked_spec_embed"].zero_()
        return cls(json.loads(model.config.to_json_string()), Weights.of(tensors))

    @classmethod
    def load(cls, path: Path, settings: dict[str, Any]) -> "Network":
        if settings["config"]["model_type"] not in (*CODECS, *SPEECH_ENCODERS):
            raise ValueError(f"unknown model_type {settings['config']['model_type']}")
        return cls(settings["config"], Weights(path, settings["sha256"]))

    def save(self, path: Path) -> dict[str, Any]:
        self.weights.save(path)
        return {"config": self.config, "sha256": self.weights.digest}

    @property
    def transformers_config(self) -> Any:
        # An attention implementation may name code on the hub, as auto_map may.
        plain = {name: value for name, value in self.config.items() if "implementation" not in name}
        return require("transformers", "A neural codec").AutoConfig.for_model(**plain)

    @cached_property
    def model(self) -> Any:
        transformers = require("transformers", "A neural codec")
        model = transformers.AutoModel.from_config(self.transformers_config, trust_remote_code=False)
        tensors = self.weights.tensors
        if self.config["model_type"] == "mimi":
            names = {_flat_name(name): name for name in model.state_dict()}
            tensors = {names[_flat_name(name)]: tensor for name, tensor in tensors.items()}
        model.load_state_dict(tensors, assign=True)
        return model.eval().requires_grad_(False)


@contextmanager
def _in_full_float32(device: torch.device) -> Iterator[None]:
    """Whatever the caller computes in: in bfloat16, a fifth of the codes change."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    exactly = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    try:
        with exactly, torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)


class _Window(NamedTuple):
    source: Tensor
    n_before: int  # frames of margin, whose results are dropped
    n_kept: int


class NeuralCodec(Codec):
    """Its first codebook serves as the semantic stream."""

    network: Network

    def __init__(self, network: Network, n_streams: int, stated_hop: int) -> None:
        self.network = network
        self._n_streams = n_streams
        self._stated_hop = stated_hop
        self._family = network.config["model_type"]
        # The published configs of DAC state a hop_length of 512, whatever its strides come to.
        self._hop = math.prod(network.config["downsampling_ratios"]) if self._family == "dac" else stated_hop
        size = network.config["codebook_size"]
        self.sample_rate = network.config["sampling_rate"]
        self.frame_rate = self.sample_rate / self._hop
        self.streams = streams_of(size, n_streams - 1, size)
        self.fingerprint = fingerprint([network.weights.digest, n_streams, stated_hop, self.sample_rate])

    @classmethod
    def fetch(cls, name: str, config: dict[str, Any], n_streams: int) -> "NeuralCodec | None":
        is_known = config.get("model_type") in CODECS
        return cls._checked(Network.fetch(name, "codec", CODECS), name, n_streams) if is_known else None

    @classmethod
    def of_weights(cls, config: dict[str, Any], tensors: dict[str, Tensor], n_streams: int) -> "NeuralCodec":
        """A part of another model, whose config may be in an older form."""
        network = Network(config, Weights.of(tensors))
        network.config = json.loads(network.transformers_config.to_json_string())
        return cls._checked(network, config["model_type"], n_streams)

    @classmethod
    def _checked(cls, network: Network, name: str, n_streams: int) -> "NeuralCodec":
        config = network.transformers_config
        causal = {"use_causal_conv": True} if config.model_type == "mimi" else {}
        for option, plain in (_IMPLEMENTED | causal).items():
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
        return cls(Network.load(folder / "codec.safetensors", settings), settings["n_streams"], settings["hop"])

    def save(self, folder: Path) -> dict[str, Any]:
        network = self.network.save(folder / "codec.safetensors")
        return {"kind": "neural", "n_streams": self._n_streams, "hop": self._stated_hop, **network}

    def move_to(self, device: torch.device) -> None:
        self.device = device

    def encode(self, wave: np.ndarray) -> np.ndarray:
        samples = torch.from_numpy(np.require(wave, np.float32, ["C", "W"]))
        return np.concatenate(list(self._through(self._encode_window, self._windows(samples, self._hop), 1)))

    def decode(self, codes: np.ndarray) -> np.ndarray:
        require_real_codes(codes, self.streams["coarse_codebook_size"])
        if len(codes) == 0:
            return np.zeros(0, np.float32)
        windows = self._windows(torch.from_numpy(codes.astype(np.int64)), 1)
        return np.concatenate(list(self._through(self._decode_window, windows, self._hop)))

    def decode_stream(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        _, n_before, n_after = _WINDOWS[self._family]

        def windows() -> Iterator[_Window]:
            before: list[np.ndarray] = []
            for frames in funcy.chunks(_STREAMED_FRAMES, funcy.cat(pieces)):
                yield _Window(torch.from_numpy(np.array(before + frames, np.int64)), len(before), len(frames))
                before = (before + frames)[-n_before:]

        return super().decode_stream(pieces) if n_after else self._through(self._decode_window, windows(), self._hop)

    def _windows(self, source: Tensor, frame_size: int) -> Iterator[_Window]:
        size, most_before, n_after = _WINDOWS[self._family]
        n_frames = math.ceil(len(source) / frame_size)
        starts = range(0, max(1, n_frames - n_after), size)
        for start in starts:
            n_before = min(start, most_before)
            n_kept = n_frames - start if start == starts[-1] else size
            part = source[(start - n_before) * frame_size : (start + n_kept + n_after) * frame_size]
            yield _Window(part, n_before, n_kept)

    def _through(self, work: Callable[..., Tensor], windows: Iterable[_Window], n_out: int) -> Iterator[np.ndarray]:
        """`n_out` is the size of a frame of the result."""
        model = self.network.model.to(self.device)
        memories = [_Memory(layer) for layer in model.modules() if type(layer).__name__ in _WITH_MEMORY]
        for source, n_before, n_kept in windows:
            for memory in memories:
                memory.expect(n_before, n_kept)
            with _in_full_float32(self.device):
                result = work(source.to(self.device))
            yield result[n_before * n_out : (n_before + n_kept) * n_out].cpu().numpy()

    def _encode_window(self, samples: Tensor) -> Tensor:
        model = self.network.model
        if self._family == "dac":  # as its feature extractor does; the others pad in each layer
            samples = F.pad(samples, (0, -len(samples) % self._hop))
            options = {"n_quantizers": self._n_streams}
        elif self._family == "encodec":
            n_streams_at = model.quantizer.get_num_quantizers_for_bandwidth
            options = {
                "bandwidth": min(b for b in model.config.target_bandwidths if n_streams_at(b) >= self._n_streams)
            }
        else:
            options = {"num_quantizers": max(self._n_streams, model.config.num_semantic_quantizers)}
        return model.encode(samples[None, None], **options).audio_codes.flatten(0, -2)[: self._n_streams].T

    def _decode_window(self, codes: Tensor) -> Tensor:
        decode = self.network.model.decode
        if self._family == "encodec":
            return decode(codes.T[None, None], audio_scales=[None]).audio_values.flatten()
        return decode(audio_codes=codes.T[None]).audio_values.flatten()


class MimiLatents(NeuralCodec):
    """Mimi, whose decoder is given the vectors that its codes stand for, or any others."""

    def __init__(self, network: Network) -> None:
        super().__init__(network, _LATENT_STREAMS, 2 * math.prod(network.config["upsampling_ratios"]))

    def play(self, latents: Tensor) -> np.ndarray:
        """(frames, features), of any length."""
        self.network.model.quantizer.decode = funcy.identity
        return np.concatenate(list(self._through(self._decode_window, self._windows(latents, 1), self._hop)))

    def latents_of(self, waves: Tensor) -> Tensor:
        """(clips, samples) -> (clips, frames, features). This and `waves_of` are for short clips, in training."""
        model = self.network.model
        codes = model.encode(waves[:, None], num_quantizers=min(_LATENT_STREAMS, model.config.num_quantizers))
        return type(model.quantizer).decode(model.quantizer, codes.audio_codes).mT.float()

    def waves_of(self, latents: Tensor) -> Tensor:
        self.network.model.quantizer.decode = funcy.identity
        return self.network.model.decode(latents.mT).audio_values[:, 0].float()


class _Memory:
    """Takes over a layer whose memory no margin is long enough for, and carries its state across windows."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._state: Any = None
        self._earlier: list[Tensor] = []  # its last outputs, for the next window's margin

    def expect(self, n_before: int, n_kept: int) -> None:
        is_lstm = isinstance(self._layer, nn.LSTM)
        self._layer.forward = partial(self._lstm, n_before, n_kept) if is_lstm else partial(self._transformer, n_before)

    def _lstm(self, n_before: int, n_kept: int, frames: Tensor) -> tuple[Tensor, None]:
        """EnCodec's, on (frames, 1, width)."""
        outputs = [earlier[-n_before:] for earlier in self._earlier]
        kept, self._state = nn.LSTM.forward(self._layer, frames[n_before : n_before + n_kept], self._state)
        self._earlier = [kept]
        outputs.append(kept)
        if len(after := frames[n_before + n_kept :]):
            outputs.append(nn.LSTM.forward(self._layer, after, self._state)[0])
        return torch.cat(outputs), None

    def _transformer(self, n_before: int, steps: Tensor, *_: Any, **__: Any) -> Any:
        """Mimi's, on (1, two steps a frame, width). Its cache holds one sliding window."""
        if self._state is None:
            self._state = require("transformers", "Mimi").DynamicCache(config=self._layer.config)
        output = type(self._layer).forward(self._layer, steps[:, 2 * n_before :], None, None, self._state, True)
        margin = [earlier[:, -2 * n_before :] for earlier in self._earlier]
        self._earlier = [torch.cat([*margin, output.last_hidden_state], dim=1)]
        output.last_hidden_state = self._earlier[0]
        return output


class SnacCodec(Codec):
    """SNAC (Siuzdak et al. 2024). A frame is one step of its slowest level: with Orpheus's, 1 + 2 + 4 codes."""

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self._config, self._weights = config, weights
        strides = config["vq_strides"]
        self._counts = [strides[0] // stride for stride in strides]
        self.sample_rate = config["sampling_rate"]
        self.frame_rate = self.sample_rate / (math.prod(config["encoder_rates"]) * strides[0])
        self.streams = streams_of(config["codebook_size"], sum(self._counts) - 1, config["codebook_size"])
        self.fingerprint = fingerprint([config, weights.digest])

    @classmethod
    def fetch(cls, name: str, config: dict[str, Any], n_streams: int) -> "SnacCodec | None":
        """It has the streams that it has."""
        if "vq_strides" not in config:
            return None
        folder = download(name, ["config.json", _WEIGHTS], "codec") if is_hub_id(name) else Path(name)
        if config.get("attn_window_size", 32):
            raise UserError(f"codec={name} has attention, which isn't implemented. Use SNAC's model for 24 kHz.")
        model = require("snac", f"codec={name}").SNAC(**config)
        model.load_state_dict(torch.load(folder / _WEIGHTS, "cpu", weights_only=True))
        return cls(config, Weights.of(model.state_dict()))

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "SnacCodec":
        return cls(settings["config"], Weights(folder / "codec.safetensors", settings["sha256"]))

    def save(self, folder: Path) -> dict[str, Any]:
        self._weights.save(folder / "codec.safetensors")
        return {"kind": "snac", "config": self._config, "sha256": self._weights.digest}

    def move_to(self, device: torch.device) -> None:
        self.device = device

    def encode(self, wave: np.ndarray) -> np.ndarray:
        with _in_full_float32(self.device):
            levels = self._model.to(self.device).encode(torch.tensor(wave, device=self.device).float()[None, None])
        return torch.cat([codes.view(-1, n) for codes, n in zip(levels, self._counts, strict=True)], 1).cpu().numpy()

    def decode(self, codes: np.ndarray) -> np.ndarray:
        require_real_codes(codes, self._config["codebook_size"])
        if codes.shape[1] < sum(self._counts):
            raise UserError("SNAC makes sound only of all its streams. Leave out coarse_n_codebooks.")
        if not len(codes):
            return np.zeros(0, np.float32)
        levels = torch.from_numpy(codes.astype(np.int64)).to(self.device).split(self._counts, dim=1)
        model = self._model.to(self.device)
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), _in_full_float32(self.device):
            torch.manual_seed(0)  # the decoder adds noise
            return model.decode([level.reshape(1, -1) for level in levels])[0, 0].cpu().numpy()

    @cached_property
    def _model(self) -> Any:
        with torch.random.fork_rng([]), torch.inference_mode(False):
            model = require("snac", "This codec").SNAC(**self._config)
            model.load_state_dict(self._weights.tensors)
        return model.eval().requires_grad_(False)

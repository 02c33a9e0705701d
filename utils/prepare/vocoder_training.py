"""Train the vocoder's mapper on the user's recordings: to predict Mimi's latents, and then to sound right."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..audio.codec import Codec
from ..audio.neural_codecs import MimiLatents, Network
from ..audio.recordings import resample
from ..audio.vocoder import Mapper, frames_of
from ..audio.whisper import Whisper
from ..errors import UserError, require
from ..resuming import progress_bar
from ..train.hardware import fast_dtype, tune
from ..train.optimizer import Muon

_RATE = 24_000
_STEP = 1920  # samples in one of Mimi's frames, and in two of ours
_PIECE = 64  # of Mimi's frames, encoded at a time
_MOST_SECONDS = 3600
_PEAK = 0.5
_CROP = 24  # of Mimi's frames, in a training row
_LISTENER = "openai/whisper-tiny"
_SOUND_WEIGHT = 3.0  # of the two losses on the sound, beside that on the latents


class _Speech(NamedTuple):
    """Recordings end to end, (Mimi's frames, ...); or crops of them, (rows, _CROP, ...)."""

    waves: Tensor  # (..., _STEP)
    frames: Tensor  # (..., 2, log-mel features)
    latents: Tensor  # (..., latent features)

    def crops(self, n: int, device: torch.device) -> "_Speech":
        places = torch.randint(len(self.waves) - _CROP, (n, 1)) + torch.arange(_CROP)
        return _Speech(*(part[places].to(device, torch.float32) for part in self))


def train_vocoder(
    codec: Codec, name: str, waves: Callable[[int], Iterable[np.ndarray]], n_iters: int, seed: int, device: torch.device
) -> tuple[Mapper, Network]:
    """`waves` gives recordings at a sample rate, in random order."""
    mimi = MimiLatents(Network.fetch(name, "vocoder", ("mimi",)))
    if (mimi.sample_rate, codec.frame_rate) != (_RATE, 2 * mimi.frame_rate):
        raise UserError("vocoder needs Mimi's published rates, and a sample_rate such as 16000 or 24000. Set those.")
    mimi.network.model.to(device)
    tune(device, "float32")
    dtype = fast_dtype(device)
    autocast = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
    heard = _listener(device, dtype)
    joined, frames = _end_to_end(codec, waves(_RATE))
    with autocast():
        pieces = progress_bar(joined.split(_PIECE), "encoding for the vocoder", "pieces")
        targets = [mimi.latents_of(piece.to(device, torch.float32).view(1, -1))[0].cpu() for piece in pieces]
    speech = _Speech(joined, frames, torch.cat(targets))

    def loss_of(n_rows: int, is_heard: bool) -> Tensor:
        rows = speech.crops(n_rows, device)
        with autocast():
            latents = mapper(rows.frames.flatten(1, 2))
            played = mimi.waves_of(latents) if is_heard else None
        loss = F.mse_loss(latents, rows.latents) / mapper.latent_spread.square()
        if played is not None:  # regression alone shrinks the latents towards their mean, which sounds dull
            loss = loss + _SOUND_WEIGHT * sum(map(F.l1_loss, heard(played), heard(rows.waves.flatten(1))))
        return loss

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        mapper = Mapper(speech.frames.flatten(0, 1), speech.latents).to(device)
        _train(mapper, partial(loss_of, 32, False), n_iters, 3e-3, dtype, "fitting the vocoder")
        _train(mapper.eval(), partial(loss_of, 6, True), n_iters // 10, 5e-4, dtype, "tuning the vocoder's sound")
    return mapper.cpu(), Network(mimi.network.config, mimi.network.weights)


def _end_to_end(codec: Codec, waves: Iterable[np.ndarray]) -> tuple[Tensor, Tensor]:
    """The waves and the frames of a _Speech."""
    clips, frames, n_frames = [], [], 0
    for wave in waves:
        wave = np.pad(wave, (0, -len(wave) % _STEP)) * np.float32(_PEAK / max(np.abs(wave).max(), 1e-4))
        clips.append(torch.from_numpy(wave).view(-1, _STEP).half())
        codes = codec.encode(resample(wave, _RATE, codec.sample_rate))[: 2 * len(clips[-1])]
        frames.append(frames_of(codes, codec).unflatten(0, (-1, 2)))
        n_frames += len(clips[-1])
        if n_frames * _STEP >= _MOST_SECONDS * _RATE:
            break
    if n_frames <= _CROP:
        raise UserError("vocoder learns from the recordings, and they last under two seconds. Add more.")
    return torch.cat(clips), torch.cat(frames)


def _listener(device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], list[Tensor]]:
    """(rows, samples) -> their log-mel spectra, and Whisper's states, which attend to what makes the words."""
    whisper = Whisper(_LISTENER, "vocoder", device, dtype)
    window, hop = _RATE // 40, _RATE // 100  # Whisper's 25 and 10 ms
    bank = require("transformers.audio_utils", "vocoder").mel_filter_bank
    filters = torch.tensor(bank(window // 2 + 1, 80, 0, 8000, _RATE, "slaney", "slaney").T, device=device).float()

    def heard(waves: Tensor) -> list[Tensor]:
        taper = torch.hann_window(window, device=device) * 16_000 / _RATE  # to the level that Whisper knows
        spectra = torch.stft(waves, window, hop, window=taper, return_complex=True)[:, :, :-1]
        log_mels = (filters @ torch.view_as_real(spectra).square().sum(dim=-1) + 2e-6).log10() / 4 + 1
        return [log_mels, whisper.encoder(whisper.taking(log_mels)).last_hidden_state.float()]

    return heard


def _train(
    mapper: Mapper, loss_of: Callable[[], Tensor], n_iters: int, rate: float, dtype: torch.dtype, label: str
) -> None:
    weights = list(mapper.parameters())
    matrices = [weight for weight in weights if weight.ndim == 2]
    optimizer = Muon([{"params": weights, "weight_decay": 0.1}], matrices, (0.9, 0.95), dtype)
    for step in progress_bar(range(n_iters), label, "steps"):
        optimizer.param_groups[0]["lr"] = rate * min(30 * (step + 1) / n_iters, 1 - step / n_iters)
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()

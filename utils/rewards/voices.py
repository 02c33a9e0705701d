"""Is a clip in the right voice? The cosine between its speaker embedding and that of a reference recording."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..audio.recordings import Clip, read_recording
from ..data.samples import VOICE_FIELDS, Sample
from ..errors import UserError, package_folder, require
from ..hub import load_from_transformers
from .judge import FRAME_SECONDS, SAMPLE_RATE, Judge, Setup, frame_levels, silences, wave_of

Embed = Callable[[Sequence[np.ndarray]], Tensor]  # waves at SAMPLE_RATE -> (clips, features) of length 1
_N_FFT = 400
_HOP = 160
_WINDOW_FRAMES = 160  # that Resemblyzer reads at a time
_WINDOW_STEP = 77
_WINDOWS_AT_ONCE = 128
_KEPT_SILENCE_FRAMES = 5  # beside speech


def speaker_similarity(model: str, setup: Setup) -> Judge:
    embed = speaker_embedder(model, setup.device)

    @lru_cache(maxsize=4096)
    def voice_in(path: Path) -> Tensor:
        return embed([read_recording(Clip(path), SAMPLE_RATE)])[0]

    def judge(samples: Sequence[Sample]) -> list[float]:
        waves = [wave_of(sample) for sample in samples]
        voices = torch.stack([voice_in(_reference_of(sample)) for sample in samples])
        return (embed(waves) * voices).sum(dim=1).tolist()

    return judge


def speaker_embedder(model: str, device: torch.device) -> Embed:
    return _resemblyzer(device) if model == "resemblyzer" else _x_vectors(model, device)


def _reference_of(sample: Sample) -> Path:
    name = next((name for name in VOICE_FIELDS if sample.get(name)), None)
    if name is None:
        raise UserError(
            f"The sample {sample['id']} has no voice for the speaker reward to compare with. Give each prompt a "
            "reference_audio field; or speaker_audio, which the model doesn't hear."
        )
    clip = Clip(Path(sample[name]))
    if clip.is_codes or not clip.path.is_file():
        raise UserError(f"There is no recording at {clip.path}. Check the {name} of the sample {sample['id']}.")
    return clip.path


def _x_vectors(name: str, device: torch.device) -> Embed:
    stored = load_from_transformers("AutoConfig", name, "reward")
    if not any("ForXVector" in kind for kind in stored.architectures or ()):
        raise UserError(
            f"reward=speaker:{name} has no x-vector head, so its scores would be random. Choose a speaker model, "
            "such as microsoft/wavlm-base-plus-sv."
        )
    model = load_from_transformers("AutoModelForAudioXVector", name, "reward", dtype=torch.float32).to(device).eval()
    extract = load_from_transformers("AutoFeatureExtractor", name, "reward")

    @torch.inference_mode()
    def embed(wave: np.ndarray) -> Tensor:
        """Alone, since these models normalise over time, padding and all."""
        long_enough = np.pad(wave, (0, max(0, SAMPLE_RATE // 2 - len(wave))))
        inputs = extract(long_enough, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return model(**inputs.to(device)).embeddings[0].cpu()

    return lambda waves: F.normalize(torch.stack([embed(wave) for wave in waves]))


def _resemblyzer(device: torch.device) -> Embed:
    """Resemble AI's weights. Their package's code needs a voice detector that today's setuptools can't import."""
    weights = torch.load(package_folder("resemblyzer", "reward=speaker") / "pretrained.pt", "cpu", weights_only=True)
    model = nn.ModuleDict({"lstm": nn.LSTM(40, 256, 3, batch_first=True), "linear": nn.Linear(256, 256)})
    model.load_state_dict({name: weights["model_state"][name] for name in model.state_dict()})
    model.to(device)
    mel_filter_bank = require("transformers.audio_utils", "reward=speaker").mel_filter_bank
    filters = torch.tensor(mel_filter_bank(_N_FFT // 2 + 1, 40, 0, 8000, SAMPLE_RATE, "slaney", "slaney")).float()

    def windows_of(wave: np.ndarray) -> Tensor:
        """(windows, frames, bands) of mel power, at the loudness that the model was trained on."""
        speech = torch.tensor(_without_silences(wave))
        speech = F.pad(speech * 10 ** (-30 / 20) / speech.square().mean().sqrt().clamp(min=1e-6), (0, _N_FFT))
        spectra = torch.stft(speech, _N_FFT, _HOP, window=torch.hann_window(_N_FFT), return_complex=True)
        mels = spectra.abs().square().T @ filters
        mels = mels.repeat(-(-_WINDOW_FRAMES // len(mels)), 1)  # a short clip is looped: silence has a voice too
        n_windows = 1 + -(-(len(mels) - _WINDOW_FRAMES) // _WINDOW_STEP)
        starts = torch.linspace(0, len(mels) - _WINDOW_FRAMES, n_windows).long()
        return mels[starts[:, None] + torch.arange(_WINDOW_FRAMES)]

    @torch.inference_mode()
    def embed(waves: Sequence[np.ndarray]) -> Tensor:
        windows = [windows_of(wave) for wave in waves]
        states = [model["lstm"](batch.to(device))[0][:, -1] for batch in torch.cat(windows).split(_WINDOWS_AT_ONCE)]
        each = F.normalize(model["linear"](torch.cat(states)).relu()).cpu()
        return F.normalize(torch.stack([own.mean(dim=0) for own in each.split([len(x) for x in windows])]))

    return embed


def _without_silences(wave: np.ndarray) -> np.ndarray:
    frame = round(FRAME_SECONDS * SAMPLE_RATE)
    is_kept = np.ones(len(wave), bool)
    for start, stop in zip(*silences(frame_levels(wave, SAMPLE_RATE)), strict=True):
        is_kept[(start + _KEPT_SILENCE_FRAMES) * frame : max(0, stop - _KEPT_SILENCE_FRAMES) * frame] = False
    return wave[is_kept] if len(wave) else np.zeros(1, np.float32)

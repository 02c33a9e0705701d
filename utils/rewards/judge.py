"""What a judge is given and gives back, and the flaws that judges don't hear, or even like."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..audio.recordings import INAUDIBLE, resample
from ..data.samples import Sample
from ..errors import UserError

SAMPLE_RATE = 16_000  # of every speech judge
FRAME_SECONDS = 0.02
_SILENT_DECIBELS = 25  # below the clip's loudest frame. A room's own sound lies 30 to 50 below
_SHORTEST_SECONDS = 0.1
_SHORTEST_DRONE_SECONDS = 2.5
_DRONE_FRAME_SECONDS = 0.1
_DRONE_LIKENESS = 0.97  # the cosine between a frame's spectrum and the clip's, which nine tenths of its frames reach


class Errors(NamedTuple):
    """An error rate, in the form that adds up over a test set."""

    n_errors: int
    length: int  # of what should have been said


Judge = Callable[[Sequence[Sample]], Sequence[float | Errors]]  # one for each sample; a higher float is better


@dataclass(frozen=True)
class Setup:
    """What judges are built from. settings.py describes the settings."""

    device: torch.device
    asr_choices: list[str] | None
    whisper_seconds: float
    language: str | None
    dtype: torch.dtype = torch.float32  # of Whisper, which is most of a reward's cost
    loaded: dict[str, Any] = field(default_factory=dict)  # models that several judges share, by name


def need(sample: Sample, name: str) -> Any:
    if sample.get(name) is None:
        raise UserError(f"The reward needs {name}, and the sample {sample['id']} has none. Choose another reward.")
    return sample[name]


def wave_of(sample: Sample) -> np.ndarray:
    """At SAMPLE_RATE."""
    return resample(np.asarray(need(sample, "audio"), np.float32), sample["sample_rate"], SAMPLE_RATE)


def flaw_of(sample: Sample, max_silence_seconds: float) -> str | None:
    levels = frame_levels(sample["audio"], sample["sample_rate"])
    if sample.get("is_cut"):
        return "cut off"
    if len(levels) * FRAME_SECONDS < _SHORTEST_SECONDS or levels.max() < INAUDIBLE:
        return "empty"
    starts, stops = silences(levels)
    if (stops - starts).max(initial=0) * FRAME_SECONDS > max_silence_seconds:
        return "long silence"
    return "drone" if _is_a_drone(sample["audio"], sample["sample_rate"]) else None


def _is_a_drone(wave: np.ndarray, sample_rate: int) -> bool:
    if len(wave) < _SHORTEST_DRONE_SECONDS * sample_rate:
        return False
    size = round(_DRONE_FRAME_SECONDS * sample_rate)
    spectra = np.abs(np.fft.rfft(wave[: len(wave) // size * size].reshape(-1, size) * np.hanning(size)))
    likeness = torch.cosine_similarity(torch.tensor(spectra), torch.tensor(spectra.mean(axis=0)))
    return bool(likeness.quantile(0.1) > _DRONE_LIKENESS)


def frame_levels(wave: np.ndarray, sample_rate: int) -> np.ndarray:
    """Each frame's spread, which a constant offset doesn't raise."""
    size = round(FRAME_SECONDS * sample_rate)
    return wave[: len(wave) // size * size].reshape(-1, size).std(axis=1)


def silences(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first frame of each silence, and the frame after its last."""
    is_silent = levels < levels.max(initial=0) * 10 ** (-_SILENT_DECIBELS / 20)
    edges = np.flatnonzero(np.diff(is_silent, prepend=False, append=False))
    return edges[::2], edges[1::2]

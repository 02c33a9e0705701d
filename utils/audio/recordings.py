"""Read a recording as mono samples, or the codes that a user made of one elsewhere."""

import io
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from utils.errors import UserError

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aif", ".aiff", ".npy")
_MAX_SECONDS = 3600  # read at once
_UNDECODABLE = (soundfile.SoundFileError, TypeError)  # the second for a .raw file, which has no header


class Clip(NamedTuple):
    path: Path
    start: int = 0  # in the file's own samples
    stop: int | None = None

    @property
    def is_codes(self) -> bool:
        return self.path.suffix.lower() == ".npy"


def cut_into_windows(clip: Clip, seconds: float | None) -> tuple[int, list[Clip]]:
    """A recording's sample rate and its windows, from its header alone. An empty one has none."""
    if not clip.path.is_file():
        raise UserError(f"there is no recording at {clip.path}. Paths count from the folder of the list.")
    if clip.is_codes:
        if seconds:
            raise UserError("window_seconds can't cut codes. Leave it out: pretraining draws windows of long rows.")
        return 0, [clip] if len(read_codes(clip)) else []
    try:
        info = soundfile.info(clip.path)
    except _UNDECODABLE as error:
        raise UserError(f"{clip.path} can't be decoded ({_cause(error)}). Save it as WAV, FLAC, OGG or MP3.") from None
    if min(info.duration, seconds or math.inf) > _MAX_SECONDS:
        raise UserError(
            f"{clip.path} lasts {info.duration:.0f} s, past the limit of {_MAX_SECONDS}. Set window_seconds."
        )
    size = max(1, round(seconds * info.samplerate) if seconds else info.frames)
    return info.samplerate, [Clip(clip.path, start, start + size) for start in range(0, info.frames, size)]


def read_recording(clip: Clip, sample_rate: int) -> np.ndarray:
    wave = resample(*read_at_own_rate(clip), sample_rate)
    return wave if len(wave) else np.zeros(1, np.float32)


def read_at_own_rate(clip: Clip) -> tuple[np.ndarray, int]:
    try:
        channels, rate = soundfile.read(clip.path, start=clip.start, stop=clip.stop, dtype="float32", always_2d=True)
    except _UNDECODABLE as error:
        raise UserError(f"{clip.path} can't be decoded ({_cause(error)}). Replace it, or remove its row.") from None
    if not np.isfinite(channels).all():
        raise UserError(f"{clip.path} holds samples that aren't numbers. Replace it, or remove its row.")
    return channels.mean(axis=1), rate


def write_wav(path: Path, wave: np.ndarray, sample_rate: int) -> None:
    """By way of memory, since libsndfile wouldn't say why a write failed."""
    content = io.BytesIO()
    soundfile.write(content, wave.clip(-1, 1), sample_rate, format="WAV")
    path.write_bytes(content.getvalue())


def resample(wave: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    return wave if rate == new_rate else soxr.resample(wave, rate, new_rate)


def read_codes(clip: Clip) -> np.ndarray:
    """(frames, streams)."""
    try:
        codes = np.load(clip.path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(f"{clip.path} is no plain .npy array ({error}). Save it with numpy.save.") from None
    if codes.dtype.kind not in "iu" or codes.ndim not in (1, 2):
        raise UserError(f"{clip.path} holds {codes.dtype} {codes.shape}. Save whole numbers, as (frames, streams).")
    return codes[:, None] if codes.ndim == 1 else codes


def _cause(error: Exception) -> str:
    return str(getattr(error, "error_string", error)).rstrip(".")

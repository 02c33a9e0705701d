"""Read a recording as mono samples."""

from pathlib import Path

import numpy as np
import soundfile
import soxr

from utils.errors import UserError

MAX_SECONDS = 3600


def probe(path: Path, origin: str) -> tuple[int, float]:
    """A recording's sample rate and its length in seconds, from its header alone."""
    if not path.is_file():
        raise UserError(f"{origin}: there is no recording at {path}. Paths count from the folder of that file.")
    try:
        info = soundfile.info(path)
    except soundfile.SoundFileError as error:
        raise UserError(f"{origin}: {error} Save it as WAV, FLAC, OGG or MP3.") from None
    if info.duration > MAX_SECONDS:
        raise UserError(f"{origin}: {path} lasts {info.duration:.0f} s, and the limit is {MAX_SECONDS}. Cut it up.")
    return info.samplerate, info.duration


def read_recording(path: Path, sample_rate: int) -> np.ndarray:
    try:
        channels, stored_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise UserError(f"{path} can't be decoded ({error}). Replace it, or remove its row.") from None
    if not np.isfinite(channels).all():
        raise UserError(f"{path} holds samples that aren't numbers. Replace it, or remove its row.")
    wave = channels.mean(axis=1)
    return wave if stored_rate == sample_rate else soxr.resample(wave, stored_rate, sample_rate)

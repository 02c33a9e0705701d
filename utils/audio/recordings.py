"""Read a recording as mono samples, by libsndfile or by FFmpeg, or the codes that a user made of one elsewhere.

A file that was cut short is refused.
"""

import importlib.util
import io
import itertools
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
import soundfile
import soxr

from ..errors import UserError, require

_SNDFILE_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".mp3", ".opus", ".aif", ".aiff", ".caf", ".sph", ".w64")
FFMPEG_SUFFIXES = (".m4a", ".m4b", ".mp4", ".aac", ".webm", ".mka", ".wma", ".amr", ".wv")
AUDIO_SUFFIXES = (*_SNDFILE_SUFFIXES, *FFMPEG_SUFFIXES, ".npy")
_BLOCK = 1 << 18  # samples
_MOST_HEADER_BYTES = 4096
_MIRRORED = -0.9  # a correlation
INAUDIBLE = 3e-4  # -70 dBFS
_CUT_SHORT = "it was cut short"


class Member(Protocol):
    """A recording that lies inside another file."""

    @property
    def name(self) -> str: ...
    def read(self, container: Path) -> bytes: ...


class Clip(NamedTuple):
    path: Path
    start: int = 0  # in the file's own samples
    stop: int | None = None
    member: Member | None = None
    rate: int = 0  # the file's own, once it is known

    def __str__(self) -> str:
        return f"{self.member.name} in {self.path}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        return Path(self.member.name).name if self.member else self.path.name

    @property
    def is_codes(self) -> bool:
        return self.name.lower().endswith(".npy")

    @property
    def seconds(self) -> float:
        return ((self.stop or 0) - self.start) / self.rate if self.rate else 0.0

    def windows(self, seconds: float) -> list["Clip"]:
        """Of a clip that is measured."""
        assert self.stop is not None
        size = max(1, round(seconds * self.rate))
        return [self._replace(start=i, stop=min(i + size, self.stop)) for i in range(self.start, self.stop, size)]


def measure(clip: Clip) -> Clip:
    """The whole recording, with its rate and its end. Codes have no rate, and count in frames."""
    if not clip.path.is_file():
        raise UserError(f"there is no recording at {clip.path}. Paths count from the folder of the list.")
    if clip.is_codes:
        return clip._replace(stop=len(read_codes(clip)))
    with _decoder(clip) as decoder:
        return clip._replace(stop=decoder.count_samples(), rate=decoder.rate)


def is_silent(clip: Clip) -> bool:
    """Of one that is measured. Its first moment mostly settles it, so the rest is seldom decoded."""
    opening = clip._replace(stop=min(clip.stop or 0, clip.start + clip.rate // 4))
    return all(np.ptp(read_recording(part, clip.rate)) < INAUDIBLE for part in (opening, clip))


def read_recording(clip: Clip, sample_rate: int) -> np.ndarray:
    wave = _read(clip, sample_rate)[0]
    return wave if len(wave) else np.zeros(1, np.float32)


def read_at_own_rate(clip: Clip) -> tuple[np.ndarray, int]:
    return _read(clip, None)


def write_wav(path: Path, wave: np.ndarray, sample_rate: int) -> None:
    """By way of memory, since libsndfile wouldn't say why a write failed."""
    path.write_bytes(wav_bytes(wave, sample_rate))


def wav_bytes(wave: np.ndarray, sample_rate: int) -> bytes:
    content = io.BytesIO()
    soundfile.write(content, wave.clip(-1, 1), sample_rate, format="WAV")
    return content.getvalue()


def resample(wave: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    return wave if rate == new_rate else soxr.resample(wave, rate, new_rate)


def read_codes(clip: Clip) -> np.ndarray:
    """(frames, streams)."""
    try:
        if clip.member:
            codes = np.load(io.BytesIO(clip.member.read(clip.path)), allow_pickle=False)
        else:
            codes = np.load(clip.path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(f"{clip} is no plain .npy array ({error}). Save it with numpy.save.") from None
    if codes.dtype.kind not in "iu" or codes.ndim not in (1, 2):
        raise UserError(f"{clip} holds {codes.dtype} {codes.shape}. Save whole numbers, as (frames, streams).")
    return codes[:, None] if codes.ndim == 1 else codes


def _read(clip: Clip, sample_rate: int | None) -> tuple[np.ndarray, int]:
    """Block by block, so that only the result is ever whole in memory."""
    with _decoder(clip) as decoder:
        rate = sample_rate or decoder.rate
        stream = soxr.ResampleStream(decoder.rate, rate, 1) if rate != decoder.rate else None
        wave = array("f")  # grows in place
        for block in decoder.blocks(clip.start, clip.stop):
            if not np.isfinite(block).all():
                raise UserError(f"{clip} holds samples that aren't numbers. Replace it, or remove its row.")
            resampled = stream.resample_chunk(block) if stream else block
            wave.frombytes(resampled.tobytes())
        if stream:
            wave.frombytes(stream.resample_chunk(np.zeros(0, np.float32), last=True).tobytes())
    return np.frombuffer(wave, np.float32), rate


@contextmanager
def _decoder(clip: Clip) -> Iterator[Any]:
    try:
        file = io.BytesIO(clip.member.read(clip.path)) if clip.member else clip.path.open("rb")
        with file, open_decoder(file, clip.name) as decoder:
            yield decoder
    except (Undecodable, FileNotFoundError, IsADirectoryError) as error:
        cause = getattr(error, "strerror", error)
        raise UserError(f"{clip} can't be decoded ({cause}). Replace it, or remove its row.") from None


class Undecodable(Exception):
    """With the cause."""


@contextmanager
def open_decoder(file: IO[bytes], name: str) -> Iterator["_Sndfile | _Ffmpeg"]:
    """FFmpeg also gets what libsndfile can't read: phones and browsers put MP4 and WebM under any name."""
    try:
        sound = None if name.lower().endswith(FFMPEG_SUFFIXES) else _Sndfile(file)
    except (soundfile.SoundFileError, TypeError) as error:  # the second for a .raw file, which has no header
        if not importlib.util.find_spec("av"):
            raise Undecodable(f"{getattr(error, 'error_string', error)} For MP4 or WebM, install av") from None
        sound = None
    # A program that streams a WAV may leave its length at 0.
    if sound is not None and (sound.frames or file.seek(0, io.SEEK_END) < _MOST_HEADER_BYTES):
        try:
            with sound:
                yield sound
        except soundfile.SoundFileError as error:
            raise Undecodable(error) from None
        return
    av = require("av", f"Reading {name}")
    file.seek(0)
    try:
        with av.open(file, "r", metadata_errors="ignore", container_options={"protocol_whitelist": "none"}) as media:
            yield _Ffmpeg(av, media)
    except av.FFmpegError as error:
        raise Undecodable(error.strerror) from None


def _mono(channels: np.ndarray) -> np.ndarray:
    """(channels, samples). One that mirrors the first, as through a miswired cable, would cancel it."""
    norms = np.linalg.norm(channels, axis=1)
    is_mirrored = channels @ channels[0] < _MIRRORED * norms * norms[0]
    return np.where(is_mirrored[:, None], -channels, channels).mean(axis=0)


def _is_cut_short(log: str) -> bool:
    """libsndfile reads what there is of a WAV, AIFF or Ogg file, and only logs that there should be more."""
    found = re.search(r"(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", log)
    if not found:
        return "lacks an end-of-stream bit" in log or "Junk after the last page" in log
    stated, present = map(int, found.groups())
    is_placeholder = 0x7F00_0000 <= stated <= 0x8000_0100 or stated >= 0xFFFF_0000  # of a program that streamed it
    return stated > present + 1 and not is_placeholder


class _Sndfile(soundfile.SoundFile):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        if _is_cut_short(self.extra_info):
            self.close()
            raise Undecodable(_CUT_SHORT)
        self.rate = self.samplerate

    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each block, which restarts a lossy decoder with a click."""
        return False

    def count_samples(self) -> int:
        if self.frames >= 1 << 62:  # a streamed FLAC file states no length
            return sum(map(len, self.blocks(0, None)))
        return self.frames

    def blocks(self, start: int, stop: int | None) -> Iterator[np.ndarray]:
        if start >= self.frames:
            return
        if start or self.format == "MP3":
            self.seek(start)
        n_wanted = n_left = min(self.frames, stop or self.frames) - start
        while n_left and len(block := self.read(min(n_left, _BLOCK), "float32", always_2d=True)):
            n_left -= len(block)
            yield _mono(block.T)
        leeway = n_wanted / 200 + self.rate / 8 if self.format == "MP3" else 0  # whose length may be an estimate
        if leeway < n_left < 1 << 61:
            raise Undecodable(f"{_CUT_SHORT}, or states no true length")


class _Ffmpeg:
    def __init__(self, av: Any, media: Any) -> None:
        if not media.streams.audio:
            raise Undecodable("it has no sound track")
        self._av = av
        self._media = media
        self._stream = media.streams.audio[0]
        self.rate = self._stream.rate

    def count_samples(self) -> int:
        """By decoding it: these headers give a rough length, or none."""
        n_samples = sum(map(len, self.blocks(0, None)))
        stated = float((self._stream.duration or 0) * self._stream.time_base)
        if len(self._media.streams) == 1 and not stated:
            stated = (self._media.duration or 0) / self._av.time_base
        is_exact = "mp4" in self._media.format.name or "webm" in self._media.format.name
        if is_exact and n_samples / self.rate < stated - 0.15:
            raise Undecodable(_CUT_SHORT)
        return n_samples

    def blocks(self, start: int, stop: int | None) -> Iterator[np.ndarray]:
        to_float = self._av.AudioResampler("fltp", rate=self.rate)
        position = None
        if start > 2 * self.rate:  # from a second earlier, by when the decoder has settled
            first, second = itertools.islice(self._media.decode(self._stream), 2)
            origin = second.time - first.samples / self.rate  # the first one's own time counts the codec's delay
            self._media.seek(int((origin + start / self.rate - 1) / self._stream.time_base), stream=self._stream)
        else:
            position = 0
        for decoded in self._media.decode(self._stream):
            position = round((decoded.time - origin) * self.rate) if position is None else position
            for frame in to_float.resample(decoded):
                if stop is not None and position >= stop:
                    return
                samples = _mono(frame.to_ndarray())
                yield samples[max(0, start - position) : None if stop is None else stop - position]
                position += len(samples)

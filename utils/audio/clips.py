"""A sample's codes as sound: in memory, as a stream, and as a WAV file.

The file carries the codes that made it, in a RIFF chunk that players pass over, so that pairs of such files hold what
the model wrote. Encoding the sound again would give other codes.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import funcy
import numpy as np

from ..errors import UserError, load_function
from ..files import check_format
from .codec import Codec
from .recordings import Clip, write_wav

_FORMAT = 1
_CHUNK = b"nprf"
_HEADER_BYTES = 44  # of a plain WAV file, whose last four give the size of the sound
_PROBE_FRAMES = 50
_PAUSE_SECONDS = 0.25
_CLIPS_AT_ONCE = 256  # whose sound is in memory


class OwnCodes(NamedTuple):
    frames: np.ndarray
    is_cut: bool  # a limit ended it, and not the model


def _attach_codes(path: Path, codes: list[list[int]], is_cut: bool, codec_fingerprint: str) -> None:
    content = path.read_bytes()
    note = {"format": _FORMAT, "codec": codec_fingerprint, "sound": _hash(content), "is_cut": is_cut, "codes": codes}
    text = json.dumps(note, separators=(",", ":")).encode()
    text += b" " * (len(text) % 2)  # a chunk's size is even
    body = content[8:] + _CHUNK + len(text).to_bytes(4, "little") + text
    path.write_bytes(b"RIFF" + len(body).to_bytes(4, "little") + body)


def own_codes(clip: Clip, codec_fingerprint: str) -> OwnCodes | None:
    """None unless the clip is all of such a file, unedited, and of this codec."""
    if clip.member or clip.start:
        return None
    with clip.path.open("rb") as file:
        n_bytes = int.from_bytes(file.read(_HEADER_BYTES)[-4:], "little")
        file.seek(_HEADER_BYTES + n_bytes)
        if file.read(4) != _CHUNK or 2 * (clip.stop or 0) != n_bytes:
            return None
        text = file.read(int.from_bytes(file.read(4), "little"))
        file.seek(0)
        content = file.read(_HEADER_BYTES + n_bytes)
    try:
        note = json.loads(text)
    except ValueError:
        raise UserError(f"{clip.path} is cut short or damaged, in the codes after its sound. Copy it again.") from None
    check_format(clip.path, note.get("format"), _FORMAT)
    if (note["codec"], note["sound"]) != (codec_fingerprint, _hash(content)):
        return None
    return OwnCodes(np.array(note["codes"]), note["is_cut"])


def _hash(content: bytes) -> str:
    return hashlib.sha256(content[8:]).hexdigest()[:16]  # without the file's size


class UsersDecoder(Codec):
    """A user's function plays codes whose codec we don't have. It is never stored: opening a model runs no code."""

    def __init__(self, spec: str, n_streams: int) -> None:
        duty = "It gets codes, shaped (frames, streams), and must return (mono samples, their rate)."
        self._call = load_function(spec, duty, _as_sound)
        self.fingerprint = spec
        wave, self.sample_rate = self._call(np.zeros((_PROBE_FRAMES, n_streams), np.int64), "on a first try")
        self.frame_rate = _PROBE_FRAMES * self.sample_rate / len(wave)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return self._call(codes, "on a sample")[0]

    def encode(self, wave: np.ndarray) -> np.ndarray:
        raise UserError("A decoder can't encode a recording. Give its codes, as .npy.")

    def save(self, folder: Path) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> Codec:
        raise NotImplementedError


def _as_sound(result: Any) -> tuple[np.ndarray, int]:
    samples, rate = result
    wave = np.asarray(samples, np.float32).squeeze()
    if wave.ndim != 1 or not len(wave) or int(rate) <= 0:
        raise ValueError(f"samples of shape {wave.shape}, at a rate of {rate}")
    return wave, int(rate)


def _pause(codec: Codec) -> np.ndarray:
    """Between sentences."""
    return np.zeros(round(_PAUSE_SECONDS * codec.sample_rate), np.float32)


def with_audio(samples: Sequence[dict[str, Any]], codec: Codec | None) -> list[dict[str, Any]]:
    """With `audio` and `sample_rate`, if there is a codec to play their codes."""
    if codec is None:
        return list(samples)
    clips = [_sentences(one) for one in samples]
    decoded = iter(codec.decode_batch(funcy.lcat(clips)))
    waves = [
        list(funcy.interpose(_pause(codec), funcy.take(len(parts), decoded))) or [_pause(codec)] for parts in clips
    ]
    return [
        one | {"audio": np.concatenate(wave), "sample_rate": codec.sample_rate}
        for one, wave in zip(samples, waves, strict=True)
    ]


def _sentences(sample: dict[str, Any]) -> list[np.ndarray]:
    """A flattened model may have written no whole frame."""
    cuts = np.cumsum(sample.get("sentence_frames", []), dtype=int)[:-1]
    return [codes for codes in np.split(np.array(sample["codes"]), cuts) if len(codes)]


def write_clips(samples: Sequence[dict[str, Any]], codec: Codec | None, folder: Path) -> Iterator[dict[str, Any]]:
    """Give each sample a WAV file, or with no codec, a .npy file."""
    for batch in funcy.chunks(_CLIPS_AT_ONCE, samples):
        for sample, decoded in zip(batch, with_audio(batch, codec), strict=True):
            name = f"{sample['id']}.{'wav' if codec else 'npy'}"
            if codec:
                write_wav(folder / name, decoded["audio"], codec.sample_rate)
                if "sentence_frames" not in sample and sample["codes"]:  # else it is no row that the model wrote
                    _attach_codes(folder / name, sample["codes"], sample.get("is_cut", False), codec.fingerprint)
            else:
                np.save(folder / name, np.array(sample["codes"]))
            yield sample | {"file_name": name}


def stream_sound(sentences: Iterable[Iterator[np.ndarray]], codec: Codec) -> Iterator[np.ndarray]:
    """What `with_audio` makes of these sentences' frames, as early as it can be had."""
    has_spoken = False
    for frames in sentences:
        if (first := next(frames, None)) is None:
            continue
        if has_spoken:
            yield _pause(codec)
        has_spoken = True
        yield from codec.decode_stream(itertools.chain([first], frames))
    if not has_spoken:
        yield _pause(codec)

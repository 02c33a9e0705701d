"""Sound for a listener: at another speed, as a stream in the usual formats, or as one named file."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import soundfile

from ..errors import UserError, require
from ..files import atomic

SLOWEST, FASTEST = 0.25, 4.0
FORMATS = {  # FFmpeg's container and codec, and the media type
    "mp3": ("mp3", "libmp3lame", "audio/mpeg"),
    "opus": ("ogg", "libopus", "audio/ogg"),
    "aac": ("adts", "aac", "audio/aac"),
    "flac": ("flac", "flac", "audio/flac"),
    "wav": ("wav", "pcm_s16le", "audio/wav"),
    "pcm": ("s16le", "pcm_s16le", "audio/pcm"),
}
_NOTE = "Synthetic sound, made by nanopref"


def at_speed(pieces: Iterable[np.ndarray], rate: int, speed: float) -> Iterator[np.ndarray]:
    """The pitch stays as it is."""
    if speed == 1:
        yield from pieces
        return
    av = require("av", "speed")
    graph = av.filter.Graph()
    halves = [graph.add("atempo", str(speed**0.5)) for _ in range(2)]  # one takes no less than 0.5
    source = graph.add_abuffer(sample_rate=rate, format="flt", layout="mono")
    graph.link_nodes(source, *halves, graph.add("abuffersink")).configure()
    for frame in _frames(pieces, rate):
        graph.push(frame)
        with suppress(av.BlockingIOError, av.EOFError):  # it needs more sound, or has given all
            while True:
                yield graph.pull().to_ndarray()[0]


def encoded(pieces: Iterable[np.ndarray], rate: int, name: str, new_rate: int) -> Iterator[bytes]:
    """In one of FORMATS. A header states no length, since none is known yet."""
    container, codec, _ = FORMATS[name]
    written: list[bytes] = []
    sink = SimpleNamespace(write=written.append)
    with require("av", "Streaming").open(sink, "w", container, container_options={"flush_packets": "1"}) as file:
        stream = file.add_stream(codec, rate=new_rate, layout="mono")
        for frame in _frames(pieces, rate):
            file.mux(stream.encode(frame))
            yield b"".join(written)
            written.clear()
    yield b"".join(written)


def _frames(pieces: Iterable[np.ndarray], rate: int) -> Iterator[Any]:
    """As FFmpeg takes them, and then None for the end."""
    start = 0
    for piece in pieces:
        frame = require("av", "Streaming").AudioFrame.from_ndarray(piece.clip(-1, 1)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, start
        start += len(piece)
        yield frame
    yield None


def check_named_wav(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".wav":
        raise UserError(f"output={path} is no WAV file's name. End it with .wav.")
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            if _NOTE.encode() not in file.read(200):
                raise UserError(f"{path} is in the way, and sample.py didn't make it. Choose another output.")


def write_named_wav(path: Path, wave: np.ndarray, rate: int) -> None:
    """Its note tells listeners what it is, and tells us that it may be replaced."""
    content = io.BytesIO()
    with soundfile.SoundFile(content, "w", rate, 1, format="WAV") as file:
        file.comment = _NOTE
        file.write(wave.clip(-1, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as draft:
        draft.write_bytes(content.getvalue())

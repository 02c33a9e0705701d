"""Photos and videos, as files or as members of a tar file, turned into upright RGB frames."""

import bisect
import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from utils.errors import UserError
from utils.extras import require

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".mov", ".avi", ".m4v", ".mpg", ".mpeg", ".gif")
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,gif"  # FFmpeg would also follow playlists to other files and hosts

Image = Any  # pillow's
Shrink = Callable[[Image], Image]


class Media(NamedTuple):
    file: str
    member: str = ""  # in a tar file, at these bytes:
    offset: int = 0
    size: int = 0

    def __str__(self) -> str:
        return f"{self.member} in {self.file}" if self.member else self.file

    @property
    def is_video(self) -> bool:
        return (self.member or self.file).lower().endswith(VIDEO_SUFFIXES)

    def open(self) -> io.BufferedIOBase:
        if not self.member:
            return Path(self.file).open("rb")
        with Path(self.file).open("rb") as archive:
            archive.seek(self.offset)
            return io.BytesIO(archive.read(self.size))

    def checksum(self) -> str:
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@dataclass(frozen=True)
class Framing:
    frame_rate: float = 1.0
    min_frames: int = 1
    max_frames: int = 64

    def frames(self, media: Sequence[Media], shrink: Shrink) -> list[Image]:
        """Of a row. Each frame is shrunk as it is decoded, so that a video is never held at full size."""
        is_several = len(media) > 1
        if is_several and any(one.is_video for one in media):
            raise UserError("a row has one video, or any number of images. Split it.")
        kept = [media[i] for i in _evenly(len(media), min(len(media), self.max_frames))]
        return [frame for one in kept for frame in self._decode(one, shrink)]

    def _decode(self, media: Media, shrink: Shrink) -> list[Image]:
        pillow = require("PIL.Image", "reading images")
        errors = (require("av", "reading video").FFmpegError,) if media.is_video else (pillow.DecompressionBombError,)
        try:
            with media.open() as file:
                return [shrink(frame) for frame in (self._video(file) if media.is_video else [_photo(pillow, file)])]
        except (OSError, ValueError, SyntaxError, *errors) as error:
            is_unknown = isinstance(error, pillow.UnidentifiedImageError)
            cause = "it is no image" if is_unknown else getattr(error, "strerror", None) or error
            raise UserError(f"{media} can't be read ({cause}). Repair or remove it.") from None

    def _video(self, file: io.BufferedIOBase) -> Iterator[Image]:
        with require("av", "reading video").open(file, "r", options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            packets = _packets(container, stream)
            keys = [time for time, is_key in packets if is_key]
            if not keys:
                raise ValueError("it has no frames")
            times = [time for time, _ in packets if time >= keys[0]]
            seconds = float((times[-1] - times[0]) * stream.time_base)
            n_frames = min(max(round(seconds * self.frame_rate), self.min_frames), self.max_frames)
            frame, decoded = None, iter(())
            for time in (times[i] for i in _evenly(len(times), n_frames)):
                key = keys[bisect.bisect_right(keys, time) - 1]
                if frame is None or key > frame.pts:
                    container.seek(key, stream=stream)
                    decoded = container.decode(stream)
                while frame is None or frame.pts < time:
                    if (frame := next(decoded, None)) is None or frame.pts is None:
                        raise ValueError("it ends too early")
                yield frame.to_image().rotate(frame.rotation, expand=True)


def _packets(container: Any, video: Any) -> list[tuple[int, bool]]:
    """Each frame's time, and whether it is a key frame: without decoding, also where the header states no length."""
    packets, seconds = [], 0.0
    for packet in (packet for packet in container.demux() if packet.pts is not None):
        seconds = max(seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))  # sound may last longer
        if packet.stream.index == video.index:
            if packet.is_corrupt:
                raise ValueError("a frame is damaged or cut short")
            packets.append((packet.pts, packet.is_keyframe))
    # FFmpeg reads half of a download without complaint. Headers are a little off, even in a whole file.
    if seconds < 0.9 * (stated := (container.duration or 0) / 1e6) - 1:
        raise ValueError(f"it ends after {seconds:.1f} of its {stated:.1f} seconds")
    return sorted(packets)


def _evenly(n_available: int, n_wanted: int) -> np.ndarray:
    """The middles of equal stretches."""
    return ((np.arange(n_wanted) + 0.5) * n_available / max(1, n_wanted)).astype(int)


def _photo(pillow: Any, file: io.BufferedIOBase) -> Image:
    image = pillow.open(file)
    if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
        raise ValueError("its pixels aren't 8 or 16 unsigned bits, so white is unknown")
    image = require("PIL.ImageOps", "reading images").exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which pillow would clip to white
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # what lies under a clear pixel is arbitrary
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

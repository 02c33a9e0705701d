"""Read a user's folder, table or WebDataset shards as scenes: upright RGB frames, a prompt and its replies."""

import bisect
import glob
import hashlib
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import funcy
import numpy as np

from ..data.tables import TABLE_SUFFIXES, read_table, renamed, suffix_of
from ..errors import UserError, at, require
from ..prepare.archives import sample_fields, tar_samples
from ..prepare.records import KNOWN_FIELDS
from ..prepare.row_forms import records_of
from ..text.reading import Fields, parse_list
from ..text.template import Conversation

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".mov", ".avi", ".m4v", ".mpg", ".mpeg", ".gif")
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,gif"  # FFmpeg would also follow playlists to other files and hosts
Image = Any  # pillow's
Shrink = Callable[[Image], Image]
_MEDIA_FIELDS = ("file_name", "file_names", "image", "images", "video")
_MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
_CAPTION_FIELDS = ("caption", "text", "label")
_CONVERSATION_FIELDS = {"messages", "conversations", "conversation"}
_PROMPT_FIELDS = {"prompt", "question", "instruction", "input", *_CONVERSATION_FIELDS}
_REPLY_FIELDS = {"chosen", "rejected", "completion", "response", "output", "answer", *_CONVERSATION_FIELDS}
_TEXT_FIELDS = {"context", "tools", "chat_template_kwargs", *KNOWN_FIELDS} - {"score", *_CAPTION_FIELDS}
FIELDS = (*_MEDIA_FIELDS, "caption", *KNOWN_FIELDS)
_PLACEHOLDER = re.compile(r"<(image|video)>\n?|\n<(image|video)>$")  # as LLaVA's conversations mark the place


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

    def __post_init__(self) -> None:
        if self.min_frames > self.max_frames:
            raise UserError(f"min_frames={self.min_frames} is above max_frames={self.max_frames}. Change either.")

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


class Scene(NamedTuple):
    media: list[Media]  # none for a row of text
    prompt: Conversation
    sides: list[Conversation]  # a reply, or a pair's rejected and chosen; none when one is to be sampled
    split: str | None = None


def find_sources(place: str, setting: str) -> list[Path]:
    """A folder stands for the metadata files or else the shards in it, at any depth."""
    path = Path(place)
    if path.is_dir():
        tables = [file for file in path.rglob("*") if _is_table(file) and file.name.lower().startswith("metadata.")]
        # A folder's own metadata speaks for all of it.
        files = [file for file in tables if file.parent == path] or tables or list(path.rglob("[!.]*.tar"))
    else:
        files = [path] if path.exists() else [Path(match) for match in glob.glob(place, recursive=True)]
    if not files or not all(_is_table(file) or file.suffix.lower() == ".tar" for file in files):
        raise UserError(
            f"{setting}={place} holds no rows. Give a folder with a metadata.jsonl, a table, or WebDataset shards, "
            "which must be .tar files without compression."
        )
    return sorted(files)


def take_media(fields: Fields, folder: Path) -> list[Media]:
    listed = [value for name in _MEDIA_FIELDS if (value := fields.pop(name, None))]
    if len(listed) > 1:
        raise UserError(f"it has more than one of {', '.join(_MEDIA_FIELDS)}. Keep one.")
    if listed and isinstance(listed[0], str) and re.match(r"""\s*\[\s*["'\]]""", listed[0]):  # a list in a cell
        listed = [funcy.ignore((ValueError, SyntaxError), listed[0])(parse_list)(listed[0])]
    names = listed[0] if listed and isinstance(listed[0], list) else listed
    if not all(isinstance(name, str) for name in names):
        raise UserError("its image or video must be a file's path. Save it as a file, and give that.")
    return [Media(str(folder / name.strip().replace("\\", "/"))) for name in names]


def as_turns(part: Any, role: str) -> Conversation:
    turns = [{"role": role, "content": part}] if isinstance(part, str) else part
    return [turn | {"content": _PLACEHOLDER.sub("", turn["content"])} for turn in turns]


@dataclass(frozen=True)
class SceneReader:
    caption_prompt: str
    encoding: str | None
    renames: dict[str, str]

    def read(self, source: Path) -> Iterator[tuple[str, Scene]]:
        rows = self._table(source) if _is_table(source) else _shard(source)
        for origin, fields, members in rows:
            with at(origin):
                if isinstance(fields, UserError):
                    raise fields
                # A row of text needn't have the other rows' columns.
                has_media = members or any(self.renames.get(name, name) in _MEDIA_FIELDS for name in fields)
                renames = self.renames if has_media else funcy.project(self.renames, fields)
                yield origin, self._scene(origin, renamed(fields, renames), members, source.parent)

    def _table(self, source: Path) -> Iterator[tuple[str, Fields | UserError, list[Media]]]:
        return ((origin, fields, []) for origin, fields in read_table(source, self.encoding, (*FIELDS, *self.renames)))

    def _scene(self, origin: str, fields: Fields, members: list[Media], folder: Path) -> Scene:
        listed = ", ".join(name if _is_filled(value) else f"an empty {name}" for name, value in fields.items())
        fields = {name: _without_media_parts(value) for name, value in fields.items() if _is_filled(value)}
        named = take_media(fields, folder)
        media, has_reply = members or named, fields.keys() & _REPLY_FIELDS
        if name := next(
            (name for name in fields if not media and name not in FIELDS and _names_media(fields[name])), None
        ):
            raise UserError(f"it has no file_name, but a file in '{name}'. Add --columns=file_name={name}.")
        is_judged = "score" in fields or str(fields.get("label")).lower() in ("true", "false")
        if (has_reply and is_judged) or fields.keys() & {"responses", "completions", "candidates"}:
            raise UserError(
                "its replies are scored or labelled, and the bad ones would be learned too. Give pairs as chosen and "
                "rejected, or the good replies with no score or label."
            )
        if not has_reply:
            caption = next((fields[name] for name in _CAPTION_FIELDS if name in fields), None)
            if not media or caption is None:
                raise UserError(
                    f"it needs a file_name and a caption, or a reply as in docs/families.md. It has {listed}. "
                    "Map other names with --columns=file_name=THEIR_NAME,caption=THEIR_NAME."
                )
            fields["answer"] = caption
        if (not has_reply or isinstance(fields.get("chosen"), str)) and media and not fields.keys() & _PROMPT_FIELDS:
            fields |= {"prompt": self.caption_prompt, "context": None}
        texts = {name: _whole(value) for name, value in fields.items() if name in _TEXT_FIELDS}
        record = records_of(origin, texts, folder, {})[0]
        prompt, sides = as_turns(record.prompt, "user"), [as_turns(side, "assistant") for side in record.sides]
        if not prompt:  # a whole conversation: the frames go with its first question
            n_first = next(i for i, turn in enumerate(sides[0]) if turn["role"] == "assistant")
            if sides[0][:n_first] != sides[-1][:n_first]:
                raise UserError("chosen and rejected start with different questions. Give both the same one.")
            prompt, sides = sides[0][:n_first], [side[n_first:] for side in sides]
        if not any(turn["role"] == "user" for turn in prompt):
            prompt = [*prompt, *as_turns(self.caption_prompt, "user")]
        return Scene(media, prompt, sides, record.split)


def _is_filled(value: Any) -> bool:
    """An empty cell is a missing value."""
    return bool(value.strip()) if isinstance(value, str) else value is not None


def _whole(value: Any) -> Any:
    """pandas writes the whole numbers of a column with gaps as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _names_media(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return any(isinstance(name, str) and name.strip().lower().endswith(_MEDIA_SUFFIXES) for name in names)


def _without_media_parts(value: Any) -> Any:
    """Messages as transformers writes them mark an image's place with a part of their content."""
    if isinstance(value, dict):
        return {key: _without_media_parts(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    marks = [isinstance(item, dict) and item.get("type") in ("image", "video") for item in value]
    for part in itertools.compress(value, marks):
        if any(part.get(key) for key in ("image", "video", "url", "path")):
            raise UserError("a message names its own image or video. Give that in the row's file_name field.")
    return [_without_media_parts(item) for item, is_mark in zip(value, marks, strict=True) if not is_mark]


def _is_table(path: Path) -> bool:
    return suffix_of(path) in TABLE_SUFFIXES


def _shard(path: Path) -> Iterator[tuple[str, Fields | UserError, list[Media]]]:
    for key, members in tar_samples(path).items():
        members.sort(key=lambda member: (len(member.name), member.name))  # frame 2 before frame 10
        media = [Media(str(path), *member[:3]) for member in members if member.name.lower().endswith(_MEDIA_SUFFIXES)]
        fields = sample_fields(path, [member for member in members if member.text is not None], None)
        has_txt = any(member.name.lower().endswith(".txt") for member in members)
        if has_txt and isinstance(fields, dict) and "text" in fields:
            fields["caption"] = fields.pop("text")
        yield f"{path}, sample {key}", fields, media

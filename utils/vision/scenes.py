"""Read a user's folder, table or WebDataset shards as scenes: some media, a prompt and its replies."""

import glob
import itertools
import json
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from utils.data.chat import Conversation
from utils.data.prepare.layouts import KNOWN_FIELDS, records_of, renamed
from utils.data.prepare.tables import TABLE_SUFFIXES, Fields, field_name, read_table, suffix_of
from utils.errors import UserError
from utils.extras import require
from utils.vision.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Media

_MEDIA_FIELDS = ("file_name", "file_names", "image", "images", "video")
_CAPTION_FIELDS = ("caption", "text", "label")
_REPLY_FIELDS = {"chosen", "completion", "response", "output", "answer", "messages", "conversations", "conversation"}
FIELDS = (*_MEDIA_FIELDS, "caption", *KNOWN_FIELDS)
_PLACEHOLDER = re.compile(r"<(image|video)>\n?|\n<(image|video)>$")  # as LLaVA's conversations mark the place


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
        files = [file for file in tables if file.parent == path] or tables or list(path.rglob("*.tar"))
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
            try:
                if isinstance(fields, UserError):
                    raise fields
                yield origin, self._scene(origin, renamed(fields, self.renames), members, source.parent)
            except UserError as error:
                raise UserError(f"{origin}: {error}") from None

    def _table(self, source: Path) -> Iterator[tuple[str, Fields | UserError, list[Media]]]:
        return ((origin, fields, []) for origin, fields in read_table(source, self.encoding, (*FIELDS, *self.renames)))

    def _scene(self, origin: str, fields: Fields, members: list[Media], folder: Path) -> Scene:
        fields = {name: _without_media_parts(value) for name, value in fields.items() if value is not None}
        named = take_media(fields, folder)
        media, has_reply = members or named, fields.keys() & _REPLY_FIELDS
        if not has_reply:
            caption = next((fields[name] for name in _CAPTION_FIELDS if name in fields), None)
            if not media or caption in (None, ""):
                raise UserError(
                    f"it needs a file_name and a caption, or a reply as in docs/vision.md. It has {', '.join(fields)}. "
                    "Map other names with --columns=file_name=THEIR_NAME,caption=THEIR_NAME."
                )
            fields["answer"] = caption
        if (not has_reply or isinstance(fields.get("chosen"), str)) and media and not _states_a_prompt(fields):
            fields["prompt"] = self.caption_prompt
        texts = {name: value for name, value in fields.items() if name in KNOWN_FIELDS and name not in _CAPTION_FIELDS}
        record = records_of(origin, texts, folder, {})[0]
        prompt, sides = as_turns(record.prompt, "user"), [as_turns(side, "assistant") for side in record.sides]
        if not prompt:  # a whole conversation: the frames go with its first question
            n_first = next(i for i, turn in enumerate(sides[0]) if turn["role"] == "assistant")
            prompt, sides = sides[0][:n_first], [side[n_first:] for side in sides]
        if not any(turn["role"] == "user" for turn in prompt):
            prompt = [*prompt, *as_turns(self.caption_prompt, "user")]
        return Scene(media, prompt, sides, record.split)


def _states_a_prompt(fields: Fields) -> bool:
    return any(fields.get(name) for name in ("prompt", "question", "instruction", "messages", "conversations"))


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
    """webdataset's reader only streams. A run reads rows in its own order, so we note where each member lies."""
    key_and_kind = require("webdataset.tariterators", "reading shards").base_plus_ext
    try:
        with tarfile.open(path, "r:") as archive:
            files = (member for member in archive if member.isfile() and not Path(member.name).name.startswith("."))
            for key, group in itertools.groupby(files, lambda member: key_and_kind(member.name)[0]):
                members = sorted(group, key=lambda member: (len(member.name), member.name))  # frame 2 before frame 10
                if key:
                    found = [Media(str(path), member.name, member.offset_data, member.size) for member in members]
                    media = [one for one in found if one.member.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)]
                    yield f"{path}, sample {key}", _sample_fields(found), media
            is_whole = archive.offset < path.stat().st_size  # a whole one ends in empty blocks
    except tarfile.TarError:
        is_whole = False
    if not is_whole:
        raise UserError(f"{path} is not a whole, uncompressed tar file. Copy it again, or decompress it.")


def _sample_fields(members: list[Media]) -> Fields | UserError:
    fields: Fields = {}
    for one in members:
        try:
            if one.member.lower().endswith(".json"):
                fields = {field_name(name): value for name, value in json.load(one.open()).items()} | fields
            elif one.member.lower().endswith(".txt"):
                fields["caption"] = one.open().read().decode("utf-8-sig").strip()
        except (ValueError, AttributeError) as error:
            return UserError(f"{one.member} should be UTF-8 text, or a JSON object ({error}). Correct it.")
    return fields

"""Find the files that `input` names: those that hold its rows, and the transcripts of recordings that none lists."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import funcy

from ..audio.recordings import AUDIO_SUFFIXES
from ..data.folder import is_data_folder
from ..data.tables import TABLE_SUFFIXES, TAR_SUFFIXES, suffix_of
from ..errors import UserError, require
from ..files import read_json
from ..hub import is_hub_id
from ..text.reading import open_text
from .recording_lists import form_of_list
from .report import Report
from .splits import SPLITS, names_of, split_mentioned, splits_by_name

_TEXT_SUFFIXES = (".txt", ".text", ".md")
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict", "state")
_MAX_LISTS = 50  # more tables than this beside recordings are about single recordings
_PASSED_OVER = "passed over {n} other files (the first: {first})"
_SECOND_MICROPHONE = "passed over {n} recordings by a second microphone (the first: {first})"
_ENDINGS = (".txt", ".normalized.txt", ".original.txt", ".lab")  # the first that is there counts
_TEXT_FOLDERS = ("txt", "txts", "text", "texts", "transcripts", "transcriptions")
_LIBRI_NAME = re.compile(r"(\d+)(-\d+-\d+|_\d+_\d+_\d+)")  # speaker, chapter, and the place in it
_MICROPHONE = re.compile(r"_mic[12]$")


@dataclass(frozen=True)
class Input:
    name: str
    files: list[Path]  # or one prepared folder
    names: dict[Path, list[str]] = field(default_factory=dict)  # that may give each file's split, the nearest first
    folder_name: str = ""  # which may too, beside other inputs
    companions: list[Path] = field(default_factory=list)  # recordings that `files` should list, or their transcripts
    splits: dict[Path, str] = field(default_factory=dict)  # where those names count
    place: Path = Path()  # as the user gave it


def find_inputs(spec: str | list[str], encoding: str | None, renames: dict[str, str], report: Report) -> list[Input]:
    """Each is a file, a folder, a glob or a hub id, perhaps after `name=`."""
    parts = spec if isinstance(spec, list) else [spec] if Path(spec).expanduser().exists() else spec.split(",")
    finder = _Finder(encoding, renames, report)
    inputs = []
    for part in parts:
        name, _, place = ("", "", part) if not re.match(r"[^/]+=", part) or Path(part).exists() else part.partition("=")
        found = finder.find(place.strip())
        if name.strip().lower() in SPLITS:
            found = replace(found, names={file: [*found.names.get(file, ()), name] for file in found.files})
        inputs.append(replace(found, name=name.strip() or found.name, place=Path(place.strip()).expanduser()))
    if len({found.name for found in inputs}) < len(inputs):
        raise UserError("Two inputs would be data sets of one name. Name them: --input=a=PATH,b=PATH.")
    return inputs


def with_splits_by_name(inputs: list[Input]) -> list[Input]:
    names = {
        file: [*own, found.folder_name] if inputs[1:] else own for found in inputs for file, own in found.names.items()
    }
    splits = splits_by_name(names)

    def own_splits(found: Input) -> dict[Path, str]:
        """An input whose names say nothing still gives its share to validation."""
        own = funcy.project(splits, found.files)
        says_something = set(own.values()) != {"train"} or any(split_mentioned(" ".join(names[file])) for file in own)
        return own if says_something else {}

    return [replace(found, splits=own_splits(found)) for found in inputs]


@dataclass(frozen=True)
class _Finder:
    encoding: str | None
    renames: dict[str, str]
    report: Report

    def find(self, place: str) -> Input:
        path = Path(place).expanduser()
        if path.is_file():
            return Input(path.name.partition(".")[0] or "data", [path], _names([path]))
        if is_data_folder(path):
            return Input(path.resolve().name, [path])
        if path.is_dir():
            return self._choose(path.resolve().name, list(_walk(path)), place)
        if matches := sorted(map(Path, glob.glob(str(path), recursive=True))):
            files = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
            name = Path(os.path.commonpath([file.resolve().parent for file in matches])).name
            return self._choose(name, funcy.ldistinct(files), place)
        name = place.partition(":")[0]
        if is_hub_id(name) and suffix_of(Path(name)) not in (*TABLE_SUFFIXES, *TAR_SUFFIXES, *_TEXT_SUFFIXES):
            splits = _fetch_data_set(place)
            return Input(
                Path(name).name, list(splits), {file: [split_mentioned(own) or ""] for file, own in splits.items()}
            )
        raise UserError(f"There is no file or folder at {path}. Check --input.")

    def _choose(self, name: str, files: list[Path], place: str) -> Input:
        """A folder's lists of recordings; or else its recordings, its tables or its text files."""
        usable = [file for file in files if file.name.lower().partition(".")[0] not in _ABOUT_THE_DATA]
        recordings = _with_suffix(usable, AUDIO_SUFFIXES)
        tables = _with_suffix(usable, TABLE_SUFFIXES)
        texts = _with_suffix(usable, _TEXT_SUFFIXES)
        companions = []
        if chosen := self._lists(usable, recordings, place):
            companions = recordings
        elif recordings and (not tables or any(map(Transcripts(self.encoding).find, recordings))):
            everything = set(recordings)
            seconds, chosen = funcy.lsplit(lambda file: is_second_microphone(file, everything), recordings)
            self.report.remark(_SECOND_MICROPHONE, funcy.first(seconds), len(seconds))
            companions = _with_suffix(usable, (*_TEXT_SUFFIXES, ".lab"))
            usable = sorted(set(usable) - set(seconds))
        elif tables and (recordings or texts):
            raise UserError(
                f"{place} holds {tables[0].name} and also {(recordings or texts)[0].name}, so it isn't clear what to "
                "read. Give a file, or a glob in quotes."
            )
        elif not (chosen := tables or texts or _with_suffix(usable, TAR_SUFFIXES)):
            example = f", only files such as {usable[0].name}" if usable else ""
            raise UserError(f"{place} holds no tables, text files or recordings{example}. Check --input.")
        used = {*chosen, *companions}
        others = [file for file in usable if file not in used]
        self.report.remark(_PASSED_OVER, funcy.first(others), len(others))
        return Input(name, chosen, _names(chosen), name, companions)

    def _lists(self, files: list[Path], recordings: list[Path], place: str) -> list[Path]:
        candidates = _with_suffix(files, (*TABLE_SUFFIXES, *_TEXT_SUFFIXES, ".list"))
        if lists := [file for file in candidates if file.name.lower().startswith("metadata.")]:
            if len({file.parent for file in lists}) < len(lists):
                raise UserError(f"{place} has several metadata files side by side. Give the one to read as --input.")
            return lists
        if not recordings:
            return []
        # Common Voice's other tables hold these rows again, and the takes that listeners turned down.
        beside_clips = [file for file in _with_suffix(files, (".tsv",)) if (file.parent / "clips").is_dir()]
        for stems in (("train", "dev", "test"), ("validated",)):
            if lists := [file for file in beside_clips if file.stem.lower() in stems]:
                return lists
        clip_names = {file.name.partition(".")[0] for file in recordings}
        candidates = [file for file in candidates if file.name.partition(".")[0] not in clip_names]
        lists = list(filter(self._lists_recordings, candidates)) if len(candidates) <= _MAX_LISTS else []
        if len(lists) > 1 and not all(split_mentioned(file.name) for file in lists):
            raise UserError(
                f"{place} has the lists {lists[0].name} and {lists[1].name}. Give the one to read as --input."
            )
        return lists

    def _lists_recordings(self, file: Path) -> bool:
        if form_of_list(file, self.encoding, self.renames):
            return True
        if suffix_of(file) not in TABLE_SUFFIXES:
            return False
        with file.open("rb") as stream:
            start = stream.read(4096).lower()
        return any(suffix.encode() in start for suffix in AUDIO_SUFFIXES)


def _with_suffix(files: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [file for file in files if suffix_of(file) in suffixes]


def _names(files: list[Path]) -> dict[Path, list[str]]:
    """A recording's own name never counts: it may well be of someone who says "test"."""
    return {file: names[suffix_of(file) in AUDIO_SUFFIXES :] for file, names in names_of(files).items()}


def _walk(folder: Path) -> Iterator[Path]:
    is_saved_to_disk = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    if is_saved_to_disk and (listed := read_json(folder / "state.json").get("_data_files")):
        yield from (folder / entry["filename"] for entry in listed)  # others are what a map or a filter has cached
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$", "__MACOSX")):
            continue
        if not path.is_dir():
            yield path
        elif not is_data_folder(path):
            yield from _walk(path)


def _fetch_data_set(spec: str) -> dict[Path, str]:
    """`owner/name`, perhaps with `:CONFIG` and `:SPLIT+SPLIT`. Return its Arrow files, each with its split."""
    name, _, rest = spec.partition(":")
    config, _, wanted = rest.partition(":")
    datasets = require("datasets", f"There is no file or folder at {spec}, and a data set from the hub")
    try:
        splits = datasets.load_dataset(name, config or None)
    except Exception as error:  # it raises its own classes, and those of the hub's client and its HTTP library
        cause = " ".join(str(error).split())
        raise UserError(
            f"There is no file or folder at {spec}, and no such data set can be loaded ({cause:.300}). "
            "Check --input. A data set's configuration is named as owner/name:CONFIG."
        ) from None
    chosen = wanted.split("+") if wanted else list(splits)
    trained_on = [split for split in chosen if split_mentioned(split) in (None, "train")]
    if not set(chosen) <= set(splits) or (not wanted and len(trained_on) > 1):  # they may well hold the same rows
        raise UserError(f"{name} has the splits {', '.join(splits)}. Choose, as --input={name}:{config}:SPLIT+SPLIT.")
    return {Path(file["filename"]): split for split in chosen for file in splits[split].cache_files}


class Found(NamedTuple):
    files: list[Path]  # the one to read, then its other forms
    speaker: str | None = None
    key: str | None = None  # of its line, in a file for a whole chapter


class _Listing(NamedTuple):
    paths: dict[str, Path]  # by lower-case name
    chapters: list[Path]


class Transcripts:
    """Beside their recordings, or as LibriSpeech, LibriTTS and VCTK have them."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self._listing = lru_cache(16)(_listing)
        self._lines = lru_cache(4)(self._read_chapter)

    def find(self, recording: Path) -> Found | None:
        stem = recording.stem.lower()
        libri_name = _LIBRI_NAME.fullmatch(stem)
        speaker = libri_name[1] if libri_name else None
        if files := self._named(recording.parent, stem) or self._named(recording.parent, recording.name.lower()):
            return Found(files, speaker)
        for chapter in self._listing(recording.parent).chapters:
            if stem in self._lines(chapter):
                return Found([chapter], speaker, stem)
        return self._in_a_folder_of_texts(recording.absolute().parent, _MICROPHONE.sub("", stem))

    def read(self, found: Found) -> str:
        if found.key:
            return self._lines(found.files[0])[found.key]
        with open_text(found.files[0], self._encoding) as file:
            return _plain(file.read(), found.files[0]).strip()

    def lines_without_a_recording(self, chapter: Path) -> list[str]:
        names = self._listing(chapter.parent).paths
        return [key for key in self._lines(chapter) if not any(key + suffix in names for suffix in AUDIO_SUFFIXES)]

    def _in_a_folder_of_texts(self, folder: Path, stem: str) -> Found | None:
        """txt/a.txt for wavs/a.wav, or txt/speaker/a.txt for wavs/speaker/a.wav."""
        for root, speaker in ((folder.parent, None), (folder.parent.parent, folder.name)):
            for texts in filter(None, map(self._listing(root).paths.get, _TEXT_FOLDERS)):
                if files := self._named(texts / speaker if speaker else texts, stem):
                    return Found(files, speaker if stem.startswith(f"{speaker}_".lower()) else None)
        return None

    def _named(self, folder: Path, stem: str) -> list[Path]:
        paths = self._listing(folder).paths
        return [paths[stem + ending] for ending in _ENDINGS if stem + ending in paths]

    def _read_chapter(self, path: Path) -> dict[str, str]:
        with open_text(path, self._encoding) as file:
            lines = [line.split(maxsplit=1) for line in _plain(file.read(), path).split("\n") if line.strip()]
        return {key.lower(): "".join(text).strip() for key, *text in lines}


def is_second_microphone(recording: Path, recordings: set[Path]) -> bool:
    """VCTK has each sentence twice."""
    stem = recording.stem
    return stem.lower().endswith("_mic2") and recording.with_stem(f"{stem[:-1]}1") in recordings


def _listing(folder: Path) -> _Listing:
    try:
        paths = {path.name.lower(): path for path in sorted(folder.iterdir())}
    except OSError:  # no folder, or someone else's
        paths = {}
    return _Listing(paths, [path for name, path in paths.items() if re.fullmatch(r"[^.].*\.trans\.txt", name)])


def _plain(text: str, path: Path) -> str:
    if "\0" in text:
        raise UserError(f"{path} holds zero bytes, so it isn't plain text. For UTF-16, add --encoding=utf-16.")
    return text

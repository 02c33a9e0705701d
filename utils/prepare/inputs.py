"""Find the files that `input` names, and tell which of a folder's files hold its rows."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import funcy

from utils.audio.recordings import AUDIO_SUFFIXES
from utils.data.folder import is_data_folder
from utils.errors import UserError
from utils.files import read_json
from utils.hub import is_hub_id
from utils.prepare.clip_lists import form_of_list
from utils.prepare.hub_input import fetch_data_set
from utils.prepare.report import Report
from utils.prepare.split_names import SPLITS, common_folder, names_below, split_mentioned, splits_by_name
from utils.prepare.tables import TABLE_SUFFIXES, TAR_SUFFIXES, suffix_of
from utils.prepare.transcripts import Transcripts, is_second_microphone

_TEXT_SUFFIXES = (".txt", ".text", ".md")
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict", "state")
_MAX_LISTS = 50  # more tables than this beside recordings are about single recordings
_PASSED_OVER = "passed over {n} other files (the first: {first})"
_SECOND_MICROPHONE = "passed over {n} recordings by a second microphone (the first: {first})"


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
            splits = fetch_data_set(place)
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
    root = common_folder(files)
    return {file: names_below(root, file)[suffix_of(file) in AUDIO_SUFFIXES :] for file in files}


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

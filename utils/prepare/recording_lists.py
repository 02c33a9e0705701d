"""Rows that name recordings: in any table, and in lists with no quoting, such as LJSpeech's and Common Voice's."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..audio.recordings import AUDIO_SUFFIXES, Clip
from ..data.tables import suffix_of, take
from ..errors import UserError
from ..text.reading import Fields, field_name, open_text, text_of
from .records import CANDIDATES, CONVERSATIONS, KNOWN_FIELDS, REPLIES, Span, first_of, number_of, path_of
from .report import Report

_TRANSCRIPTS = (
    "prompt",
    "text",
    "transcription",
    "transcript",
    "sentence",
    "caption",
    "lyrics",
    "normalized_text",
    "text_normalized",
)
_SPEAKERS = ("speaker_id", "speaker_name", "client_id")
_NO_TEXT_IN = {"tags", "dataset", "speaker", "artist", "cover_of", "offset", "duration", *_SPEAKERS}
_CLIP_COLUMNS = (
    *("file_name", "audio_file", "audio", "audio_path", "audio_filepath", "path", "file", "filename", "file_path"),
    *("wav", "wav_path", "wav_file", "wav_filename", "clip", "id"),
)
_COMMON_VOICE = {"client_id", "path", "sentence"}
_TOP_LINES = 20  # a title may stand above the list
_SAMPLE_LINES = 1000  # that tell which column is the text
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_TEXT_COLUMN = "read the text of {first} from column %s; another is named as --columns=text=NUMBER"


def take_recordings(fields: Fields, folder: Path) -> tuple[str, tuple[Clip, ...], Span | None] | None:
    """The prompt, the clips and the part of them that is meant. None, with nothing taken, for a row of text."""
    names = _clip_fields(fields)
    if not names:
        return None
    span = _span(fields, is_nemo=names == ["audio_filepath"])
    clips = tuple(_clip(take(fields, name), name, folder, is_common_voice="client_id" in fields) for name in names)
    if "speaker" not in fields and (name := first_of(fields, _SPEAKERS)):
        fields["speaker"] = fields[name]
    name = first_of(fields, _TRANSCRIPTS)
    if not name and fields.keys() - _NO_TEXT_IN:
        raise UserError(
            f"it has no 'text' field. Name the prompt's with --columns=text=NAME, from {', '.join(fields)}."
        )
    return text_of(fields.pop(name), name).strip() if name else "", clips, span


def _clip_fields(fields: Fields) -> list[str]:
    if "chosen_audio" in fields or "rejected_audio" in fields:
        return ["rejected_audio", "chosen_audio"]
    if _is_recording(fields.get("chosen")) and _is_recording(fields.get("rejected")):
        return ["rejected", "chosen"]
    if isinstance(fields.get("file_name"), Clip):
        return ["file_name"]
    is_text = not fields.keys().isdisjoint(("chosen", *REPLIES, *CONVERSATIONS, *CANDIDATES))
    # Without these, a list of transcripts would pass for documents.
    others = [] if is_text else [name for name in fields if name not in KNOWN_FIELDS and _is_recording(fields[name])]
    # Beside the sound itself, a path only says where it once lay.
    if embedded := [name for name in others if isinstance(fields[name], Clip)]:
        if len(embedded) > 1 and "audio" not in embedded:
            raise UserError(
                f"it holds sound in {' and '.join(embedded)}. Choose, as --columns=file_name={embedded[0]}."
            )
        return ["audio"] if "audio" in embedded else embedded
    if "file_name" in fields:
        return ["file_name"]
    if not others and not is_text and isinstance(fields.get("audio"), dict):
        return ["audio"]
    return others[:1]


def _is_recording(value: Any) -> bool:
    if isinstance(value, Clip):
        return Path(value.name).suffix.lower() in ("", *AUDIO_SUFFIXES)
    name = value.get("path") if isinstance(value, dict) else value
    if not isinstance(name, str):
        return False
    name = name.strip()[-1000:].lower()
    return name.endswith(AUDIO_SUFFIXES) and "://" not in name and not name.endswith(".mp4")  # more often a video


def _clip(value: Any, name: str, folder: Path, is_common_voice: bool) -> Clip:
    if isinstance(value, Clip):
        return value
    if isinstance(value, dict):
        if not value.get("path"):
            raise UserError(f"its '{name}' field names no file. Sound in a cell is read from Parquet and Arrow only.")
        value = value["path"]
    path = path_of(value, folder) or folder
    return Clip(path_of(value, folder / "clips") or path if is_common_voice and not path.exists() else path)


def _span(fields: Fields, is_nemo: bool) -> Span | None:
    """Elsewhere than in NeMo's manifests, a duration alone may be in any unit, and only describes the file."""
    stated = {name: fields[name] for name in Span._fields if fields.get(name) not in (None, "")}
    if "offset" not in stated and not (is_nemo and stated):
        return None
    seconds = {name: number_of(value, name) for name, value in stated.items()}
    if min(seconds.values()) < 0:
        raise UserError("its offset or duration is below zero. Give both in seconds.")
    return Span(seconds.get("offset"), seconds.get("duration") or None)  # to NeMo, 0 means to the end


class ListForm(NamedTuple):
    delimiter: str
    header: list[str] | None = None
    n_above: int = 0  # lines, the header's included
    is_quoted: bool = False  # as a spreadsheet may save it


def form_of_list(path: Path, encoding: str | None, renames: dict[str, str]) -> ListForm | None:
    """None for any other file."""
    if suffix_of(path) not in (".csv", ".tsv", ".txt", ".list"):
        return None
    with path.open("rb") as file:
        start = file.read(4096).replace(b"\0", b"").lower()
    if path.suffix.lower() != ".gz" and b"|" not in start and b"client" not in start:
        return None
    with open_text(path, encoding) as file:
        lines = file.read(1 << 16).split("\n")[:_TOP_LINES]
    for i, line in enumerate(lines):
        for delimiter in "\t|":
            names = list(map(field_name, line.split(delimiter)))
            if delimiter == "|" and "file_name" in names and suffix_of(path) in (".csv", ".tsv"):
                return None  # a table like any other, whose cells may be quoted over several lines
            column = _clip_column(names, renames) if delimiter == "|" and len(names) > 1 else None
            following = [later.split("|") for later in lines[i + 1 :]]
            lists_clips = column is not None and any(_names_a_clip(cells[column:], path) for cells in following)
            if lists_clips or _COMMON_VOICE.issubset(names):
                return ListForm(delimiter, names, i + 1, line.startswith('"'))
        if "|" in line and _names_a_clip(line.split("|"), path):
            return ListForm("|", is_quoted=line.startswith('"'))
    return None


def read_list(
    path: Path, form: ListForm, encoding: str | None, renames: dict[str, str], report: Report
) -> Iterator[tuple[str, Fields | UserError]]:
    """With no header, a column's name is its number, from 1."""
    names, spare_text = form.header, None
    if names is None:
        sample = [cells for _, cells in itertools.islice(_lines(path, form, encoding), _SAMPLE_LINES)]
        counts = Counter(map(len, sample))
        names = ["file_name", *map(str, range(2, 1 + max(2, max(counts, key=lambda n: (counts[n], n)))))]
        if not {"text", "prompt"} & set(renames.values()):
            column, spare_text = _text_column(sample, len(names), path)
            names[column] = "text"
            report.remark(_TEXT_COLUMN % (column + 1), path, len(names) > 2 and not spare_text)
    clip_column = names[_clip_column(names, renames) or 0]
    for origin, cells in _lines(path, form, encoding):
        if list(map(field_name, cells)) == form.header:  # joined files repeat it
            continue
        if spare_text and len(cells) == 2:
            cells = [*cells, ""]
        if any(names[len(cells) :]) or any(cells[len(names) :]):
            count = f"it has {len(cells)} cells, where the list has {len(names)} columns"
            yield origin, UserError(f"{count}. Give every column a cell, and none that holds {form.delimiter!r}.")
            continue
        fields: Fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        if spare_text:
            fields["text"] = fields["text"] or fields[spare_text]
            del fields[spare_text]
        if clip := _clip_named(fields[clip_column], path):
            name = os.path.relpath(clip, path.parent) if clip.is_relative_to(path.parent) else str(clip)
            if clip_column in renames:
                yield origin, fields | {clip_column: name}
            else:
                yield origin, {key: cell for key, cell in fields.items() if key != clip_column} | {"file_name": name}
        else:
            missing = f"there is no recording named {fields[clip_column]!r:.80} here, in wavs/ or in clips/"
            yield origin, UserError(f"{missing}. Check the name.")


def _lines(path: Path, form: ListForm, encoding: str | None) -> Iterator[tuple[str, list[str]]]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            cells = [_unquoted(cell.strip(), form) for cell in line.split(form.delimiter)]
            if number > form.n_above and any(cells):
                yield f"{path}, line {number}", cells


def _unquoted(cell: str, form: ListForm) -> str:
    """Quotes are part of a sentence, unless they were doubled, or put around every cell."""
    found = _QUOTED.fullmatch(cell)
    return found[1].replace('""', '"') if found and (form.is_quoted or '""' in found[1]) else cell


def _text_column(rows: list[list[str]], width: int, path: Path) -> tuple[int, str | None]:
    """Its place, and the name of a column that stands in where it is empty."""
    if width == 2:
        return 1, None
    columns = {i: [row[i] for row in rows if len(row) == width] for i in range(1, width)}
    if width == 3 and _say_the_same(columns[1], columns[2]):  # LJSpeech's text, and its normalised text
        return 2, "2"
    filled = {i: cells for i, cells in columns.items() if any(cells)}
    variety = {i: len(set(cells)) for i, cells in filled.items() if not all(map(_is_number, cells))}
    worded = [i for i in variety if 2 * sum(map(_is_a_phrase, filled[i])) >= len(filled[i])]
    if len(filled) == 1:
        return next(iter(filled)), None
    if len(worded) == 1 and variety[worded[0]] == max(variety.values()):
        return worded[0], None
    example = "|".join(next(row for row in rows if len(row) == width))
    raise UserError(
        f"{path} has lines such as {example!r:.120}, and it isn't clear which cell is the text. Name it by its "
        "number, as --columns=text=3,speaker=2, or add a header, such as file_name|speaker|text."
    )


def _say_the_same(texts: list[str], others: list[str]) -> bool:
    n_shared = n_words = 0
    for pair in zip(texts, others, strict=True):
        words, other_words = (set(re.findall(r"\w+", text.casefold())) for text in pair)
        n_shared += len(words & other_words)
        n_words += max(len(words), len(other_words)) if words and other_words else 0
    return 2 * n_shared >= n_words


def _is_a_phrase(cell: str) -> bool:
    """As against a speaker's name, a language or a mood."""
    return (" " in cell and not cell.istitle()) or cell.endswith((*".!?。", "\uff01", "\uff1f"))


def _is_number(cell: str) -> bool:
    return cell.replace(".", "", 1).isdecimal()


def _clip_column(names: list[str], renames: dict[str, str]) -> int | None:
    named = [theirs for theirs, ours in renames.items() if ours == "file_name"]
    return next((names.index(name) for name in (*named, *_CLIP_COLUMNS) if name in names), None)


def _names_a_clip(cells: list[str], listed_in: Path) -> bool:
    """Also one that is missing: a list mustn't pass for a text because its recordings have moved."""
    name = cells[0].strip(' \t"\ufeff') if cells else ""
    is_a_path = " " not in name and name.lower().endswith(AUDIO_SUFFIXES)
    return is_a_path or bool(name and _clip_named(name, listed_in))


def _clip_named(name: str, listed_in: Path) -> Path | None:
    name = name.replace("\\", "/")
    suffixes = ("", *AUDIO_SUFFIXES, *map(str.upper, AUDIO_SUFFIXES))
    paths = (listed_in.parent / inner / f"{name}{suffix}" for suffix in suffixes for inner in ("", "wavs", "clips"))
    return next((path for path in paths if path.suffix.lower() in AUDIO_SUFFIXES and os.path.isfile(path)), None)

"""Long recordings with no text -> a folder of sentences, and a metadata.csv of what a recogniser hears in them."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile
import torch

from ..audio.recordings import Clip, measure, read_at_own_rate, resample
from ..errors import UserError, at, require
from ..files import atomic, fingerprint, hash_file, is_ours, read_json, refuse_to_replace, sole_writer, write_json
from ..resuming import append_lines, progress_bar, read_lines
from .records import Record

Listen = Callable[[list[np.ndarray]], list[str]]  # waves at _RATE -> their words
_FORMAT = 1
_RATE = 16_000
_WINDOW_SECONDS = 120  # in memory, and done again after a stop
# Silero's settings. A pause at a comma is mostly shorter than this one.
_CUTS = {
    "min_silence_duration_ms": 400,
    "min_speech_duration_ms": 400,
    "max_speech_duration_s": 10,
    "speech_pad_ms": 150,
}
_FORMULA = re.compile(r"^[\s=+@-]+")  # what a spreadsheet would take for the start of one


def transcribed(records: Sequence[Record], folder: Path, model: str, language: str, listen: Listen) -> Path:
    """Return the table. One that is there already stands, with the user's corrections."""
    recordings = list(map(_recording_of, records))
    table, record, journal = (folder / name for name in ("metadata.csv", "transcribed.json", ".heard.jsonl"))
    contents = [[hash_file(clip.path), clip.name] for clip in recordings]
    identity = {"format": _FORMAT, "model": model, "language": language, "recordings": fingerprint(contents)}
    if not is_ours(record):
        refuse_to_replace(folder.glob("[!.]*"))
    elif read_json(record, _FORMAT) != identity:
        raise UserError(
            f"{folder} holds the transcripts of other recordings or settings. Move it, or use a new out_dir."
        )
    if table.exists():
        return table
    with sole_writer(folder):
        write_json(record, identity)
        rows = []
        with progress_bar(None, "transcribing", "sentences") as progress:
            for number, (source, clip) in enumerate(zip(records, recordings, strict=True)):
                for name, text in _sentences(clip, f"{number:04d}", folder, journal, listen):
                    own = {"speaker": _FORMULA.sub("", str(source.meta.get("speaker") or "")), "split": source.split}
                    rows.append({"file_name": name, "text": text, "model_labelled": model, **own})
                    progress.update()
        if not rows:
            raise UserError(f"No speech is heard in {recordings[0]}, nor in any other recording. Check the input.")
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        with atomic(table) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:  # as Excel needs
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        journal.unlink()
    print(f"{len(rows):,} model-labelled sentences are in {table}.")
    print("To correct any, press Ctrl-C now, edit that file, and run the same command again.", flush=True)
    return table


def _recording_of(record: Record) -> Clip:
    with at(record.origin):
        clip = record.sides[0]
        if record.kind != "recordings" or not isinstance(clip, Clip) or clip.is_codes or record.span:
            raise UserError("only whole recordings can be transcribed. Leave out transcribe.")
        if record.prompt:
            raise UserError(
                "it has a transcript already. Leave out transcribe, or give the recordings alone, as a glob."
            )
        return measure(clip)


def _sentences(clip: Clip, prefix: str, folder: Path, journal: Path, listen: Listen) -> Iterator[list[str]]:
    """Write each one's clip, and give its name and its text."""
    done = {start: rest for owner, start, *rest in read_lines(journal) if owner == prefix}
    start, end = 0, clip.stop or 0
    while start < end:
        if start not in done:
            window = clip._replace(start=start, stop=min(end, start + _WINDOW_SECONDS * clip.rate))
            waves, next_start = _cut_at_pauses(window, is_last=window.stop == end)
            names = [f"{prefix}_{first / clip.rate:08.2f}.flac" for first in waves]  # by its second in the recording
            for name, wave in zip(names, waves.values(), strict=True):
                soundfile.write(folder / name, wave.clip(-1, 1), clip.rate)
            texts = listen([resample(wave, clip.rate, _RATE) for wave in waves.values()])
            heard = [[name, _FORMULA.sub("", text)] for name, text in zip(names, texts, strict=True)]
            done[start] = [next_start, [row for row in heard if re.search(r"\w", row[1])]]
            append_lines(journal, [[prefix, start, *done[start]]])
        start, rows = done[start]
        yield from rows


def _cut_at_pauses(window: Clip, is_last: bool) -> tuple[dict[int, np.ndarray], int]:
    """Each stretch of speech by its first sample, and where the next window starts: at one that this may have cut."""
    silero = require("silero_vad", "transcribe")
    wave, rate = read_at_own_rate(window)
    levelled = torch.tensor(resample(wave, rate, _RATE)) / max(float(np.abs(wave).max(initial=0)), 0.01)
    found = silero.get_speech_timestamps(levelled, silero.load_silero_vad(), **_CUTS)
    spans = [(one["start"] * rate // _RATE, one["end"] * rate // _RATE) for one in found]
    next_start = window.stop or 0
    if not is_last and spans and spans[-1][0] > 0:
        next_start = window.start + spans.pop()[0]
    return {window.start + first: wave[first:stop] for first, stop in spans}, next_start

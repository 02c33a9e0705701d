"""The folder of samples that sample.py writes and the rewards judge."""

import json
import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import funcy
from pydantic import TypeAdapter

from utils.errors import UserError
from utils.files import fingerprint, is_ours, read_json, read_whole_lines
from utils.prepare.prompts import Prompt
from utils.prepare.tables import read_table

FORMAT = 1
Sample = dict[str, Any]  # a row of samples.jsonl: docs/sampling.md lists the fields
VOICE_FIELDS = ("speaker_audio", "reference_audio")  # the first is for the judge alone; a model reads the second
RECORDING_FIELDS = ("file_name", *VOICE_FIELDS)
SCORE_FIELDS = ("reward", "rewards", "flaw", "heard", "measures")
_BOOLEAN = TypeAdapter(bool)


class _Spooled(Sequence[Sample]):
    """Samples in a scratch file. As Python lists, their codes would take many times the memory of their text."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = [0]
        for sample in samples:
            self._ends.append(self._ends[-1] + self._file.write(json.dumps(sample, default=str).encode()))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, i: Any) -> Any:
        place = range(len(self))[i]
        if isinstance(place, range):
            return [self[one] for one in place]
        start, stop = self._ends[place : place + 2]
        return json.loads(os.pread(self._file.fileno(), stop - start, start))


def read_samples(path: Path) -> tuple[Path, dict[str, Any], Sequence[Sample]]:
    """The folder, the settings that made it, and its samples. A samples.jsonl made elsewhere has no settings."""
    file = path / "samples.jsonl" if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"There are no samples at {path}. Make some with: python sample.py --out_dir={path}")
    record = file.with_name("config.json")
    settings = read_json(record, FORMAT) if is_ours(record) else {}
    rows = read_table(file, None, ("prompt", "text", "file_name"))
    samples = _Spooled({"id": str(number)} | _checked(*row) for number, row in enumerate(rows))
    if not samples:
        raise UserError(f"{file} holds no samples. Make some with sample.py.")
    if file.name != "samples.jsonl":  # a selection, whose size says nothing of the sampling
        settings = funcy.omit(settings, ["n_samples", "num_samples"])
    return file.parent, settings, samples


def unfinished_warning(settings: dict[str, Any], n_found: int) -> str | None:
    """A folder with no `n_samples` shows it only if the last prompt lacks some of its samples."""
    remedy = "Run the same sample.py command again for the rest."
    if n_found < settings.get("n_samples", 0):
        return f"warning: sampling is unfinished, with {n_found:,} of {settings['n_samples']:,} samples. {remedy}"
    if "n_samples" not in settings and n_found % settings.get("num_samples", 1):
        return f"warning: sampling is unfinished, since some prompt lacks samples. {remedy}"
    return None


def finished_ids(folder: Path) -> set[str]:
    path = folder / "samples.jsonl"
    ids = set()
    for number, line in enumerate(read_whole_lines(path), 1):
        try:
            ids |= {json.loads(line)["id"]} if line.strip() else set()
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path}, line {number} is no sample. Remove that line, and it is sampled again.") from None
    return ids


def discard_samples(folder: Path) -> None:
    """Of a folder that is ours: the samples, and the scores and pairs that were made of them."""
    if (folder / "votes.jsonl").exists():
        raise UserError(
            f"{folder} holds votes, which would lose their samples. Use a new out_dir, or move votes.jsonl."
        )
    clips = [path for path in folder.glob("*_*.*") if re.fullmatch(r"\d{5,}_\d{3,}\.(wav|npy)", path.name)]
    ranked = [folder / "pairs.jsonl", folder / "scores.jsonl"] if is_ours(folder / "scores.jsonl") else []
    for path in (*ranked, *clips, folder / "samples.jsonl"):
        path.unlink(missing_ok=True)


def prompt_groups(samples: Iterable[Sample]) -> list[list[int]]:
    """The places of samples that can be compared: those of one prompt and one context."""
    names = ("prompt", "context_codes", "reference_audio")
    keys = (  # a published speech model's prompt_ids also name its speaker
        fingerprint(
            [*(str(sample.get(name) or "") for name in names), sample.get("prompt_ids") if "codes" in sample else None]
        )
        for sample in samples
    )
    return list(funcy.group_values((key, i) for i, key in enumerate(keys)).values())


def voice_of(prompt: Prompt) -> Sample:
    """The field that tells the speaker reward which recording the model was to follow."""
    reference = prompt.context.reference_audio if prompt.context else None
    return {"reference_audio": str(reference.resolve())} if reference else {}


def _checked(origin: str, fields: Sample | UserError) -> Sample:
    if isinstance(fields, UserError):
        raise UserError(f"{origin}: {fields} If sampling is unfinished, run the same sample.py command again.")
    if not _is_prompt(fields.get("prompt")) or not isinstance(fields.get("file_name", fields.get("text")), str):
        raise UserError(f"{origin}: a sample needs a prompt, and its text or file_name. Correct or remove it.")
    for name in RECORDING_FIELDS:
        if fields.get(name):
            fields[name] = str(fields[name]).strip().replace("\\", "/")
    if "is_cut" in fields:
        try:
            fields["is_cut"] = _BOOLEAN.validate_python(fields["is_cut"] or False)  # a CSV file has it as text
        except ValueError:
            raise UserError(f"{origin}: is_cut must be true or false, not {fields['is_cut']!r:.40}.") from None
    return fields


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(turn, dict) and turn.keys() >= {"role", "content"} for turn in value)
    return isinstance(value, str)

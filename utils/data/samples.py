"""A sample, and the folder of them that sample.py writes and the rewards judge."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import funcy
import numpy as np
from pydantic import TypeAdapter

from ..errors import UserError, as_typed, at
from ..files import Spool, fingerprint, is_ours, read_json
from ..resuming import read_lines
from .tables import read_table, renamed

FORMAT = 1
Sample = dict[str, Any]  # a row of samples.jsonl: docs/formats.md lists the fields
Job = tuple[int, int]  # a prompt's number, and a sample's
_BATCHES_AT_ONCE = 8  # results are saved after so many
VOICE_FIELDS = ("speaker_audio", "reference_audio")  # the first is for the judge alone; a model reads the second
RECORDING_FIELDS = ("file_name", *VOICE_FIELDS)
TABLE_FIELDS = ("prompt", "text", "file_name")  # of samples that were made elsewhere
SCORE_FIELDS = ("reward", "rewards", "flaw", "heard", "measures")
_BOOLEAN = TypeAdapter(bool)


def read_samples(path: Path, renames: Mapping[str, str] = {}) -> tuple[Path, dict[str, Any], Sequence[Sample]]:
    """The folder, the settings that made it, and its samples. A samples.jsonl made elsewhere has no settings."""
    file = path / "samples.jsonl" if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"There are no samples at {path}. Make some with: {as_typed('sample.py', f'--out_dir={path}')}")
    record = file.with_name("config.json")
    settings = read_json(record, FORMAT) if is_ours(record) else {}
    rows = read_table(file, None, (*TABLE_FIELDS, *renames))
    samples = Spool({"id": str(number)} | _checked(*row, renames) for number, row in enumerate(rows))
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
    try:
        return {row["id"] for row in read_lines(folder / "samples.jsonl")}
    except (KeyError, TypeError):
        raise UserError(f"{folder / 'samples.jsonl'} has a line that is no sample. Remove that line.") from None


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


def _checked(origin: str, fields: Sample | UserError, renames: Mapping[str, str]) -> Sample:
    if isinstance(fields, UserError):
        raise UserError(f"{origin}: {fields} If sampling is unfinished, run the same sample.py command again.")
    with at(origin):
        fields = renamed(fields, dict(renames))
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


def prompt_as_text(prompt: str | list[dict[str, Any]]) -> str:
    """A conversation comes turn by turn."""
    if isinstance(prompt, str):
        return prompt

    def said(content: Any) -> str:
        if not isinstance(content, list):
            return str(content or "")
        return "".join(part.get("text") or f"[{part.get('type')}]" for part in content)

    return "\n\n".join(f"{turn['role']}: {said(turn.get('content'))}" for turn in prompt)


def first_stream(sample: Sample) -> list[int]:
    """Of an aligned model, the first that has sound."""
    if "ids" in sample:
        return sample["ids"]
    return [frame[:2][-1] if "token_frames" in sample else frame[0] for frame in sample["codes"]]


def copies(group: Sequence[Sample]) -> np.ndarray:
    """For each sample, how many in the group are the same as it, itself included."""
    streams = [first_stream(sample) for sample in group]
    return np.array([streams.count(ids) for ids in streams])


def variety(group: Sequence[Sample]) -> float:
    """The share of their three-token runs that are distinct."""
    runs = [tuple(ids[i : i + 3]) for ids in map(first_stream, group) for i in range(max(1, len(ids) - 2))]
    return len(set(runs)) / len(runs)


def sample_id(prompt: int, number: int) -> str:
    return f"{prompt:05d}_{number:03d}"


def in_batches(jobs: Sequence[Any], batch_size: int, n_ranks: int) -> list[list[Any]]:
    """Each is several times `batch_size`, so that a sample can enter as soon as another ends."""
    n_rounds = math.ceil(len(jobs) / (_BATCHES_AT_ONCE * batch_size * n_ranks))
    return funcy.lchunks(max(1, math.ceil(len(jobs) / max(1, n_rounds * n_ranks))), list(jobs))

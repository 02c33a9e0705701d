"""What make_voice.py writes between its stages: the prompts to tune on and to judge by, and the page to listen to."""

import random
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import funcy

from ..audio.recordings import Clip, read_at_own_rate, write_wav
from ..data.folder import TEST_FOLDER, is_data_folder, open_data
from ..data.samples import Sample, read_samples
from ..errors import UserError
from ..files import read_json, write_jsonl
from ..pages.report import Cell, Section, grave_faults, render_page, sound_cell
from ..pages.verdict import Answer, Fault
from ..preference.comparison import DIFFERENCE, Table, table_lines
from ..prepare.records import Record

_REFERENCE_SECONDS = 3.0
_STAGES = {  # evaluate.py's names -> ours
    "real recordings": "Recording",
    "codec round trips": "Through the codec",
    "baseline": "Pretrained",
    "checkpoint": "Tuned",
    DIFFERENCE: "Tuned - pretrained (95% interval)",
}
_N_SHOWN = 8
_MOST_LOST_WORDS = 0.25  # by the codec; a well-trained vocoder loses less than a tenth


class _Quality(NamedTuple):
    """A voice has it, or nearly has it, within so much of the real recordings."""

    word: str
    scale: str
    direction: int
    within: float
    nearly_within: float


_QUALITIES = {  # by the heading of its measure
    "WER": _Quality("intelligible", "Word errors, from 0%: lower is better", -1, 0.05, 0.15),
    "Quality": _Quality("natural", "Predicted listener score, from 1 to 10: higher is better", 1, 0.5, 1.0),
    "Similarity": _Quality("like the speaker", "Similarity to the speaker, up to 1: higher is better", 1, 0.05, 0.1),
}
_OTHER_SCALES = {"CER": "Character errors, from 0%: lower is better", "Flawed": "Clips cut off, empty or long silent"}


def speaker_of(record: Record) -> str:
    return _speaker_in(record.meta)


def _speaker_in(meta: dict[str, Any]) -> str:
    return str(meta.get("artist") or meta.get("speaker") or "").strip()


def has_several_voices(records: Iterable[Record]) -> bool:
    return len(set(map(speaker_of, records))) > 1


def prepared_splits(records: list[Record], data_dir: Path) -> dict[str, list[Record]]:
    """Those to tune on, and to judge by: the test rows, or else validation's. Preparation may have skipped some."""

    def prepared_in(folder: Path, split: str) -> list[Record]:
        if not is_data_folder(folder):
            return []
        metas = open_data(folder, "").metas[split]
        rows = {(meta["file_name"], meta["text"], _speaker_in(meta)) for meta in metas}
        stated = (record for record in records if split == "val" or record.split in (None, "train"))
        return [record for record in stated if (clip_of(record).name, record.prompt, speaker_of(record)) in rows]

    val, test = prepared_in(data_dir, "val"), prepared_in(data_dir / TEST_FOLDER, "val")
    judged = [record for record in test or val if record.split != "train"] or test or val
    held_out = {record.prompt for record in val + test}
    trained = prepared_in(data_dir, "train")
    unheard = [record for record in trained if record.prompt not in held_out]
    if not unheard:
        raise UserError("Every sentence is also held out, so none is left to tune on. Split the input by sentence.")
    return {"train": unheard, "val": judged}


def write_tables(
    folder: Path, splits: dict[str, list[Record]], fits: Callable[[str], bool], most: dict[str, int]
) -> dict[str, int]:
    """Write train.jsonl and val.jsonl, and return their lengths. A voice is known by one clip, which is no prompt's."""
    folder.mkdir(exist_ok=True)
    everyone = splits["train"] + splits["val"]
    by_speaker = funcy.group_by(speaker_of, splits["val"]) | funcy.group_by(speaker_of, splits["train"])
    references = {name: min(own, key=_distance_from_a_good_length) for name, own in by_speaker.items()}
    voice_field = "reference_audio" if has_several_voices(everyone) else "speaker_audio"
    numbers = {name: i for i, name in enumerate(references)}

    @funcy.memoize
    def voice(speaker: str) -> str:
        return _copy(references[speaker], folder, f"voice_{numbers[speaker]}.wav")

    lengths = {}
    for split, records in splits.items():
        others = (record for record in records if record is not references[speaker_of(record)])
        distinct = funcy.ldistinct(others, key=lambda record: (record.prompt, speaker_of(record)))
        places = random.Random(0).sample(range(len(distinct)), len(distinct))
        kept = sorted(funcy.take(most[split], (i for i in places if fits(str(distinct[i].prompt)))))
        rows: list[dict[str, Any]] = []
        for i in kept:
            rows.append({"prompt": distinct[i].prompt, voice_field: voice(speaker_of(distinct[i]))})
            if split == "val":
                rows[-1]["file_name"] = _copy(distinct[i], folder, f"val_{i}.wav")
        write_jsonl(folder / f"{split}.jsonl", rows)
        lengths[split] = len(rows)
    return lengths


def clip_of(record: Record) -> Clip:
    assert isinstance(record.sides[0], Clip)
    return record.sides[0]


def _distance_from_a_good_length(record: Record) -> float:
    return abs(clip_of(record).seconds - _REFERENCE_SECONDS)


def _copy(record: Record, folder: Path, name: str) -> str:
    """The recording may be a span of a file, or lie in an archive."""
    write_wav(folder / name, *read_at_own_rate(clip_of(record)))
    return name


def write_voice_page(
    folder: Path, judged: Path, titles: dict[str, str], settings: Mapping[str, Any], given: Collection[str]
) -> str:
    """Return its headline. `judged` is the out_dir of evaluate.py, and the first of `titles` is the word errors."""
    table = read_json(judged / "evaluation.json")["speech"]
    stages, *lines = zip(
        *table_lines({stage: table[stage] for stage in _STAGES if stage in table}, titles), strict=True
    )
    scales = {title: quality.scale for title, quality in _QUALITIES.items()} | _OTHER_SCALES
    labels = [*(f"{scales[title]} ({name})" for name, title in titles.items()), scales["Flawed"]]
    folders = {
        _STAGES[stage]: judged / stage.replace(" ", "_") for stage in _STAGES if stage in table.keys() - {DIFFERENCE}
    }
    samples = {stage: read_samples(place)[2] for stage, place in folders.items()}
    answer = _answer_of_voice(table, titles)._replace(
        text=f"On {len(samples['Tuned'])} held-out sentences. The judges are models, and the first line sets their "
        "scores of the tuned voice against those of the recordings. Under each clip is what the first judge heard.",
        rows=[[label, *cells] for label, (_, *cells) in zip(labels, lines, strict=True)],
        columns=["Measure", *(_STAGES[stage] for stage in stages[1:])],
    )
    shown = zip(*(own[:_N_SHOWN] for own in samples.values()), strict=True)
    rows = [[{"text": clips[0]["prompt"]}, *map(_cell, folders.values(), clips)] for clips in shown]
    sections = [Section("Clips", "All but the recordings are synthetic speech.", ["Prompt", *folders], rows)]
    faults = grave_faults({"pretraining": folder / "pretrained", "tuning": folder / "tuned"})
    errors = next(iter(titles))
    coded = table["codec round trips"][errors]["value"] if "codec round trips" in table else 0
    if coded > table["real recordings"][errors]["value"] + _MOST_LOST_WORDS:
        remedy = "In a new out_dir, prepare with more vocoder_iters or more recordings, or with --vocoder=None."
        faults.append(Fault(f"Even the recordings have {coded:.0%} word errors through the codec", remedy))
    if table[DIFFERENCE][errors]["interval"][0] > 0:
        faults.append(Fault("Tuning has raised the word errors", "Use the voice in pretrained/."))
    return render_page(folder, folder.resolve().name, settings, given, answer, sections, faults)


def _answer_of_voice(table: Table, titles: dict[str, str]) -> Answer:
    """The first judge of each quality decides."""
    findings = {}
    for title, quality in _QUALITIES.items():
        name = funcy.first(name for name in titles if titles[name] == title and name in table["real recordings"])
        if name:
            ours, real = (table[stage][name]["value"] for stage in ("checkpoint", "real recordings"))
            gap = quality.direction * (real - ours)
            findings[quality.word] = (
                "" if gap <= quality.within else "nearly " if gap <= quality.nearly_within else "not "
            )
    headline = "The voice is " + ", ".join(degree + word for word, degree in findings.items())
    if unjudged := [quality.word for quality in _QUALITIES.values() if quality.word not in findings]:
        headline += f". No judge says whether it is {' or '.join(unjudged)}"
    if findings["intelligible"] == "not ":
        return Answer("worse", headline, "")
    return Answer("doubtful" if unjudged or any(findings.values()) else "better", headline, "")


def _cell(folder: Path, sample: Sample) -> Cell:
    path = Path(sample["file_name"])
    path = folder.parents[1] / "prompts" / path.name if path.is_absolute() else folder / path  # it may have moved
    return sound_cell(*read_at_own_rate(Clip(path))) | {"text": next(iter(sample["heard"].values()))}

"""A run's report.html: its verdict, what speaks against it, its samples, its curves and its settings."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import funcy
import jinja2
import numpy as np

from ..errors import UserError
from ..files import atomic, read_json
from ..resuming import read_lines
from .verdict import Answer, Fault, answer_of_log, answer_of_no_training, faults_of_log, is_preference_run, verdict

if TYPE_CHECKING:
    from ..train.run import Run

Cell = dict[str, str]  # any of text, image and sound, the last two as data URLs
_TIED_MARGIN = 1e-4


class Section(NamedTuple):
    title: str
    note: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[Cell]] = ()
    figures: Sequence[tuple[str, str]] = ()  # each a caption and an image


def logged_rows(folder: Path, limit: int | None = None) -> list[dict[str, float]]:
    """Without the accuracies of steps where every pair ties, as all do at first. The log counts a tie as wrong."""
    rows = list(islice(read_lines(folder / "metrics.jsonl"), limit))
    for row in rows:
        for name in [name for name in row if name.endswith("/reward_accuracy") and row[name] == 0]:
            if abs(row.get(name.replace("accuracy", "margin")) or 0) < _TIED_MARGIN:
                del row[name]
    return rows


def sound_cell(wave: np.ndarray, sample_rate: int) -> Cell:
    from . import sounds  # matplotlib takes a second to import, which the first step needn't wait for

    return {"sound": sounds.sound(wave, sample_rate), "image": sounds.spectrogram(wave, sample_rate)}


def faults_of_run(folder: Path) -> list[Fault]:
    return faults_of_log(logged_rows(folder), read_json(folder / "config.json")["dtype"])


def grave_faults(runs: Mapping[str, Path]) -> list[Fault]:
    """Of a recipe's stages, by name."""
    found = ((name, fault) for name, folder in runs.items() for fault in faults_of_run(folder) if fault.is_grave)
    return [fault._replace(headline=f"{fault.headline} ({name})") for name, fault in found]


def write_page(
    folder: Path, answer: Answer, sections: list[Section], faults: Iterable[Fault] = (), notes: Sequence[str] = ()
) -> None:
    """`faults` add to those of the run's log. `notes` are warnings that say nothing of the model."""
    from . import figures  # matplotlib takes a second to import, which the first step needn't wait for

    rows = logged_rows(folder)
    title = f"{folder.resolve().name} · {max((row['iter'] for row in rows), default=0):,} steps"
    curves = Section(
        "Curves", "", figures=list(figures.curves(rows, "Preference loss" if is_preference_run(rows) else "Loss"))
    )
    stored = read_json(folder / "config.json")
    settings, given = funcy.omit(stored, ["format", "run"]), stored["run"]["given"]
    found = funcy.ldistinct([*faults_of_run(folder), *faults], key=lambda fault: fault.headline)
    answer = answer_of_no_training(rows) or answer
    headline = render_page(folder, title, settings, given, answer, [*sections, curves], found, notes)
    for warning in _warnings(found, notes):
        print(f"warning: {warning}")
    print(f"{headline}.")
    if answer.verdict == "can't tell" and not answer.command:
        print(answer.text)
    print(f"report: {folder / 'report.html'}", flush=True)


@contextmanager
def page_if_it_fails(run: "Run") -> Iterator[None]:
    """From the log alone, since there may be no model to sample."""
    try:
        yield
    except UserError as error:
        folder = run.recorder.folder
        if run.ranks.is_main and run.recorder.has_begun and run.recorder.settings["report"]:
            stop = Fault("The run stopped with an error", str(error), is_grave=True)
            write_page(folder, answer_of_log(logged_rows(folder), "")._replace(text=""), [], [stop])
        raise


def render_page(
    folder: Path,
    title: str,
    settings: Mapping[str, Any],
    given: Collection[str],
    answer: Answer,
    sections: list[Section],
    faults: Sequence[Fault] = (),
    notes: Sequence[str] = (),
) -> str:
    """Return its headline."""
    answer = verdict(answer, faults)
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(
        name=folder.resolve().name,
        title=title,
        answer=answer,
        warnings=_warnings(faults, notes),
        sections=sections,
        given={name: value for name, value in settings.items() if name in given},
        defaults={name: value for name, value in settings.items() if name not in given},
    )
    with atomic(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    return answer.headline


def _warnings(faults: Sequence[Fault], notes: Sequence[str]) -> list[str]:
    return [*(f"{fault.headline}. {fault.advice}" for fault in faults), *notes]

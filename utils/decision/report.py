"""After training: calibrate the stored models, measure the last on the test rows, and draw its report."""

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import funcy
import numpy as np
import torch

from ..files import write_json
from ..model_files import write_card
from ..pages.figures import add_legend, panel, png
from ..pages.report import Section, write_page
from ..pages.verdict import Answer
from ..preference.comparison import mean_with_interval, verdict_of, written_change
from ..train.ranks import Ranks
from .calibration import MIN_ROWS, Calibration, Outcomes, Scored, by_type, fit, measures, reliability
from .decider import ROWS_AT_ONCE, Scorer, score_on_ranks
from .examples import Questions

_MAX_LABELS_SHOWN = 20


def calibrate_and_report(
    folder: Path, ranks: Ranks, val: Questions, test: Questions, dtype: str, with_page: bool
) -> None:
    for path in (folder / name for name in ("best", "model") if ranks.on_main((folder / name).exists)):
        scorer = Scorer(str(path), ranks.device, dtype)
        fitting = by_type(_score(scorer, val, ranks))
        calibrations = {kind: fit(rows) for kind, rows in fitting.items() if len(rows) >= MIN_ROWS}
        stored = {kind: calibration._asdict() for kind, calibration in calibrations.items()}
        ranks.on_main(partial(write_card, path, "decision", scorer.card | {"calibration": stored}))
    tested = _score(scorer, test, ranks)
    results = {
        "calibration": stored,
        "val": measures(funcy.lcat(fitting.values()), calibrations),
        "test": measures(tested, calibrations),
    }
    warnings = [
        f"There are fewer than {MIN_ROWS} validation rows of type {kind}, so it isn't calibrated. Raise val_fraction."
        for kind in sorted({*fitting, *by_type(tested)} - calibrations.keys())
    ]
    if not fitting and not tested:
        warnings.append("No rows are held out, so the model isn't calibrated. Raise val_fraction.")

    def write() -> None:
        write_json(folder / "calibration.json", {"format": 1, **results})
        for kind, result in results["test"].items():
            print(f"{result['rows']:,} test rows of type {kind}, before and after calibration")
            print(*(f"  {name:<30} {before:>7} {after:>7}" for name, before, after in _table(result)), sep="\n")
        if with_page:
            sections: list[Section] = []
            for kind, rows in by_type(tested).items():
                sections += _sections(kind, rows, calibrations.get(kind, Calibration()), results["test"][kind])
            write_page(folder, _answer(funcy.lcat(by_type(tested).values())), sections, notes=warnings)
        else:
            for warning in warnings:
                print(f"warning: {warning}")

    ranks.on_main(write)


def _score(scorer: Scorer, examples: Questions, ranks: Ranks) -> list[Scored]:
    rounds = funcy.chunks(ROWS_AT_ONCE * ranks.size, (("", examples.question(row)) for row in examples.rows))
    return [scored for some in rounds for scored in score_on_ranks(scorer, some, ranks)]


def _answer(rows: list[Scored]) -> Answer:
    """A new head has no earlier state worth comparing with, so the model is held against guessing."""
    if not rows:
        return Answer("can't tell", "Can't tell how well it decides", "No rows are held out. Raise val_fraction.")
    commonest = {kind: statistics.mode(row.label for row in own) for kind, own in by_type(rows).items()}
    guessed = np.array([row.label == commonest[row.type] for row in rows], float)
    answered = Outcomes.of(rows, Calibration()).is_right.numpy()
    groups = [[i] for i in range(len(rows))]
    gain = mean_with_interval(answered - guessed, groups)
    verdict = verdict_of(gain, groups)
    headline = "Can't tell it from guessing" if verdict == "can't tell" else f"{verdict.capitalize()} than guessing"
    text = f"On {len(rows):,} test rows. Guessing always gives the commonest label. The interval resamples rows."
    cells = ["accuracy", f"{guessed.mean():.1%}", f"{answered.mean():.1%}", written_change(gain, ".1%")]
    return Answer(verdict, headline, text, [cells], columns=("Measure", "Guessing", "Model", "Gain (95% interval)"))


def _table(result: dict[str, Any]) -> list[list[str]]:
    def shown(value: float | None) -> str:
        return "none" if value is None else f"{value:.4f}"

    return [
        [name.replace("_", " "), shown(result["before"][name]), shown(value)] for name, value in result["after"].items()
    ]


def _sections(kind: str, rows: list[Scored], calibration: Calibration, result: dict[str, Any]) -> Iterator[Section]:
    def cells(table: list[list[str]]) -> list[list[dict[str, str]]]:
        return [[{"text": text} for text in row] for row in table]

    before = Outcomes.of(rows, Calibration())
    after = Outcomes.of(rows, calibration)
    note = (
        f"{len(rows):,} test rows, which neither training nor calibration saw. The temperature is "
        f"{calibration.temperature:.2f}. In the diagrams, a dot's area is its share of the rows."
    )
    figures = [
        ("Reliability of the top answer's probability", _reliability(before.top_answers(), after.top_answers())),
        ("Reliability of the confidence", _reliability(*((x.confidence, x.is_right) for x in (before, after)))),
        ("Accuracy against coverage", _coverage(after)),
    ]
    yield Section(f"Calibration of {kind} rows", note, ["", "Before", "After"], cells(_table(result)), figures)
    curves = result["accuracy_by_coverage"]
    table = [
        [f"{float(share):.0%}", *(f"{own[share]:.1%}" for own in curves.values())] for share in curves["confidence"]
    ]
    columns = ["Rows answered", *(f"Accuracy, by {name}" for name in curves)]
    yield Section(f"Abstaining on {kind} rows", "Only the surest rows are answered.", columns, cells(table))
    worst = sorted(result["by_label"].items(), key=lambda item: item[1]["accuracy"])[:_MAX_LABELS_SHOWN]
    note = (
        f"The lowest first. The commonest label alone would get {result['accuracy_of_always_the_commonest_label']:.1%}."
    )
    table = [[name, f"{own['rows']:,}", f"{own['accuracy']:.1%}"] for name, own in worst]
    yield Section(f"Accuracy of {kind} rows by label", note, ["Label", "Rows", "Accuracy"], cells(table))


def _reliability(before: tuple[torch.Tensor, torch.Tensor], after: tuple[torch.Tensor, torch.Tensor]) -> str:
    figure, axes = panel("claimed", "observed")
    axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
    for label, pair in (("before", before), ("after", after)):
        shares, claims, outcomes = reliability(*pair)
        (line,) = axes.plot(claims, outcomes, linewidth=1, label=label)
        axes.scatter(claims, outcomes, 6 + 300 * shares, color=line.get_color(), alpha=0.6)
    add_legend(figure, axes)
    return png(figure)


def _coverage(outcomes: Outcomes) -> str:
    figure, axes = panel("share of rows answered, surest first", "accuracy")
    for name, accuracy in outcomes.accuracy_by_coverage().items():
        axes.plot(np.arange(1, len(accuracy) + 1) / len(accuracy), accuracy, linewidth=1.2, label=f"by {name}")
    add_legend(figure, axes)
    return png(figure)

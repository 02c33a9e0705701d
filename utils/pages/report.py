"""A finished run's report.html: did it get better, how sure is that, which known faults show, and its curves."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import funcy
import jinja2
import numpy as np

from ..data.samples import Sample, first_stream, prompt_groups, variety
from ..files import atomic, read_json
from ..preference.comparison import MIN_PROMPTS, written_change
from ..resuming import read_lines

Log = Sequence[dict[str, float]]  # of metrics.jsonl
Cell = dict[str, str]  # any of text, image and sound, the last two as data URLs
_TIED_MARGIN = 1e-4


class Answer(NamedTuple):
    verdict: str  # better, worse, can't tell or no change
    headline: str
    text: str
    rows: Sequence[Sequence[str]] = ()  # a measure, then its cells
    command: str = ""  # that would tell more
    columns: Sequence[str] = ("Measure", "Before", "After", "Change (95% interval)")


def no_change(reason: str) -> Answer:
    return Answer("no change", "No change", reason)


def is_preference_run(rows: Log) -> bool:
    return any("train/reward_margin" in row or "val/reward_margin" in row for row in rows)


def answer_of_no_training(rows: Log) -> Answer | None:
    rates = [value for row in rows for name, value in row.items() if name.partition("/")[0] == "lr"]
    if any(rates):
        return None
    cause = "The learning rate was 0" if rates else "No step was taken"
    return no_change(f"{cause}, so the model is the one that this run started from.")


def answer_of_rewards(comparison: dict[str, Any], measure: str, how_sampled: str) -> Answer:
    """`comparison` is what `side_by_side` gives."""
    verdict = comparison["verdict"]
    headline = f"{verdict.capitalize()} on {measure}"
    wins = comparison["win_rate"]
    text = (
        f"With the same prompt and draws, the tuned model's sample wins {wins['value']:.0%} of the time "
        f"({wins['interval'][0]:.0%} to {wins['interval'][1]:.0%}), where a tie is half a win. {how_sampled} "
    )
    if comparison["prompts"] == 1:
        text += "The intervals speak for this one prompt only."
    elif comparison["prompts"] < MIN_PROMPTS:
        text += f"It takes {MIN_PROMPTS} prompts to tell a change from chance, so hold out more."
    elif verdict == "can't tell":
        text += "The change's interval, which resamples prompts, includes zero."
    else:
        text += "The intervals resample prompts."
    parts = {measure: comparison} | comparison.get("rewards", {})
    rows = []
    for name, part in parts.items():
        means = [f"{part['baseline_mean_reward']:.3f}", f"{part['mean_reward']:.3f}"]
        rows.append([name, *means, written_change(part["difference"], ".3f")])
    return Answer(verdict, headline, text, rows)


def answer_of_log(rows: Log, command: str) -> Answer:
    """For a run whose samples no reward has judged. The log keeps only means, so it gives no interval."""
    losses = {row["iter"]: row["val/loss"] for row in rows if row.get("val/loss") is not None}
    before = losses.get(0)
    after = losses[max(losses)] if losses else None
    headline = "Can't tell whether the samples are better"
    if is_preference_run(rows):
        measure = "held-out preference loss"
        text = "No reward has judged them, and pair accuracy alone doesn't show better samples."
        if accuracies := [row["val/reward_accuracy"] for row in rows if "val/reward_accuracy" in row]:
            text += f" {accuracies[-1]:.1%} of held-out pairs moved the right way, but the slightest step can do that."
    else:
        measure = "validation loss"
        text = "A loss shows how well a model predicts held-out rows. It can't tell how good its own samples are."
        if before is not None and after is not None and f"{before:.2f}" != f"{after:.2f}":
            headline = f"Validation loss {'fell' if after < before else 'rose'} from {before:.2f} to {after:.2f}"
    if after is None:
        return Answer("can't tell", headline, f"{text} No rows are held out. To judge samples, run:", command=command)
    cells = [measure, "not measured" if before is None else f"{before:.4f}", f"{after:.4f}"]
    columns = ("Measure", "Before", "After")
    return Answer("can't tell", headline, f"{text} To judge samples, run:", [cells], command, columns)


def training_warnings(rows: Log) -> list[str]:
    def series(name: str) -> list[float]:
        return [row[name] for row in rows if row.get(name) is not None]

    def early_and_late(values: list[float]) -> tuple[float, float]:
        quarter = max(1, len(values) // 4)
        return float(np.mean(values[:quarter])), float(np.mean(values[-quarter:]))

    if not is_preference_run(rows):
        return []
    warnings = []
    held_out = series("val/chosen_loss")
    if len(held_out) > 1:
        first, last = held_out[0], held_out[-1]
    else:
        first, last = early_and_late(series("train/chosen_loss") or [0])
    if last > 1.1 * first:
        warnings.append(
            f"The chosen side has become less likely: its loss rose from {first:.2f} to {last:.2f}. The model may be "
            "moving away from both sides. Raise dpo_beta or sft_loss_scale, or lower learning_rate."
        )
    if (clipped := np.mean(series("train/clipped_share") or [0])) > 0.5:
        warnings.append(f"Most pairs ({clipped:.0%}) were clipped, and taught nothing. Raise loss_clip_threshold.")
    seen = series("train/reward_accuracy")
    unseen = series("val/reward_accuracy")
    if len(seen) >= 4 and unseen and (late := early_and_late(seen)[1]) > max(0.85, unseen[-1] + 0.2):
        warnings.append(
            f"The training pairs are being memorised: {late:.0%} of them are ranked right, but {unseen[-1]:.0%} of "
            "held-out pairs. Train for fewer epochs, or get more pairs."
        )
    return warnings


def online_warnings(rows: Log) -> dict[str, str]:
    """Signs that the reward teaches nothing, or that the model fools it, by the metric that shows each."""
    shares = [value for row in rows for name, value in row.items() if name.endswith("/no_signal_share")]
    if shares and min(shares) == 1:
        return {
            "no_signal_share": "So far, all samples of a group have had the same reward, which teaches nothing. Use a "
            "reward that tells them apart, or raise temperature or num_samples."
        }
    validations = [row for row in rows if row.get("val/reward") is not None]
    if len(validations) < 2 or validations[-1]["val/reward"] <= validations[0]["val/reward"]:
        return {}
    first, last = validations[0], validations[-1]
    remedies = {}
    if last.get("val/eval_reward", 0) < first.get("val/eval_reward", 0):
        remedies["val/eval_reward"] = "The model may be fooling its reward. Stop earlier, or add a second reward."
    if last["val/distinct"] < first["val/distinct"] - 0.1:
        remedies["val/distinct"] = "A prompt's samples are becoming the same. Stop earlier, or set repeat_penalty."
    elif last["val/variety"] < 0.75 * first["val/variety"]:
        remedies["val/variety"] = "A prompt's samples are becoming alike. Stop earlier, or lower learning_rate."
    rise = f"val/reward rose from {first['val/reward']:.3f} to {last['val/reward']:.3f}"
    return {
        name: f"{rise}, while {name} fell from {first[name]:.3f} to {last[name]:.3f}. {remedy}"
        for name, remedy in remedies.items()
    }


def sample_warnings(before: list[Sample], after: list[Sample]) -> list[str]:
    warnings = []
    old, new = (float(np.mean([len(first_stream(sample)) for sample in samples])) for samples in (before, after))
    if new > 1.3 * old + 1:
        warnings.append(
            f"Outputs have grown longer: from {old:.0f} to {new:.0f} tokens or frames. Check the pairs' length bias "
            "with prepare_memmap.py --inspect."
        )
    elif (new := _share_cut(after)) > (old := _share_cut(before)) + 0.25:
        warnings.append(
            f"Outputs have grown longer: {new:.0%} run past this report's limit, up from {old:.0%}. Check the pairs' "
            "length bias with prepare_memmap.py --inspect."
        )
    if (new := _variety(after)) < 0.75 * (old := _variety(before)):
        warnings.append(
            f"Outputs have become less varied: {new:.0%} of a prompt's three-token runs are distinct, down from "
            f"{old:.0%}. Raise dpo_beta, or stop earlier."
        )
    return warnings


def _share_cut(samples: list[Sample]) -> float:
    return sum(sample.get("is_cut", False) for sample in samples) / len(samples)


def _variety(samples: list[Sample]) -> float:
    return float(np.mean([variety([samples[i] for i in group]) for group in prompt_groups(samples)]))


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
    from . import figures  # matplotlib takes a second to import, which the first step needn't wait for

    return {"sound": figures.sound(wave, sample_rate), "image": figures.spectrogram(wave, sample_rate)}


def write_page(folder: Path, answer: Answer, warnings: list[str], sections: list[Section]) -> None:
    """A run that never moved its weights says so, in place of `answer`."""
    from . import figures  # matplotlib takes a second to import, which the first step needn't wait for

    rows = logged_rows(folder)
    answer = answer_of_no_training(rows) or answer
    title = f"{folder.resolve().name} · {max((row['iter'] for row in rows), default=0):,} steps"
    curves = Section(
        "Curves", "", figures=list(figures.curves(rows, "Preference loss" if is_preference_run(rows) else "Loss"))
    )
    stored = read_json(folder / "config.json")
    settings, given = funcy.omit(stored, ["format", "run"]), stored["run"]["given"]
    render_page(folder, title, settings, given, answer, warnings, [*sections, curves])
    for warning in warnings:
        print(f"warning: {warning}")
    print(f"{answer.headline}.")
    if answer.verdict == "can't tell" and not answer.command:
        print(answer.text)
    print(f"report: {folder / 'report.html'}", flush=True)


def render_page(
    folder: Path,
    title: str,
    settings: Mapping[str, Any],
    given: Collection[str],
    answer: Answer,
    warnings: list[str],
    sections: list[Section],
) -> None:
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(
        name=folder.resolve().name,
        title=title,
        answer=answer,
        warnings=warnings,
        sections=sections,
        given={name: value for name, value in settings.items() if name in given},
        defaults={name: value for name, value in settings.items() if name not in given},
    )
    with atomic(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")

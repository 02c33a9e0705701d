"""A report's first line. `verdict` weighs what was measured against every fault that a run's log and samples show."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ..data.samples import Sample, first_stream, prompt_groups, variety
from ..preference.comparison import MIN_PROMPTS, written_change

Log = Sequence[dict[str, Any]]  # of metrics.jsonl, where a value that isn't finite is None
_STEADIER = "Lower learning_rate, raise warmup_iters, or use --dtype=bfloat16 or float32."
_FEW_SKIPPED = 0.01  # of the steps
_OVERFIT = 0.02  # a validation loss's rise from its lowest, as a share and also as a difference
_LESS_LIKELY, _WRECKED = 1.1, 1.5  # the chosen sides' loss, over its first value. A rise of one nat wrecks it too
_OTHER_LENGTH = 1.3
_MANY_CUT = 0.2


class Answer(NamedTuple):
    verdict: str  # better, worse, doubtful, can't tell or no change
    headline: str
    text: str
    rows: Sequence[Sequence[str]] = ()  # a measure, then its cells
    command: str = ""  # that would tell more
    columns: Sequence[str] = ("Measure", "Before", "After", "Change (95% interval)")


class Fault(NamedTuple):
    headline: str  # a sentence, without its stop
    advice: str
    is_grave: bool = False  # the model is worse for it, whatever else was measured


def verdict(measured: Answer, faults: Iterable[Fault]) -> Answer:
    """Faults come first, and a run that has one is never called a success."""
    found = sorted(faults, key=lambda fault: not fault.is_grave)
    if not found:
        return measured
    lines = [fault.headline for fault in found]
    if measured.verdict in ("worse", "no change") or (measured.verdict != "can't tell" and not found[0].is_grave):
        lines.insert(0 if measured.verdict == "worse" and not found[0].is_grave else len(lines), measured.headline)
    is_worse = found[0].is_grave or measured.verdict == "worse"
    return measured._replace(verdict="worse" if is_worse else "doubtful", headline=". ".join(lines))


# What was measured.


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


def answer_of_rewards(comparisons: dict[str, dict[str, Any]], how_sampled: str) -> Answer:
    """Each judge's comparison is what `side_by_side` gives. It is better only if all of them say so."""
    verdicts = {name: comparison["verdict"] for name, comparison in comparisons.items()}
    first_name, first = next(iter(comparisons.items()))
    wins = first["win_rate"]
    text = (
        f"With the same prompt and draws, the tuned model's sample wins {wins['value']:.0%} of the time on "
        f"{first_name} ({wins['interval'][0]:.0%} to {wins['interval'][1]:.0%}), where a tie is half a win. "
        f"{how_sampled} "
    )
    if first["prompts"] == 1:
        text += "The intervals speak for this one prompt only."
    elif first["prompts"] < MIN_PROMPTS:
        text += f"It takes {MIN_PROMPTS} prompts to tell a change from chance, so hold out more."
    elif "can't tell" in verdicts.values():
        text += "A change's interval, which resamples prompts, includes zero."
    else:
        text += "The intervals resample prompts."
    rows = []
    for measure, comparison in comparisons.items():
        for name, part in ({measure: comparison} | comparison.get("rewards", {})).items():
            means = [f"{part['baseline_mean_reward']:.3f}", f"{part['mean_reward']:.3f}"]
            rows.append([name, *means, written_change(part["difference"], ".3f")])
    worst_first = sorted(verdicts, key=lambda name: ("worse", "can't tell", "better").index(verdicts[name]))
    headline = ". ".join(f"{verdicts[name].capitalize()} on {name}" for name in worst_first)
    return Answer(verdicts[worst_first[0]], headline, text, rows)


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


# Faults.


def faults_of_log(rows: Log, dtype: str = "float32") -> list[Fault]:
    faults = [*_skipped_steps(rows, dtype)]
    if any(fault.is_grave for fault in faults):  # which would explain all the others
        return faults
    if any("train/length" in row for row in rows):
        return [*faults, *online_faults(rows).values()]
    return [*faults, *_rising_loss(rows), *(_preference_faults(rows) if is_preference_run(rows) else ())]


def _skipped_steps(rows: Log, dtype: str) -> Iterator[Fault]:
    """Every step that isn't finite is logged. In float16 a gradient overflows whenever its scale is tried higher."""
    watched = ["train/loss", "val/loss", *(["grad_norm"] if dtype != "float16" else [])]
    steps = [row["iter"] for row in rows if any(row.get(name, 0) is None for name in watched)]
    if not steps:
        return
    last = rows[-1]["iter"]
    advice = f"The loss or its gradient wasn't finite at {len(steps):,} of the steps, which were skipped. {_STEADIER}"
    if len(steps) > _FEW_SKIPPED * last or steps[-1] >= last - 1:
        yield Fault(f"Diverged at step {steps[0]:,}", advice, is_grave=True)
    else:
        yield Fault(f"Nearly diverged at step {steps[0]:,}", advice)


def _rising_loss(rows: Log) -> Iterator[Fault]:
    early, late = _early_and_late(_series(rows, "train/loss"))
    losses = {row["iter"]: row["val/loss"] for row in rows if row.get("val/loss") is not None}
    if len(losses) < 2:
        if late > 2 * early > 0:
            yield Fault(f"Diverged: the training loss rose from {early:.2f} to {late:.2f}", _STEADIER, is_grave=True)
        return
    turn, last = min(losses, key=losses.__getitem__), losses[max(losses)]
    if last - losses[turn] <= _OVERFIT * max(1, losses[turn]):
        return
    rise = f"the validation loss rose from {losses[turn]:.2f} to {last:.2f}"
    if late > 1.25 * early > 0:
        yield Fault(f"Diverged after step {turn:,}: {rise}", _STEADIER, is_grave=True)
    elif turn == 0:
        advice = "No measured step beat the starting model. Lower learning_rate, train less, or get more data."
        yield Fault(f"Worse: {rise}", advice, is_grave=True)
    else:
        advice = f"From there, {rise}. best/ holds the model from before that. Train for less time, or get more data."
        yield Fault(f"Overfit after step {turn:,}: use best/", advice)


def _preference_faults(rows: Log) -> Iterator[Fault]:
    held_out = _series(rows, "val/chosen_loss")
    first, last = (held_out[0], held_out[-1]) if held_out[1:] else _early_and_late(_series(rows, "train/chosen_loss"))
    rise = f"loss rose from {first:.2f} to {last:.2f}"
    remedy = "The model is moving away from both sides. Raise dpo_beta or sft_loss_scale, or lower learning_rate."
    if last > min(_WRECKED * first, first + 1):
        yield Fault(f"Worse: the chosen sides' {rise}", remedy, is_grave=True)
    elif last > _LESS_LIKELY * first:
        yield Fault("The chosen sides have become less likely", f"Their {rise}. {remedy}")
    if (clipped := fmean(_series(rows, "train/clipped_share") or [0])) > 0.5:
        yield Fault(f"Most pairs ({clipped:.0%}) were clipped", "They taught nothing. Raise loss_clip_threshold.")
    seen, unseen = _series(rows, "train/reward_accuracy"), _series(rows, "val/reward_accuracy")
    if len(seen) >= 4 and unseen and (late := _early_and_late(seen)[1]) > max(0.85, unseen[-1] + 0.2):
        yield Fault(
            "The training pairs are being memorised",
            f"{late:.0%} of them are ranked right, but {unseen[-1]:.0%} of held-out pairs. Train for fewer epochs, or "
            "get more pairs.",
        )


def online_faults(rows: Log) -> dict[str, Fault]:
    """Signs that the reward teaches nothing, or that the model fools it, by the metric that shows each."""
    shares = [value for row in rows for name, value in row.items() if name.endswith("/no_signal_share")]
    if shares and set(shares) == {1}:
        advice = "That teaches nothing. Use a reward that tells them apart, or raise temperature or num_samples."
        return {"no_signal_share": Fault("So far, all samples of a group have had the same reward", advice)}
    validations = [row for row in rows if row.get("val/reward") is not None]
    if len(validations) < 2 or validations[-1]["val/reward"] <= validations[0]["val/reward"]:
        return {}
    first, last = validations[0], validations[-1]
    parts = (name for name in first if name.startswith("val/reward/") and last[name] < first[name])
    found = {name: (f"{name.split('/', 2)[2]} fell", "Give it more weight.") for name in parts}
    if last.get("val/eval_reward", 0) < first.get("val/eval_reward", 0):
        advice = "The model may be fooling its reward. Stop earlier, or add a second reward."
        found["val/eval_reward"] = ("eval_reward fell", advice)
    if last["val/distinct"] < first["val/distinct"] - 0.1:
        found["val/distinct"] = ("A prompt's samples are becoming the same", "Stop earlier, or set repeat_penalty.")
    elif last["val/variety"] < 0.75 * first["val/variety"]:
        found["val/variety"] = ("A prompt's samples are becoming alike", "Stop earlier, or lower learning_rate.")
    rise = f"val/reward rose from {first['val/reward']:.3f} to {last['val/reward']:.3f}"
    return {
        name: Fault(headline, f"{rise}, while {name} fell from {first[name]:.3f} to {last[name]:.3f}. {advice}")
        for name, (headline, advice) in found.items()
    }


def faults_of_samples(before: list[Sample], after: list[Sample], is_online: bool) -> Iterator[Fault]:
    """An online run's samples have its own limit on length. Other runs' have the report's, which may be too low."""
    cause = "The reward may favour that." if is_online else "Check the length bias with prepare_memmap.py --inspect."
    old, new = (fmean(len(first_stream(sample)) for sample in samples) for samples in (before, after))
    if max(old, new) > _OTHER_LENGTH * min(old, new) + 1:
        change = f"{abs(new / old - 1):.0%} {'longer' if new > old else 'shorter'}"
        yield Fault(f"Samples are {change}", f"They went from {old:.0f} to {new:.0f} tokens or frames. {cause}")
    old, new = (fmean(sample.get("is_cut", False) for sample in samples) for samples in (before, after))
    if new > _MANY_CUT + (0 if is_online else old):
        remedy = "Raise max_new_tokens, or set cut_penalty." if is_online else cause
        yield Fault(f"{new:.0%} of samples are cut off", f"Before tuning, {old:.0%} reached the limit. {remedy}")
    old, new = _variety(before), _variety(after)
    if new < 0.75 * old and not is_online:  # whose log shows it
        advice = f"{new:.0%} of a prompt's three-token runs are distinct, down from {old:.0%}. Stop earlier."
        is_collapse = new < 0.5 * old
        yield Fault("Worse: samples have collapsed" if is_collapse else "Samples are less varied", advice, is_collapse)


def faults_of_rewards(comparison: dict[str, Any]) -> Iterator[Fault]:
    """The parts of a sum that it hides."""
    for name, part in comparison.get("rewards", {}).items():
        if part["verdict"] == "worse" and comparison["verdict"] != "worse":
            change = f"from {part['baseline_mean_reward']:.3f} to {part['mean_reward']:.3f}"
            yield Fault(f"{name} fell", f"On new samples, it went {change}. Give it more weight.")


def _series(rows: Log, name: str) -> list[float]:
    return [row[name] for row in rows if row.get(name) is not None]


def _early_and_late(values: list[float]) -> tuple[float, float]:
    quarter = max(1, len(values) // 4)
    return fmean(values[:quarter] or [0]), fmean(values[-quarter:] or [0])


def _variety(samples: list[Sample]) -> float:
    return fmean(variety([samples[i] for i in group]) for group in prompt_groups(samples))

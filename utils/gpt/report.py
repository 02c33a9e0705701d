"""A GPT run's report: samples from its model and from the one that it started from, and a reward's verdict on them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch

from ..data.folder import Data
from ..data.processor import SPEECH_FORMAT_FILE
from ..data.samples import Sample, prompt_as_text
from ..errors import UserError, as_typed
from ..layouts import prompts_of_data
from ..layouts.layout import Layout, Request
from ..nn.generation import Sampling, published_for
from ..pages.report import Cell, Section, logged_rows, sound_cell, write_page
from ..pages.verdict import (
    Answer,
    Fault,
    answer_of_log,
    answer_of_rewards,
    faults_of_rewards,
    faults_of_samples,
    no_change,
)
from ..preference.comparison import side_by_side
from ..train.preloading import own_copy
from ..train.run import Run
from .loaded_model import LoadedModel

if TYPE_CHECKING:
    from ..rewards.judges import Rewards

_T = TypeVar("_T")
_Judge = Callable[[torch.device], list["Rewards"]]  # loads them
_N_PROMPTS = 8
_N_JUDGED_PROMPTS = 32  # with a reward
_N_EACH = 4  # more are sampled than shown, to measure length and variety
_N_SHOWN = 4
_BATCH_SIZE = 32
_MOST_TOKENS = 128  # on a CPU; a GPU makes four times as many
_MOST_SECONDS = 30
_BEFORE = "Before tuning"
_AFTER = "After tuning"


class Trial(NamedTuple):
    """What a report samples, and who judges it."""

    layout: Layout
    requests: Sequence[Request]
    split: str
    sampling: Sampling
    seed: int
    note: str  # on those settings
    judge: _Judge | None = None
    caveat: str = ""
    is_online: bool = False
    command: Callable[[Path, Path | None], str] = lambda folder, start: ""  # that would tell more


def trial_on_data(
    data: Data, layout: Layout, device: torch.device, is_real: bool, judge: _Judge | None = None
) -> Trial:
    requests: list[Request] = []
    for prompt in prompts_of_data(data, limit=4 * _N_JUDGED_PROMPTS) if is_real and layout.processor.tokenizer else ():
        with suppress(UserError):  # too long for the block: others will do
            requests += layout.requests([prompt], lambda note: None)
    limit = layout.n_draws(_MOST_SECONDS, _MOST_TOKENS) * (4 if device.type == "cuda" else 1)
    sampling = Sampling.of({"max_new_tokens": limit}, published_for(layout))
    split = "validation" if data.splits["val"] else "training"
    requests = requests[: _N_JUDGED_PROMPTS if judge else _N_PROMPTS]
    note = "With the default settings of sample.py"
    return Trial(layout, requests, split, sampling, 0, note, judge, command=partial(_command, data))


def judge_of(reward: list[str] | None) -> _Judge | None:
    if not reward:
        return None
    from ..rewards.judges import Rewards, parse_rewards  # which a run without a reward doesn't need

    parse_rewards(reward)
    return lambda device: [Rewards(reward, device)]


def write_report(run: Run, trial: Trial, with_before: bool = False) -> None:
    """`with_before` also samples the starting model, and the trial's judge then compares the two."""
    folder, preloaded = run.recorder.folder, run.task.preloaded
    start = own_copy(folder) or (preloaded.path if preloaded else None)
    run.ranks.on_main(partial(_write, folder, start, trial, with_before, run.ranks.device))


def _write(folder: Path, start: Path | None, trial: Trial, with_before: bool, device: torch.device) -> None:
    rows = logged_rows(folder)
    faults: list[Fault] = []
    notes = []
    paths = {_AFTER if with_before else "Sample": folder / "model"}
    if with_before and start and start.exists():
        paths = {_BEFORE: start} | paths
    elif with_before:
        cause = f"is no longer at {start}" if start else "isn't known"
        notes.append(f"The starting model {cause}, so there are no samples from before tuning.")
    try:
        columns = {name: _here_or_on_cpu(partial(_sample, path, trial), device) for name, path in paths.items()}
    except UserError as error:
        columns = {}
        faults.append(Fault("The model can't be sampled", str(error), is_grave=True))
    answer = answer_of_log(rows, trial.command(folder, start))
    if (before := columns.get(_BEFORE)) and (after := columns[_AFTER]):
        faults += faults_of_samples(before, after, trial.is_online)
        try:
            if before == after:
                answer = no_change(
                    f"With the same random draws, all {len(after)} samples are the same as before tuning."
                )
            elif trial.judge:
                answer, more = _here_or_on_cpu(partial(_compare, before, after, trial), device)
                faults += more
        except UserError as error:  # the run is done, and the rest of its report still holds
            notes.append(f"The reward couldn't judge the samples. {error} Then repeat the command with --report=again.")
    elif trial.judge:
        notes.append("The reward wasn't used, since there are no samples from before tuning to compare with.")
    if trial.judge and trial.split != "validation":
        faults.append(Fault("Nothing was held out", "The model was tuned on these prompts. Raise val_fraction."))
    shown = list(zip(*columns.values(), strict=True))[:: _N_EACH if trial.requests[1:] else 1][:_N_SHOWN]
    cells = [[{"text": prompt_as_text(row[0]["prompt"])}, *(_cell(one, trial.layout) for one in row)] for row in shown]
    note = f"{trial.note}, and the same random draws in each column." if before else f"{trial.note}."
    write_page(folder, answer, [Section("Samples", note, ["Prompt", *columns], cells)] if cells else [], faults, notes)


def _sample(path: Path, trial: Trial, device: torch.device) -> list[Sample]:
    if not trial.requests:
        return []
    n_prompts = min(len(trial.requests), _N_JUDGED_PROMPTS)
    places = np.linspace(0, len(trial.requests), n_prompts, endpoint=False).astype(int).tolist()
    n_each = _N_EACH if n_prompts > 1 else _N_JUDGED_PROMPTS if trial.judge else _N_PROMPTS  # in place of other prompts
    jobs = [(i, k) for i in places for k in range(n_each)]
    model = LoadedModel.open(path, device, "float32", layout=trial.layout)
    return model.sample(trial.requests, jobs, trial.sampling, trial.seed, _BATCH_SIZE)


def _compare(
    before: list[Sample], after: list[Sample], trial: Trial, device: torch.device
) -> tuple[Answer, list[Fault]]:
    assert trial.judge
    comparisons = {}
    for rewards in trial.judge(device):
        ours, theirs = (rewards.score(samples, codec=trial.layout.player) for samples in (after, before))
        rewards.dock_early_stops(ours + theirs)
        terms = (name if weight == 1 else f"{name}*{weight:g}" for name, weight in rewards.weights.items())
        comparisons[" + ".join(terms)] = comparison = side_by_side(ours, theirs)
    how_sampled = f"Each model made {len(after)} new samples of {comparison['prompts']} {trial.split} prompts."
    if n_cut := sum(sample["is_cut"] for sample in before + after):
        how_sampled += f" Of all these, {n_cut} reached the limit on length."
    faults = [fault for one in comparisons.values() for fault in faults_of_rewards(one)]
    return answer_of_rewards(comparisons, how_sampled + trial.caveat), faults


def _command(data: Data, folder: Path, start: Path | None) -> str:
    reward = "model:YOUR_REWARD_MODEL"
    if data.holds_recordings:
        codec = data.processor.codec
        is_speech = data.processor.speech_format or (codec and codec.is_aligned)
        reward = "pitch" if list(data.datasets) == ["melodies"] else "wer,quality" if is_speech else "YOUR_REWARD"
    baseline = [f"--baseline={start}"] if start and start.exists() else []
    prompts = "YOUR_PROMPTS.txt" if data.kind == "corpus" else data.path
    flags = [f"--checkpoint={folder}", *baseline, f"--prompts={prompts}", "--num_samples=4", f"--reward={reward}"]
    if baseline and data.holds_recordings and not data.streams["semantic_n_codebooks"]:  # which the baseline may lack
        flags.append(f"--speech_format={data.path / SPEECH_FORMAT_FILE}")
    return as_typed("evaluate.py", *flags)


def _here_or_on_cpu(work: Callable[[torch.device], _T], device: torch.device) -> _T:
    """The run still holds its weights and its optimizer, and a sharded model may not fit on one GPU at all."""
    try:
        return work(device)
    except torch.OutOfMemoryError:
        print(f"note: the report's models don't fit on {device}, so they run on the CPU", flush=True)
    return work(torch.device("cpu"))


def _cell(sample: Sample, layout: Layout) -> Cell:
    if not layout.player:
        return {"text": sample.get("text", f"{len(sample.get('codes', ()))} frames of codes")}
    from ..audio.clips import with_audio  # which a job on text doesn't need

    (played,) = with_audio([sample], layout.player)
    return sound_cell(played["audio"], played["sample_rate"])

"""A GPT run's report: samples from its model and from the one that it started from, and a reward's verdict on them."""

import shlex
from collections.abc import Callable
from pathlib import Path

from configurator import Config

import funcy
import numpy as np
import torch

from model import GPTConfig
from utils.audio.codec import Codec
from utils.data.folder import Data
from utils.data.speech_format import SPEECH_FORMAT_FILE
from utils.errors import UserError
from utils.gpt.loaded_model import LoadedModel
from utils.gpt.prompter import with_audio
from utils.gpt.rollouts import RolloutMaker
from utils.gpt.storage import open_model
from utils.gpt.task import Inputs
from utils.nn.sampling import Sampling
from utils.pages.answers import Answer, answer_of_log, answer_of_rewards, is_preference_run, no_change
from utils.pages.report import Cell, Section, logged_rows, write_page
from utils.pages.warnings import online_warnings, sample_warnings, training_warnings
from utils.prepare.prompts import prompts_of_data
from utils.rewards.comparison import side_by_side
from utils.rewards.judges import Rewards
from utils.rewards.samples import Sample
from utils.train.ranks import Ranks

_N_PROMPTS = 8
_N_JUDGED_PROMPTS = 32  # with a reward
_N_EACH = 4  # more are sampled than shown, to measure length and variety
_N_SHOWN = 4
_BATCH_SIZE = 32
_MOST_TOKENS = 128  # on a CPU; a GPU makes four times as many
_MOST_SECONDS = 30
_BEFORE = "Before tuning"
_AFTER = "After tuning"


def write_report(
    folder: Path,
    ranks: Ranks,
    inputs: Inputs,
    settings: Config,
    *,
    with_samples: bool = True,
    with_before: bool = False,
    reward: list[str] | None = None,
) -> None:
    """`settings` are only listed. `with_before` also samples the starting model, and `reward` then judges both."""
    start = inputs.preloaded_from
    codec = inputs.data.processor.player(len(inputs.layout.audio_streams))

    def write() -> None:
        rows = logged_rows(folder)
        warnings = training_warnings(rows) if is_preference_run(rows) else []
        paths = {_AFTER if with_before else "Sample": folder / "model"}
        note = "With the default settings of sample.py."
        if with_before and start and start.exists():
            paths = {_BEFORE: start} | paths
            note = "With the default settings of sample.py, and the same random draws in each column."
        elif with_before:
            cause = f"is no longer at {start}" if start else "isn't known"
            warnings.append(f"The starting model {cause}, so there are no samples from before tuning.")
        n_prompts = _N_JUDGED_PROMPTS if reward and _BEFORE in paths else _N_PROMPTS
        config = open_model(folder / "model").config  # whose lengths hold for both, so that they get the same prompts
        columns = {
            name: _sample(path, config, inputs.data, n_prompts, ranks.device)
            for name, path in paths.items()
            if with_samples
        }
        answer = answer_of_log(rows, _command(folder, start, inputs.data, is_audio=inputs.data.holds_recordings))
        if columns.get(_BEFORE) and columns[_AFTER]:
            warnings += sample_warnings(columns[_BEFORE], columns[_AFTER])
            try:
                answer = _compare(columns[_BEFORE], columns[_AFTER], reward, inputs.data, codec, ranks.device) or answer
            except UserError as error:  # the run is done, and the rest of its report still holds
                warnings.append(f"The reward couldn't judge the samples. {error}")
        elif reward:
            warnings.append("The reward wasn't used, since there are no samples from before tuning to compare with.")
        write_page(folder, settings, settings.given, answer, warnings, _sections(columns, note, codec))

    ranks.on_main(write)


def write_online_report(folder: Path, maker: RolloutMaker, start: Path, settings: Config) -> None:
    """With the run's own sampling settings, and draws that it hasn't seen. `eval_reward` judges, if there is one."""
    ranks, prompter = maker.model.ranks, maker.prompter
    asked = maker.sets["val"] or maker.sets["train"]
    n_prompts = min(len(asked), _N_JUDGED_PROMPTS)
    places = np.linspace(0, len(asked), n_prompts, endpoint=False).astype(int).tolist()
    jobs = [(i, k) for i in places for k in range(_N_EACH if n_prompts > 1 else _N_JUDGED_PROMPTS)]

    def sample_on(place: torch.device) -> list[list[Sample]]:
        paths = (start, folder / "model")
        models = (LoadedModel(path, place, "float32", prompter.processor, config=prompter.config) for path in paths)
        return [
            m.sample(asked.prompts, asked.requests, jobs, maker.sampling, maker.seed + 1, _BATCH_SIZE) for m in models
        ]

    def write() -> None:
        before, after = _here_or_on_cpu(sample_on, ranks.device)
        rewards = maker.eval_rewards or maker.rewards
        comparison = side_by_side(*(rewards.score(with_audio(samples, prompter.codec)) for samples in (after, before)))
        how_sampled = f"Each model made {len(after)} new samples of {comparison['prompts']} {asked.split} prompts."
        if not maker.eval_rewards:
            how_sampled += (
                " The model was tuned for this reward and may have fooled it: eval_reward adds another judge."
            )
        answer = answer_of_rewards(comparison, " + ".join(rewards.weights), how_sampled)
        warnings = list(online_warnings(logged_rows(folder)).values())
        note = "With the run's sampling settings, and the same random draws in each column."
        sections = _sections({_BEFORE: before, _AFTER: after}, note, prompter.codec)
        write_page(folder, settings, settings.given, answer, warnings, sections)

    ranks.on_main(write)


def _compare(
    before: list[Sample],
    after: list[Sample],
    reward: list[str] | None,
    data: Data,
    codec: Codec | None,
    device: torch.device,
) -> Answer | None:
    if before == after:
        return no_change(f"With the same random draws, all {len(after)} samples are the same as before tuning.")
    if not reward:
        return None

    def scored_on(place: torch.device) -> list[list[Sample]]:
        rewards = Rewards(reward, place)
        return [rewards.score(with_audio(samples, codec)) for samples in (after, before)]

    comparison = side_by_side(*_here_or_on_cpu(scored_on, device))
    split = "validation" if data.splits["val"] else "training"
    how_sampled = f"Each model made {len(after)} samples of {comparison['prompts']} prompts from the {split} rows."
    if n_cut := sum(sample["is_cut"] for sample in before + after):
        how_sampled += f" Of all these, {n_cut} reached the limit on length."
    return answer_of_rewards(comparison, " + ".join(reward), how_sampled)


def _command(folder: Path, start: Path | None, data: Data, is_audio: bool) -> str:
    reward = "model:YOUR_REWARD_MODEL"
    if is_audio:
        reward = "pitch" if list(data.datasets) == ["melodies"] else "wer,quality"
    baseline = [f"--baseline={start}"] if start and start.exists() else []
    prompts = "YOUR_PROMPTS.txt" if data.kind == "corpus" else data.path
    flags = [f"--checkpoint={folder}", *baseline, f"--prompts={prompts}", "--num_samples=4", f"--reward={reward}"]
    if baseline and data.processor.flattened:  # which the baseline may lack
        flags.append(f"--speech_format={data.path / SPEECH_FORMAT_FILE}")
    return shlex.join(["python", "evaluate.py", *flags])


def _sample(path: Path, config: GPTConfig, data: Data, n_prompts: int, device: torch.device) -> list[Sample]:
    def sample_on(place: torch.device) -> list[list[Sample]]:
        model = LoadedModel(path, place, "float32", data.processor, config=config)
        prompts, requests = [], []
        for prompt in prompts_of_data(data, limit=4 * n_prompts):
            try:
                requests.append(model.request(prompt))
                prompts.append(prompt)
            except UserError:  # too long for the block: others will do
                continue
        n_each = _N_EACH if len(prompts) > 1 else n_prompts  # a lone prompt's samples stand in for other prompts
        jobs = [(i, k) for i in range(min(n_prompts, len(prompts))) for k in range(n_each)]
        limit = _limit(model, data) * (4 if device.type == "cuda" else 1)
        sampling = Sampling.of({"max_new_tokens": limit}, model.published_sampling)
        return [model.sample(prompts, requests, jobs, sampling, seed=0, batch_size=_BATCH_SIZE)]

    return funcy.lcat(_here_or_on_cpu(sample_on, device))


def _limit(model: LoadedModel, data: Data) -> int:
    """An audio model's own t_audio follows its data, and often ends a sample sooner."""
    if not data.holds_recordings:
        return _MOST_TOKENS
    speech = model.processor.flattened
    return round(_MOST_SECONDS * (data.frame_rate or 25)) * (len(speech.streams) if speech else 1)


def _here_or_on_cpu(work: Callable[[torch.device], list[list[Sample]]], device: torch.device) -> list[list[Sample]]:
    """The run still holds its weights and its optimizer, and a sharded model may not fit on one GPU at all."""
    try:
        return work(device)
    except torch.OutOfMemoryError:
        print(f"note: the report's models don't fit on {device}, so they run on the CPU", flush=True)
    return work(torch.device("cpu"))


def _sections(columns: dict[str, list[Sample]], note: str, codec: Codec | None) -> list[Section]:
    is_one_prompt = len({str(sample["prompt"]) for samples in columns.values() for sample in samples}) == 1
    shown = list(zip(*columns.values(), strict=False))[:: 1 if is_one_prompt else _N_EACH][:_N_SHOWN]
    rows = [[{"text": samples[0]["prompt"]}, *map(_cell, with_audio(samples, codec))] for samples in shown]
    return [Section("Samples", note, ["Prompt", *columns], rows)] if rows else []


def _cell(sample: Sample) -> Cell:
    from utils.pages import figures  # matplotlib takes a second to import, which the first step needn't wait for

    if "audio" not in sample:
        return {"text": sample.get("text", f"{len(sample.get('codes', ()))} frames of codes")}
    clip = (sample["audio"], sample["sample_rate"])
    return {"sound": figures.sound(*clip), "image": figures.spectrogram(*clip)}

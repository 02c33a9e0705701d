"""Measure a model: its loss on a data folder, its ranking of candidates, or its samples beside another model's.

$ python evaluate.py --checkpoint=out/pretrain --data_dir=data/demo
$ python evaluate.py --checkpoint=out/shakespeare --eval_tasks=contexts.jsonl
$ python evaluate.py --checkpoint=out/dpo_ipo_beta5.0 --baseline=out/pretrain --prompts=data/demo/pairs --reward=pitch
$ python evaluate.py --checkpoint=out/tuned --baseline=out/speech --prompts=val.csv --reward=wer,cer,speaker,quality
$ python evaluate.py --checkpoint=out/decision --data_dir=rows.csv --out_dir=out/predictions
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from configurator import Count, NonNegative, Portion, Positive, Verbatim, Whole, configure

import funcy

from utils.data.contexts import Context
from utils.data.folder import hash_shards, open_data
from utils.data.lengths import Needs
from utils.data.misfits import without_misfits
from utils.data.selection import examples_of
from utils.decision.decider import Scorer
from utils.decision.evaluation import evaluate_tables
from utils.decision.questions import FIELDS, find_tables
from utils.errors import UserError, exit_on_user_error
from utils.files import is_ours, read_json, refuse_to_replace, sole_writer, write_json, write_jsonl
from utils.gpt.architecture import fitted_to_rows, settle_architecture
from utils.gpt.evaluation import data_measures, reranking_measures
from utils.gpt.ground_truth import ground_truth, with_recordings
from utils.gpt.loaded_model import LoadedModel
from utils.gpt.prompter import in_rounds
from utils.gpt.sampling_settings import *
from utils.nn.families import require_family
from utils.nn.model_files import find_model
from utils.nn.sampling import Sampling
from utils.prepare.fields import renames_of
from utils.prepare.prompts import SPEAKER_SETTINGS, read_prompts, with_fields
from utils.progress_bar import progress_bar
from utils.rewards.comparison import mean_rewards, side_by_side
from utils.rewards.judges import Rewards, unread_settings
from utils.rewards.samples import FORMAT, Sample, discard_samples
from utils.rewards.settings import *
from utils.rewards.table import as_markdown, speech_table
from utils.train.hardware import tune
from utils.train.parallel import compiles, pick_dtype
from utils.train.ranks import Ranks, join_ranks

# models and output
checkpoint: str = "out/pretrain"  # a run, model folder, .pt file or hub id
baseline: str | None = None  # another: for win rate under a reward, and for reward accuracy on pairs
out_dir: str | None = None  # gets evaluation.json, and samples or predictions; None: only print
# loss
data_dir: str | None = None  # a data folder; or for a decision model, a file of rows
split: Literal["val", "train"] = "val"  # all of it is read
block_size: Count | None = None  # positions in a row; None: the model's, or more if the data needs it
semantic_codebook_weight: Positive = 4.0  # of the semantic streams, against the coarse ones
last_codebook_weight: NonNegative = 0.5  # weights fall from 1 to this within each group
# reranking
eval_tasks: list[str] | None = None  # files of rows with context, candidates and answer
logp_reduction: Literal["mean", "sum"] = "sum"  # a candidate's log-probability, over its tokens
# samples, for a reward
prompt: Verbatim | None = None  # one prompt
prompts: str | None = None  # or a file of them: one a line, or rows with a prompt field; or a data folder
chat: bool | None = None  # put each plain prompt into the chat template; None: if the model has one
num_samples: Count = 1  # for each prompt
max_new_tokens: Count | None = None  # or frames; None: until the model ends, or its block is full
temperature: NonNegative | None = None  # 0 is greedy; None: the model's published one, or 1
coarse_temperature: NonNegative | None = None  # of the coarse streams; None: temperature, or 0 without hears_itself
top_k: Whole | None = None  # draw from only so many of the likeliest ids; 0: all; None: as published, or all
top_p: Portion | None = None  # and of those, from the fewest that hold this much probability; None: as published, or 1
repetition_penalty: Positive | None = None  # above 1, ids that came before are less likely; None: as published, or 1
guidance_scale: NonNegative = 1.0  # above 1, steer away from the empty prompt; train with text_dropout for this
seed: Whole = 1337  # of the draws
# a decision model's rows
columns: dict[str, str] | None = None  # for other field names: state=THEIR_NAME,label=THEIR_NAME
encoding: str | None = None  # None: UTF-8

config = configure(globals())
_FOR_SAMPLES = [
    "prompt",
    "prompts",
    "chat",
    "cut_prompts",
    "by_sentence",
    "decoder",
    *Context._fields,
    "num_samples",
    "seed",
    "compile",
]
_FOR_SAMPLES += [*vars(Sampling()), *SPEAKER_SETTINGS]
_SAMPLE_FOLDERS = ["checkpoint", "baseline", "real_recordings", "codec_round_trips"]
_OUTPUTS = ["evaluation.json", "predictions.jsonl", *_SAMPLE_FOLDERS]


@exit_on_user_error()
def main() -> None:
    _check_settings()
    with (
        join_ranks(device, master_addr, master_port, join_timeout_seconds) as ranks,
        sole_writer(Path(out_dir or ""), active=bool(out_dir) and ranks.is_main),
    ):
        names = {"checkpoint": checkpoint} | ({"baseline": baseline} if baseline else {})
        paths = [ranks.on_each_node(partial(find_model, name, setting)) for setting, name in names.items()]
        if require_family(paths[0], "gpt", "decision") == "decision":
            return _on_questions(paths[0], ranks)
        config.refuse(["columns", "encoding"], f"{paths[0]} is no decision model")
        precision = pick_dtype(dtype, ranks.device)
        models = [
            LoadedModel(
                path,
                ranks.device,
                precision,
                compile=compiles(compile, ranks),
                speech_format=speech_format,
                decoder=decoder,
            )
            for path in paths
        ]
        if len({model.processor.flattened is None for model in models}) > 1:
            raise UserError("Only one of the two models has a speech_format stored. Give it as --speech_format.")
        if not models[0].processor.speech_format:
            config.refuse(SPEAKER_SETTINGS, f"{paths[0]} is no CSM, and has no speech_format")
        results: dict[str, Any] = dict(names)
        if out_dir:
            ranks.on_main(partial(_start_afresh, Path(out_dir)))
        if data_dir:
            results["data"] = _on_data(Path(data_dir), models, ranks)
        for task in eval_tasks or []:
            results[task] = reranking_measures(models[0], Path(task), logp_reduction, batch_size, ranks)
        table = ""
        if reward:
            with tempfile.TemporaryDirectory() as scratch:
                figures, table = _on_samples(dict(zip(names, models, strict=True)), Path(out_dir or scratch), ranks)
            results |= figures
        ranks.say(json.dumps(results, indent=2))
        if table and ranks.is_main:
            print(table, file=sys.stderr)  # so that the output stays JSON
        if out_dir and ranks.is_main:
            write_json(Path(out_dir) / "evaluation.json", {"format": 1, **results})


def _start_afresh(folder: Path) -> None:
    for place in (folder / name for name in _SAMPLE_FOLDERS if (folder / name).is_dir()):
        discard_samples(place)
        (place / "config.json").unlink(missing_ok=True)
        with suppress(OSError):  # the user has put something there
            place.rmdir()
    write_json(folder / "evaluation.json", {"format": 1})  # the folder is ours, even if this job dies


def _on_questions(path: Path, ranks: Ranks) -> None:
    unread = ["baseline", "split", "block_size", "semantic_codebook_weight", "last_codebook_weight", "batch_size"]
    config.refuse([*unread, "eval_tasks", "reward", "speech_format"], f"{path} is a decision model")
    scorer = Scorer(str(path), ranks.device, pick_dtype(dtype, ranks.device))
    tables = find_tables(config.data_dir)
    out = Path(out_dir) / "predictions.jsonl" if out_dir else None
    results = evaluate_tables(scorer, scorer.reader(renames_of(columns, FIELDS), encoding), tables, out, ranks)
    if out or results["labelled_rows"]:
        ranks.say(json.dumps(results, indent=2))
    if out and ranks.is_main:
        write_json(out.with_name("evaluation.json"), {"format": 1, "checkpoint": checkpoint, **results})


def _on_data(path: Path, models: list[LoadedModel], ranks: Ranks) -> dict[str, Any]:
    data = open_data(path, ranks.on_main(lambda: hash_shards(path)))
    lengths, needs, is_corpus = {"block_size": block_size}, Needs.of(data), data.kind == "corpus"
    layouts = [
        settle_architecture(lengths, config.given, data.streams, needs, m.config, True, is_corpus) for m in models
    ]
    for model, layout in zip(models, layouts, strict=True):
        if model.config.input_streams != layout.input_streams:
            raise UserError(f"{model.path} is a text model, and {path} holds recordings. Choose other data.")
        data.processor.require_same(model.processor, path, model.path)
        if fitted_to_rows(layout, data, is_new=False) != layout:
            raise UserError(f"The rows of {path} aren't laid out for {model.path}. Prepare them with --like.")
    if (
        len(
            {
                (
                    layout.block_size,
                    layout.hears_itself,
                    len(layout.depth_streams),
                    *layout.scored_streams,
                    *layout.delays,
                )
                for layout in layouts
            }
        )
        > 1
    ):
        raise UserError("The two models lay rows out differently, so their losses can't be compared. Set block_size.")
    layout = replace(layouts[0], use_text_loss=layouts[0].use_text_loss and data.kind != "pairs")
    weights = layout.stream_weights(semantic_codebook_weight, last_codebook_weight)
    every = examples_of(data, split, layout, paired=data.kind == "pairs")
    examples = without_misfits(every.scorable(), data, "cut" if block_size else "leave_out")[0]
    if not len(examples):
        raise UserError(f"{data.path} has no {split} rows that fit. Choose the other split, or raise block_size.")
    left_out = {"left_out_as_too_long": len(every) - len(examples)} if len(examples) < len(every) else {}
    return data_measures(models, data, examples, weights, batch_size, ranks) | left_out


def _on_samples(models: dict[str, LoadedModel], folder: Path, ranks: Ranks) -> tuple[dict[str, Any], str]:
    """The figures, and for speech their table."""
    listed = with_fields(read_prompts(prompt, prompts, chat, Context.of(config, Path())), config)
    sampling = Sampling.of(config, models["checkpoint"].published_sampling)  # for both, so that only weights differ
    tune(ranks.device, "float32")
    rewards = Rewards(reward, ranks.device, asr_choices, whisper_seconds, language, max_silence_seconds)
    if rewards.speech_columns:
        listed = with_recordings(listed, Path(prompts or ""))

    def judge(name: str, model: LoadedModel, make: Callable[[Any], Iterable[Sample]], jobs: list[Any]) -> list[Sample]:
        place = folder / name.replace(" ", "_")

        def score(batch: list[Any]) -> list[Sample]:
            clips = list(make(batch))
            return rewards.score(clips if "file_name" in clips[0] else model.write_audio(clips, place), place)

        place.mkdir(parents=True, exist_ok=True)
        scored = []
        for batches in progress_bar(in_rounds(jobs, batch_size, ranks.size), name, "rounds", disable=not ranks.is_main):
            scored += funcy.lcat(ranks.map(score, batches))
        ranks.on_main(lambda: write_jsonl(place / "samples.jsonl", scored))
        ranks.on_main(
            lambda: write_json(
                place / "config.json", {"format": FORMAT, "speech_format": speech_format, **model.source}
            )
        )
        return scored

    clips = {}
    jobs = [(i, k) for i in range(len(listed)) for k in range(num_samples)]
    for name, model in models.items():
        requests = model.requests(listed, partial(ranks.say, file=sys.stderr), cut_prompts, by_sentence)
        sample = partial(model.sample, listed, requests, sampling=sampling, seed=seed, batch_size=batch_size)
        clips[name] = judge(name, model, sample, jobs)
    results = {"side_by_side": side_by_side(*clips.values()) if baseline else mean_rewards(clips["checkpoint"])}
    if not rewards.speech_columns:
        return results, ""
    model = models["checkpoint"]
    n_streams = len(model.config.audio_streams)
    for name, clip_of in ground_truth(
        listed, Path(prompts or ""), model.processor.player(n_streams), n_streams
    ).items():
        clips[name] = judge(name, model, partial(map, clip_of), list(range(len(listed))))
    table = speech_table(clips, rewards.speech_columns)
    return results | {"speech": table}, as_markdown(table, rewards.speech_columns)


def _check_settings() -> None:
    if not (data_dir or eval_tasks or reward):
        raise UserError("Say what to measure: --data_dir, --eval_tasks, or --reward with --prompts.")
    config.refuse(unread_settings(reward), "no reward that is named reads it")
    if not reward:
        config.refuse(_FOR_SAMPLES, "no reward is given")
    if not (reward or data_dir):
        config.refuse(["baseline"], "no reward is given")
    if not data_dir:
        config.refuse(
            ["split", "block_size", "semantic_codebook_weight", "last_codebook_weight"], "no data_dir is given"
        )
    if not eval_tasks:
        config.refuse(["logp_reduction"], "no eval_tasks are given; pairs are measured both ways")
    if out_dir:
        folder = Path(out_dir)
        if is_ours(folder / "evaluation.json"):
            read_json(folder / "evaluation.json", 1)  # which refuses a later format
        else:
            refuse_to_replace(folder / name for name in _OUTPUTS)
        folder.mkdir(parents=True, exist_ok=True)


if __name__ == "__main__":
    main()

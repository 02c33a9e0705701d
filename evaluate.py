"""Measure a model: its loss on a data folder, its ranking of candidates, or its samples beside another model's.

$ python evaluate.py --checkpoint=out/pretrain --data_dir=data/demo
$ python evaluate.py --checkpoint=out/shakespeare --eval_tasks=contexts.jsonl
$ python evaluate.py --checkpoint=out/demo/tuned --baseline=out/pretrain --prompts=data/demo/pairs --reward=pitch
$ python evaluate.py --checkpoint=out/tuned --baseline=out/speech --prompts=val.csv --reward=wer,cer,speaker,quality
$ python evaluate.py --checkpoint=out/decision --data_dir=rows.csv --out_dir=out/predictions
"""

import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from configurator import Count, NonNegative, Positive, configure

import funcy

from utils.data.contexts import Context
from utils.data.folder import hash_shards, is_data_folder, open_data
from utils.data.lengths import Needs
from utils.data.samples import Job, Sample, discard_samples
from utils.data.selection import by_data_set, examples_of, without_misfits
from utils.decision.decider import Scorer, evaluate_tables
from utils.decision.questions import FIELDS, find_tables
from utils.errors import UserError, exit_on_user_error
from utils.files import is_ours, read_json, refuse_to_replace, sole_writer, write_json
from utils.gpt.architecture import fitted_to_rows, settle_architecture
from utils.gpt.evaluation import data_measures, judged_samples, pair_margins, reranking_benchmark, reranking_measures
from utils.gpt.loaded_model import LoadedModel
from utils.gpt.sampling_settings import *
from utils.layouts import layout_of
from utils.layouts.layout import SPEAKER_SETTINGS
from utils.model_files import find_model, require_family
from utils.nn.generation import Sampling
from utils.pages.margins import MARGIN_FILES, write_margins
from utils.preference.comparison import as_markdown, mean_rewards, side_by_side, speech_table, table_lines
from utils.prepare.prompts import ground_truth, read_prompts, with_recordings, with_settings
from utils.prepare.records import renames_of
from utils.rewards.judges import Rewards, unread_settings
from utils.rewards.settings import *
from utils.train.compiling import compiles
from utils.train.hardware import pick_dtype, tune
from utils.train.ranks import Ranks, join_ranks

# models and output
checkpoint: str = "out/pretrain"  # a run, model folder, .pt file or hub id
baseline: str | None = None  # another: for win rate under a reward, and for reward accuracy on pairs
out_dir: str | None = None  # gets evaluation.json, and samples, margins or predictions; None: only print
# loss
data_dir: str | None = None  # a data folder; or for a decision model, a file of rows
split: Literal["val", "train"] = "val"  # all of it is read
block_size: Count | None = None  # positions in a row; None: the model's, or more if the data needs it
semantic_codebook_weight: Positive = 4.0  # of the semantic streams, against the coarse ones
last_codebook_weight: NonNegative = 0.5  # weights fall from 1 to this within each group
# reranking
eval_tasks: list[str] | None = None  # files of rows with context, candidates and answer
logp_reduction: Literal["mean", "sum"] = "sum"  # a candidate's log-probability, over its tokens
# a decision model's rows
columns: dict[str, str] | None = None  # for other field names: state=THEIR_NAME,label=THEIR_NAME
encoding: str | None = None  # None: UTF-8

config = configure(globals())
_FOR_SAMPLES = ["prompt", "prompts", "chat", "cut_prompts", "by_sentence", "decoder", "num_samples", "seed", "compile"]
_FOR_SAMPLES += [*Context._fields, *vars(Sampling()), *SPEAKER_SETTINGS, "tags", "lyrics"]
_SAMPLE_FOLDERS = ["checkpoint", "baseline", "real_recordings", "codec_round_trips"]
_OUTPUTS = ["evaluation.json", "predictions.jsonl", *_SAMPLE_FOLDERS]


@exit_on_user_error()
def main() -> None:
    _check_settings()
    with (
        config.call(join_ranks) as ranks,
        sole_writer(Path(out_dir or ""), active=bool(out_dir) and ranks.is_main),
    ):
        names = {"checkpoint": checkpoint} | ({"baseline": baseline} if baseline else {})
        paths = [ranks.on_each_node(partial(find_model, name, setting)) for setting, name in names.items()]
        if require_family(paths[0], "gpt", "decision") == "decision":
            return _on_questions(paths[0], ranks)
        config.refuse(["columns", "encoding"], f"{paths[0]} is no decision model")
        precision, is_compiled = pick_dtype(dtype, ranks.device), compiles(compile, ranks)
        models = [config.call(LoadedModel.open, path, ranks.device, precision, is_compiled) for path in paths]
        if len({model.layout.holds_recordings for model in models}) > 1:
            raise UserError("Only one of the two models makes sound. If the other is flattened, add --speech_format.")
        for model in models:
            model.layout.refuse(config)
        results: dict[str, Any] = dict(names)
        if out_dir:
            ranks.on_main(partial(_start_afresh, Path(out_dir)))
        if data_dir:
            results["data"] = _on_data(Path(data_dir), models, ranks)
        for task in eval_tasks or []:
            benchmark = reranking_benchmark(Path(task), models[0].layout, logp_reduction, batch_size)
            results[task] = reranking_measures(models[0].losses, benchmark, ranks)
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
    unread += ["dtype"] * (dtype == "int8")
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
    data, layouts = open_data(path, ranks.on_main(lambda: hash_shards(path))), []
    lengths, needs = config.only(["block_size"]), Needs.of(data)
    for model in models:
        shape = settle_architecture(lengths, data.streams, needs, model.config, True, data.kind == "corpus")
        if model.config.input_streams != shape.input_streams:
            raise UserError(f"{model.path} is a text model, and {path} holds recordings. Choose other data.")
        data.processor.require_same(model.layout.processor, path, model.path)
        if fitted_to_rows(shape, data) != shape:
            raise UserError(f"The rows of {path} aren't laid out for {model.path}. Prepare them with --like.")
        layouts.append(
            layout_of(replace(shape, use_text_loss=shape.use_text_loss and data.kind != "pairs"), data.processor)
        )
    if layouts[0].arrangement != layouts[-1].arrangement:
        raise UserError("The two models lay rows out differently, so their losses can't be compared. Set block_size.")
    every = examples_of(data, split, layouts[0], paired=data.kind == "pairs")
    examples = without_misfits(every.scorable(), "cut" if block_size else "leave_out", data.frame_rate)[0]
    if not len(examples):
        raise UserError(f"{data.path} has no {split} rows that fit. Choose the other split, or raise block_size.")
    weights = layouts[0].shape.stream_weights(semantic_codebook_weight, last_codebook_weight)
    measure = partial(
        data_measures, [model.losses for model in models], weights=weights, batch_size=batch_size, ranks=ranks
    )
    if out_dir and data.kind == "pairs":
        margins = pair_margins([model.losses for model in models], examples, weights, batch_size, ranks)
        kept = [row for row, margin in margins.items() if margin > 0]
        page = partial(write_margins, Path(out_dir), data, split, margins, kept, config, config.given)
        ranks.say(ranks.on_main(page), file=sys.stderr)
    by_set = {name: measure(own) for name, own in by_data_set(examples, data).items() if len(own)}
    return measure(examples) | funcy.compact({"datasets": by_set, "left_out_as_too_long": len(every) - len(examples)})


def _on_samples(models: dict[str, LoadedModel], folder: Path, ranks: Ranks) -> tuple[dict[str, Any], str]:
    """The figures, and for speech their table."""
    listed, tuned = with_settings(read_prompts(prompt, prompts), config), models["checkpoint"]
    sampling = Sampling.of(config, tuned.published_sampling)  # for both, so that only weights differ
    tune(ranks.device, "float32")
    rewards = config.call(Rewards, reward, ranks.device)
    if rewards.speech_columns:
        listed = with_recordings(listed, Path(prompts or ""))

    def judged(name: str, model: LoadedModel, make: Callable[..., list[Sample]], jobs: list[Job]) -> list[Sample]:
        settings, judging = {"speech_format": speech_format, **model.source}, partial(make, rewards=rewards)
        return judged_samples(folder / name.replace(" ", "_"), settings, judging, jobs, batch_size, ranks)

    clips = {}
    jobs = [(i, k) for i in range(len(listed)) for k in range(num_samples)]
    for name, model in models.items():
        requests = model.layout.requests(listed, partial(ranks.say, file=sys.stderr), cut_prompts, by_sentence)
        sample = partial(model.sample, requests, sampling=sampling, seed=seed, batch_size=batch_size)
        clips[name] = judged(name, model, sample, jobs)
    rewards.dock_early_stops(funcy.lcat(clips.values()))
    results = {"side_by_side": side_by_side(*clips.values()) if baseline else mean_rewards(clips["checkpoint"])}
    if not rewards.speech_columns:
        return results, ""
    for name, clip_of in ground_truth(listed, Path(prompts or ""), tuned.layout).items():
        clips[name] = judged(name, tuned, partial(_finished, tuned, clip_of), [(i, 0) for i in range(len(listed))])
    table = speech_table(clips, rewards.speech_columns)
    return results | {"speech": table}, as_markdown(table_lines(table, rewards.speech_columns))


def _finished(model: LoadedModel, clip_of: Callable[[int], Sample], jobs: list[Job], **options: Any) -> list[Sample]:
    return model.write_and_score([clip_of(i) for i, _ in jobs], **options)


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
        if data_dir and not is_ours(folder / "margins.jsonl") and _holds_pairs(Path(data_dir)):
            refuse_to_replace(folder / name for name in MARGIN_FILES)
        folder.mkdir(parents=True, exist_ok=True)


def _holds_pairs(path: Path) -> bool:
    return is_data_folder(path) and open_data(path, "").kind == "pairs"


if __name__ == "__main__":
    main()

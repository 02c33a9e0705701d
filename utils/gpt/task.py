"""What both GPT trainers start from: data, perhaps a model to preload, and an architecture that fits the two."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from configurator import Config

import numpy as np
import torch

from model import GPTConfig
from utils.data.contexts import NAMES, context_share
from utils.data.dummy import dummy_data
from utils.data.examples import Examples, Rows
from utils.data.folder import Data, hash_shards, is_data_folder, open_data
from utils.data.lengths import Needs
from utils.data.misfits import tell_of_left_out, without_misfits
from utils.data.processor import Processor
from utils.data.row_layout import RowLayout
from utils.data.selection import describe_filter, examples_of, parse_weights, read_filter, select
from utils.data.staging import stage_share
from utils.data.windows import Windows
from utils.errors import UserError
from utils.files import fingerprint
from utils.gpt.architecture import check_row_settings, fitted_to_rows, settle_architecture
from utils.gpt.legacy_settings import LEGACY_SETTINGS, PRETRAINING_ONLY, check_legacy_settings, refuse_unadopted
from utils.gpt.reranking import reranking_benchmark
from utils.gpt.starting_model import adapter_to_train, open_preloaded, starting_model
from utils.gpt.storage import StoredModel
from utils.gpt.transforms import SHARES_IF_TRUE, Transforms
from utils.hub import is_hub_id
from utils.nn.preloading import own_copy
from utils.nn.scoring import sum_dtype
from utils.train.interfaces import Benchmark, Preloaded, Task, TaskData
from utils.train.ranks import Ranks
from utils.train.resuming import checks_rows

_DUMMY_STEPS_PER_EPOCH = 4
_FINE_TUNING_LR = 2e-5  # of an imported model's own weights; new ones, such as an adapter's, take ten times that
_NEED_REAL_DATA = (
    *("weights_multiplier", "filtered_indices_path", "local_data_shard_dir", "allow_artist", "allow_cover"),
    *("sentence_windows", "prefix_crop_probability", "eval_tasks"),
)
# A resumed run compares what these lead to, not how they were written.
_NOT_COMPARED = frozenset(
    (
        *("data_dir", "preload_checkpoint", "filtered_indices_path", "lora_r", "lora_alpha", "lora_targets"),
        *("cache_dir", "model_cache_loss_name", "eval_loss_batch_size", "eval_tasks", "reward", "decoder"),
        *("local_data_shard_dir", "allow_data_shard_reuse", "local_cache_dir", "depth_n_layer", "depth_n_head"),
        *(name for name in LEGACY_SETTINGS if name not in PRETRAINING_ONLY),
    )
)


@dataclass(frozen=True)
class Inputs:
    task: Task
    layout: RowLayout  # of this run's batches
    stream_weights: torch.Tensor  # (scored streams,), on the device
    data: Data
    splits: dict[str, Rows | Windows]  # whole, even where the training rows are staged or filtered
    start: dict[str, Any]  # all that decides the starting model's outputs
    run_folder: Path

    @property
    def preloaded_from(self) -> Path | None:
        """The run's own copy of the starting model, if it has one."""
        return own_copy(self.run_folder) or (self.task.preloaded.path if self.task.preloaded else None)


def open_inputs(config: Config, ranks: Ranks, paired: bool) -> Inputs:
    preloaded, stored = _open_preloaded(config, ranks, required=paired)
    data = _open_data(config, ranks, paired, has_model=stored is not None)
    architecture = _architecture(config, ranks, data, stored, paired)
    # DPO scores the continuation alone: a prompt's loss is the same on both sides.
    layout = replace(architecture, use_text_loss=False) if paired else architecture
    if data is None or config.dummy_data:
        data = _random_rows(config, ranks, data, layout, paired)
    data = replace(data, processor=data.processor.with_decoder(config.decoder, len(layout.audio_streams)))
    adapter = adapter_to_train(config, stored)
    model, start = starting_model(config, ranks, architecture, stored, adapter, data.processor, is_tuned=paired)
    if stored and stored.config.max_position_embeddings and not paired:
        config.fill({"learning_rate": _FINE_TUNING_LR * (10 if adapter or "seed" in start else 1)})
    task_data, data_identity = _task_data(config, ranks, data, layout, paired)
    weights = preloaded.record["weights"] if preloaded else None
    task = Task(
        model=model,
        data=task_data,
        preloaded=preloaded.noting(stage=architecture.stage) if preloaded else None,
        identity={
            "trainer": "train_dpo.py" if paired else "train_pretrain.py",
            **data_identity,
            "weights": weights,
            "adapter": adapter and [adapter.r, adapter.alpha, *adapter.targets],
            **asdict(architecture),
        },
        covered_settings=_NOT_COMPARED | set(PRETRAINING_ONLY) if paired else _NOT_COMPARED,
        is_likelihood=not paired,
    )
    shares = layout.stream_weights(config.semantic_codebook_weight, config.last_codebook_weight)
    stream_weights = torch.tensor(shares, dtype=sum_dtype(ranks.device), device=ranks.device)
    splits = {split: examples_of(data, split, layout, paired) for split in data.splits}
    return Inputs(task, layout, stream_weights, data, splits, {"weights": weights, **start}, Path(config.out_dir))


def _open_preloaded(config: Config, ranks: Ranks, required: bool) -> tuple[Preloaded | None, StoredModel | None]:
    name = config.preload_checkpoint
    is_sized = {"n_layer", "n_head", "d_head", "text_codebook_size"} <= set(config.given)
    if config.dry_run and is_sized and not (name and (Path(name).exists() or is_hub_id(name))):
        if name:
            ranks.say(f"note: there is no model at {name}, so this plan takes the architecture from the settings")
        return None, None
    return open_preloaded(config, ranks, needed_by="DPO" if required else None)


def _open_data(config: Config, ranks: Ranks, paired: bool, has_model: bool) -> Data | None:
    path = Path(config.data_dir).expanduser()
    if not is_data_folder(path):
        refuse_unadopted(path, config, paired)
        is_sized = "text_codebook_size" in config.given
        if (config.dry_run and is_sized) or (config.dummy_data and (is_sized or has_model)):
            ranks.say(f"note: there is no data in {path}, so random rows of full length stand in")
            return None
    data = open_data(path, ranks.on_main(lambda: hash_shards(path)))
    if paired and data.kind != "pairs" and not config.dummy_data:
        raise UserError(
            f"{path} holds no preference pairs. Prepare a file of pairs, or adopt shards with --pairs=True."
        )
    if not paired and data.kind == "pairs":
        ranks.say(f"note: {path} holds pairs, so this run trains on their chosen sides")
    return data


def _architecture(
    config: Config, ranks: Ranks, data: Data | None, stored: StoredModel | None, paired: bool
) -> GPTConfig:
    earlier = stored.config if stored else None
    needs = Needs.of(data, context_share(kind for kind, name in NAMES.items() if config.get(name))) if data else Needs()
    if paired and earlier:  # tuning can't teach a model to read longer prompts
        needs = needs._replace(prompt=min(needs.prompt, earlier.t_text))
    fills_block = not data or data.kind == "corpus" or bool(config.dummy_data or config.get("pack"))
    architecture = settle_architecture(
        config, config.given, data.streams if data else None, needs, earlier, config.preload_strict, fills_block
    )
    check_legacy_settings(config, architecture, data, ranks.say)
    if data and stored and config.preload_strict:
        data.processor.require_same(stored.processor, data.path, stored.path)
    if data:
        architecture = fitted_to_rows(architecture, data, is_new=not (earlier and earlier.turn_ids))
    check_row_settings(architecture, [name for name in config if config[name]])
    if config.get("depth_share", 1) < 1 and not architecture.depth_decoder:
        raise UserError("depth_share would have no effect without a depth decoder. Add --depth_n_layer=2.")
    if config.get("suppress_text"):
        architecture = replace(architecture, t_text=0)  # which the model keeps, for all that later reads it
    elif architecture.audio_streams and not architecture.t_text:
        ranks.say("note: t_text is 0, so no prompt is read")
    if paired:
        return replace(architecture, dropout=0.0)
    contexts = [name for name in NAMES.values() if config[name] or name in architecture.trained_contexts]
    return replace(architecture, trained_contexts=",".join(contexts), stage=earlier.stage + 1 if earlier else 0)


def _random_rows(config: Config, ranks: Ranks, data: Data | None, layout: RowLayout, paired: bool) -> Data:
    """This turns off the settings that need real rows."""
    n_rows = _DUMMY_STEPS_PER_EPOCH * config.batch_size * config.gradient_accumulation_steps * ranks.size
    rows = dummy_data(layout, n_rows, paired, Path(config.out_dir))
    if unused := [name for name in _NEED_REAL_DATA if config.get(name)]:
        ranks.say(f"note: on random rows these have no effect: {', '.join(unused)}")
    config.update({name: config.defaults[name] for name in unused})
    return replace(rows, processor=data.processor) if data else rows


def _task_data(
    config: Config, ranks: Ranks, data: Data, layout: GPTConfig, paired: bool
) -> tuple[TaskData, dict[str, Any]]:
    """Also what a resumed run must agree on."""
    # A later stage of pretraining doesn't meet the rows in the order, or with the draws, of an earlier one.
    seed = config.seed + (0 if paired else layout.stage << 32)
    is_kept = _filter(config, ranks, data)
    rule = _rule_for_long_rows(config, data)
    identity = {
        "long_rows": rule,
        "data": data.fingerprint,
        "filter": None if is_kept is None else fingerprint(is_kept.tobytes().hex()),
        "data_seed": seed,
    }
    local = data
    if config.local_data_shard_dir and not config.dry_run:
        share = (Path(config.local_data_shard_dir), ranks.node, ranks.n_nodes, config.allow_data_shard_reuse)
        local = open_data(*ranks.on_each_node(partial(stage_share, data, *share)))
    fitting = {split: _fitting(config, ranks, data, split, layout, paired, rule) for split in data.splits}
    if local is not data:
        fitting = {split: _share_of(local, whole, layout, paired) for split, whole in fitting.items()}
    every, val = fitting["val" if config.debug_val_only else "train"], fitting["val"]
    if not paired:  # pairs stay as the reference scored them
        transforms = _transforms(config, ranks, data, seed, is_kept, rule == "force")
        every, val = transforms.apply(every, training=True), transforms.apply(val, training=False)
        identity |= transforms.identity
    train = select(every, is_kept, parse_weights(config.weights_multiplier, list(data.datasets)), seed)
    if max(ranks.gather(len(train))) == 0:
        raise UserError(
            f"No {every.split.name} rows of {data.path} are left to train on. Check weights_multiplier and t_audio."
        )
    if share_cut := every.share_cut():
        ranks.say(f"{share_cut:.1%} of training rows are cut to fit block_size={layout.block_size}")
    val_sets: dict[str, Examples] = {"val": val}
    if len(data.datasets) > 1:
        val_sets |= {f"val/{name}": val.only(val.split.index["dataset"] == i) for i, name in enumerate(data.datasets)}
    task_data = TaskData(
        train=train,
        val=val_sets,
        seed=seed,
        examples_per_batch=config.batch_size // (2 if paired else 1),
        positions_per_batch=config.batch_size * layout.block_size if config.get("pack") else None,
        benchmarks=_benchmarks(config.get("eval_tasks") or [], layout, data.processor, config.batch_size),
        is_staged=local is not data and not config.debug_val_only,
    )
    return task_data, identity


def _transforms(
    config: Config, ranks: Ranks, data: Data, seed: int, is_kept: np.ndarray | None, takes_any_window: bool
) -> Transforms:
    for_recordings = [name for name in (*SHARES_IF_TRUE, "suppress_text", "text_dropout") if config[name]]
    if for_recordings and not data.streams["semantic_n_codebooks"]:
        raise UserError(
            f"{for_recordings[0]} needs recordings (a 'file_name' column), and this data is text. Leave it out."
        )
    for_corpora = [name for name in ("sentence_windows", "prefix_crop_probability") if config[name]]
    if for_corpora and data.kind != "corpus":
        raise UserError(
            f"{for_corpora[0]} needs documents (text files, or a 'text' column alone), not {data.kind}. Leave it out."
        )
    if not config.prefix_crop_probability:
        config.refuse(["prefix_crop_min_tokens"], "prefix_crop_probability is 0")
    if config.suppress_text and (config.text_dropout or config.use_text_loss):
        raise UserError("suppress_text hides every prompt, so text_dropout and use_text_loss have none. Drop one.")
    return Transforms(
        data,
        ranks,
        seed,
        is_kept,
        shares={name: config[name] for name in SHARES_IF_TRUE},
        text_dropout=config.text_dropout,
        depth_share=config.depth_share,
        sentence_windows=config.sentence_windows,
        crop_probability=config.prefix_crop_probability,
        crop_min_tokens=config.prefix_crop_min_tokens,
        takes_any_window=takes_any_window,
    )


def _filter(config: Config, ranks: Ranks, data: Data) -> np.ndarray | None:
    if not config.filtered_indices_path:
        return None
    if config.debug_val_only:
        raise UserError("filtered_indices_path lists training rows, which debug_val_only doesn't read. Drop one.")
    is_kept = read_filter(Path(config.filtered_indices_path), data)
    ranks.say(describe_filter(is_kept, data))
    return is_kept


def _rule_for_long_rows(config: Config, data: Data) -> str:
    if config.long_rows != "auto":
        return config.long_rows
    if all(config[name] is None for name in ("block_size", "t_audio")):
        return "leave_out"
    return "force" if data.fixed_width else "cut"  # such shards are made wider than a row, to draw windows from


def _fitting(
    config: Config, ranks: Ranks, data: Data, split: str, layout: GPTConfig, paired: bool, rule: str
) -> Rows | Windows:
    every = examples_of(data, split, layout, paired)
    kept = every.scorable()
    causes = Counter({f"have a context that fills t_audio={layout.t_audio}": len(every) - len(kept)})
    is_checked = checks_rows(config)
    if is_checked:
        kept, more_causes = without_misfits(kept, data, rule)
        causes += more_causes
    needs, what = Needs.of(data), f"{split} {'pairs' if paired else 'rows'}"
    remedy = f"Set --block_size={needs.length} to keep them whole."
    if needs.length > (layout.max_position_embeddings or needs.length):
        remedy = f"The model reads at most {layout.max_position_embeddings} positions, so shorten or remove those rows."
    if rule == "leave_out":
        remedy += (
            " With --long_rows=cut, a row loses the start of its prompt, and stays if a pair's sides still differ."
        )
    if layout.audio_streams:
        remedy = (
            f"Set --t_text={needs.prompt} --t_audio={needs.length + max(layout.delays)} --block_size=None to keep them "
            "whole. If the prompts are tags or captions that hold for any window, add --long_rows=force."
        )
    if is_checked and (split == "train" or not len(kept)):
        tell_of_left_out(causes, len(every), what, remedy, ranks.say)
    elif causes.total():
        ranks.say(f"left out {causes.total():,} of {len(every):,} {what} that don't fit")
    return kept


def _share_of(local: Data, whole: Rows | Windows, layout: RowLayout, paired: bool) -> Rows | Windows:
    """Those of `whole` that are on this node."""
    share = examples_of(local, whole.split.name, layout, paired)
    if isinstance(whole, Windows) or whole.members is None:
        return share
    return share.only(np.isin(share.split.index["number"] // whole.stride, whole.members))


def _benchmarks(files: list[str], layout: RowLayout, processor: Processor, batch_size: int) -> dict[str, Benchmark]:
    paths = {f"eval_tasks/{Path(file).name}": Path(file) for file in files}
    if len(paths) < len(files):
        raise UserError("eval_tasks are logged by file name, and two have the same. Rename one.")
    return {name: reranking_benchmark(path, layout, processor, "sum", batch_size) for name, path in paths.items()}

"""What both GPT trainers start from: data, perhaps a model to preload, and an architecture that fits the two."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from configurator import Config
from utils.data.coding import Coding
from utils.data.dummy import dummy_data
from utils.data.examples import Rows, Windows
from utils.data.folder import Data, hash_shards, is_data_folder, open_data
from utils.data.layout import Layout
from utils.data.staging import stage_share
from utils.errors import UserError
from utils.hub import is_hub_id
from utils.nn.architecture import SHAPE_NAMES, GPTConfig, settle_architecture
from utils.nn.lora import settle_adapter
from utils.nn.model_folder import copy_to_node, write_model
from utils.nn.start import choose_trained, new_parameters, starting_weight
from utils.nn.stored_model import StoredModel, find_model, hash_weights, open_model
from utils.train.interfaces import Task
from utils.train.ranks import Ranks

_DUMMY_STEPS_PER_EPOCH = 4
_NOT_IN_IDENTITY = frozenset(
    {"data_dir", "preload_checkpoint", "cache_dir", "model_cache_loss_name", "eval_loss_batch_size", *SHAPE_NAMES}
)


@dataclass(frozen=True)
class Inputs:
    task: Task
    layout: Layout  # of this run's batches
    data: Data
    pairs: dict[str, Rows]  # for DPO: every split, whole even where the training data is staged
    start: dict[str, Any]  # all that decides the starting model's outputs


def open_inputs(config: Config, ranks: Ranks, build: Callable[[GPTConfig], Any], paired: bool) -> Inputs:
    """`build` makes the model, which this floor may not import."""
    # Settings that state the shapes can stand in for files that only a real run needs.
    is_sized = config.dry_run and "n_layer" in config.given and "text_codebook_size" in config.given
    origin, weights, stored = _open_model(
        config.preload_checkpoint, config.local_cache_dir, ranks, is_sized, config.dry_run
    )
    if paired and not stored and not is_sized:
        raise UserError(
            "DPO needs a model to start from. Make one with: python train_pretrain.py config/pretrain_base.py, "
            "and give its out_dir as --preload_checkpoint."
        )
    can_do_without = (config.dry_run or config.dummy_data) and "text_codebook_size" in config.given
    data = _open_data(Path(config.data_dir), ranks, can_do_without or (config.dummy_data and stored is not None))
    codec = data.coding.codec if data else None
    architecture = settle_architecture(
        config,
        config.given,
        data.streams if data else None,
        codec.frame_rate if codec else None,
        stored.config if stored else None,
        config.preload_strict,
    )
    if paired:
        architecture = replace(architecture, dropout=0.0)
    if data and stored and config.preload_strict:
        _require_same_coding(data, stored)
    # DPO scores the continuation alone: a prompt's loss is the same on both sides.
    layout = replace(architecture, use_text_loss=False) if paired else architecture
    if data is None or config.dummy_data:
        n_rows = _DUMMY_STEPS_PER_EPOCH * config.batch_size * config.gradient_accumulation_steps * ranks.size
        coding = data.coding if data else Coding()
        data = replace(dummy_data(layout, n_rows, paired, Path(config.out_dir)), coding=coding)
    elif paired and data.kind != "pairs":
        raise UserError(f"{data.path} holds no preference pairs. Prepare a file of pairs with prepare_memmap.py.")
    elif not paired and data.kind == "pairs":
        ranks.say(f"note: {data.path} holds pairs, so this run trains on their chosen sides")

    is_staged = bool(config.local_data_shard_dir) and not (config.dry_run or config.dummy_data)
    local = _stage(data, Path(config.local_data_shard_dir), config.allow_data_shard_reuse, ranks) if is_staged else data
    train = _examples(local, "val" if config.debug_val_only else "train", layout, paired, config.seed)
    if max(ranks.gather(len(train))) == 0:
        raise UserError(f"{data.path} has no {train.split.name} rows to train on. Check val_fraction.")
    if share_cut := train.share_cut():
        ranks.say(f"{share_cut:.1%} of training rows are cut to fit block_size={layout.block_size}")

    adapter = settle_adapter(config.lora_r, config.lora_alpha, config.lora_targets, stored.adapter if stored else None)
    if adapter and not stored:
        raise UserError("LoRA adapts a trained model. Give one as --preload_checkpoint, or leave lora_r out.")
    if config.lora_dropout and not adapter:
        raise UserError("lora_dropout has no effect without an adapter. Add --lora_r=8, or leave it out.")
    start = {"weights": weights, "architecture": architecture.essentials()}
    if stored and stored.adapter:
        start["adapter_scale"] = stored.adapter.alpha / stored.adapter.r
        stored = stored if adapter else stored.merged()
    with torch.device("meta"):
        model = build(architecture)
    if adapter:
        adapter.inject(model, 0.0 if paired else config.lora_dropout)
    new = new_parameters(model, stored, config.preload_strict, ranks.say)
    choose_trained(model, new, config.freeze or [], set() if "text" in layout.scored_streams else {"heads.text.weight"})

    base_model = stored.base_model or config.preload_checkpoint if stored else None
    task = Task(
        model=model,
        blocks=list(model.layers),
        weight_of=partial(starting_weight, model, stored, config.seed),
        write_model=partial(
            write_model, config=architecture, coding=data.coding, adapter=adapter, base_model=base_model
        ),
        flops=model.flops,
        activation_bytes=model.activation_bytes,
        train=train,
        val=_examples(local, "val", layout, paired, seed=None),
        examples_per_batch=config.batch_size // (2 if paired else 1),
        identity={
            "the trainer": "train_dpo.py" if paired else "train_pretrain.py",
            "the data in data_dir": data.fingerprint,
            "the weights in preload_checkpoint": weights,
            **asdict(architecture),
        },
        covered_settings=_NOT_IN_IDENTITY,
        preloaded_from=origin,
        is_staged=is_staged and not config.debug_val_only,
    )
    pairs = {split: _rows(data, split, layout, "pairs", None) for split in data.splits} if paired else {}
    return Inputs(task, layout, data, pairs, start | ({"seed": config.seed} if new else {}))


def _open_model(
    name: str | None, local_dir: str | None, ranks: Ranks, optional: bool, dry_run: bool
) -> tuple[Path | None, str | None, StoredModel | None]:
    if name and optional and not Path(name).exists():
        ranks.say(f"note: there is no model at {name}, so this plan takes the architecture from the settings")
        name = None
    if not name:
        return None, None, None
    origin = path = ranks.on_main(lambda: find_model(name, "preload_checkpoint"))
    if is_hub_id(name):  # each node may have a cache of its own
        origin = path = ranks.on_each_node(lambda: find_model(name, "preload_checkpoint"))
    weights = None if dry_run else ranks.on_main(lambda: hash_weights(origin))
    if local_dir and weights:
        path = ranks.on_each_node(lambda: copy_to_node(origin, Path(local_dir), weights))
    return origin, weights, open_model(path)


def _open_data(path: Path, ranks: Ranks, optional: bool) -> Data | None:
    if optional and not is_data_folder(path):
        ranks.say(f"note: there is no data in {path}, so random rows of full length stand in")
        return None
    return open_data(path, ranks.on_main(lambda: hash_shards(path)))


def _stage(data: Data, local_dir: Path, reuse: bool, ranks: Ranks) -> Data:
    return open_data(*ranks.on_each_node(lambda: stage_share(data, local_dir, ranks.node, ranks.n_nodes, reuse)))


def _require_same_coding(data: Data, stored: StoredModel) -> None:
    for part in ("tokenizer", "codec"):
        ours, theirs = getattr(data.coding, part), getattr(stored.coding, part)
        if ours and theirs and ours.fingerprint != theirs.fingerprint:
            raise UserError(
                f"The data in {data.path} has another {part} ({ours.fingerprint}) than the model in {stored.path} "
                f"({theirs.fingerprint}), so its ids mean other things. Prepare it with --like={stored.path}."
            )


def _examples(data: Data, split: str, layout: Layout, paired: bool, seed: int | None) -> Rows | Windows:
    if paired:
        return _rows(data, split, layout, "pairs", seed=None)  # the reference was scored on each row's start
    if data.kind == "corpus":
        assert data.coding.tokenizer
        return Windows(data.splits[split], layout, data.coding.tokenizer.end_id, seed)
    return _rows(data, split, layout, "chosen" if data.kind == "pairs" else "rows", seed)


def _rows(data: Data, split: str, layout: Layout, take: Literal["rows", "pairs", "chosen"], seed: int | None) -> Rows:
    tokenizer = data.coding.tokenizer
    end_id, bos_id = (tokenizer.end_id, tokenizer.bos_id) if tokenizer else (0, None)
    return Rows(data.splits[split], layout, take, end_id, bos_id, seed)

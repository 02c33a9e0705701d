"""Open what train_pretrain.py and train_dpo.py start from: data, a model, and a layout that fits the two."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..data.contexts import NAMES, context_share
from ..data.folder import Data, hash_shards, is_data_folder, open_data
from ..data.lengths import Needs
from ..data.processor import Processor
from ..data.stand_ins import dummy_data
from ..errors import UserError
from ..hub import is_hub_id
from ..layouts import layout_of, layout_of_data
from ..layouts.layout import Layout
from ..nn.lora import settle_adapter
from ..nn.scoring import sum_dtype
from ..settings import Config
from ..train.folder import checks_rows
from ..train.preloading import find_preloaded
from ..train.ranks import Ranks
from ..train.task import Task
from . import GPTConfig
from .architecture import ARCHITECTURE_NAMES, fitted_to_rows, settle_architecture
from .legacy_settings import LEGACY_SETTINGS, PRETRAINING_ONLY, check_legacy_settings, refuse_unadopted
from .starting_model import Start, open_start, starting_model
from .storage import StoredModel
from .training_data import Augmentation, rule_for_long_rows, training_data

_DUMMY_STEPS_PER_EPOCH = 4
_FINE_TUNING_LR = 2e-5  # of an imported model's own weights; new ones, such as an adapter's, take ten times that
_NEED_REAL_DATA = (
    *("weights_multiplier", "filtered_indices_path", "local_data_shard_dir", "allow_artist", "allow_cover"),
    *("sentence_windows", "prefix_crop_probability", "eval_tasks"),
)
# A resumed run compares what these lead to, not how they were written.
_NOT_COMPARED = (
    *("filtered_indices_path", "lora_r", "lora_alpha", "lora_targets", "eval_loss_batch_size", "eval_tasks", "reward"),
    *("local_data_shard_dir", "allow_data_shard_reuse", "depth_n_layer", "depth_n_head"),
    *(name for name in LEGACY_SETTINGS if name not in PRETRAINING_ONLY),
)


class Inputs(NamedTuple):
    task: Task
    layout: Layout
    stream_weights: torch.Tensor  # (scored streams,), on the device
    data: Data
    start: dict[str, Any]  # all that decides the starting model's outputs


def open_inputs(config: Config, ranks: Ranks, paired: bool) -> Inputs:
    """This is as far as the settings go: each part below gets those that it names."""
    name, given = config.preload_checkpoint, set(config.given)
    is_planned = config.dry_run and {"n_layer", "n_head", "d_head", "text_codebook_size"} <= given
    if is_planned and not (name and (Path(name).exists() or is_hub_id(name))):
        start = Start()
        if name:
            ranks.say(f"note: there is no model at {name}, so this plan takes the architecture from the settings")
    else:
        start = config.call(open_start, config.call(find_preloaded, ranks), ranks, is_tuned=paired)
    stored = start.stored

    path, data = Path(config.data_dir).expanduser(), None
    is_sized = "text_codebook_size" in given
    if not is_data_folder(path):
        refuse_unadopted(path, config.only(LEGACY_SETTINGS), paired)
    if is_data_folder(path) or not ((config.dry_run and is_sized) or (config.dummy_data and (is_sized or stored))):
        data = _open_data(path, ranks, paired and not config.dummy_data)
    else:
        ranks.say(f"note: there is no data in {path}, so random rows of full length stand in")
    if data and not stored:
        config.fill(layout_of_data(data.streams, data.processor).usual_settings)

    contexts = [kind for kind, name in NAMES.items() if config.get(name)]
    architecture = config.call(_architecture, config.only(ARCHITECTURE_NAMES), data, stored, contexts, paired)
    check_legacy_settings(config, architecture, data, ranks.say)
    if architecture.audio_streams and not (architecture.t_text or config.get("suppress_text")):
        ranks.say("note: t_text is 0, so no prompt is read")
    # DPO scores the continuation alone: a prompt's loss is the same on both sides.
    shape = replace(architecture, use_text_loss=False) if paired else architecture
    processor = (data.processor if data else Processor()).with_decoder(config.decoder, len(shape.audio_streams))
    layout = layout_of(shape, processor)
    layout.refuse(config)

    if data is None or config.dummy_data:
        n_rows = _DUMMY_STEPS_PER_EPOCH * config.batch_size * config.gradient_accumulation_steps * ranks.size
        data = replace(dummy_data(shape, n_rows, paired, Path(config.out_dir)), processor=processor)
        if unused := [name for name in _NEED_REAL_DATA if config.get(name)]:
            ranks.say(f"note: on random rows these have no effect: {', '.join(unused)}")
        config.update({name: config.defaults[name] for name in unused})

    adapter = config.call(settle_adapter, stored.adapter if stored else None)
    if adapter and not stored and not config.dry_run:
        raise UserError("LoRA adapts a trained model. Give one as --preload_checkpoint, or leave lora_r out.")
    model, decisive = config.call(starting_model, architecture, processor, start, adapter, ranks.say, paired)
    if stored and stored.config.max_position_embeddings and not paired:
        config.fill({"learning_rate": _FINE_TUNING_LR * (10 if adapter or "seed" in decisive else 1)})

    if not config.get("prefix_crop_probability"):
        config.refuse(["prefix_crop_min_tokens"], "prefix_crop_probability is 0")
    # A later stage of pretraining doesn't meet the rows in the order, or with the draws, of an earlier one.
    seed = config.seed + (0 if paired else architecture.stage << 32)
    rule = config.call(rule_for_long_rows, data)
    augmentation = None if paired else config.call(Augmentation)  # pairs stay as the reference scored them
    task_data = config.call(training_data, data, layout, ranks, seed, rule, config.call(checks_rows), augmentation)
    not_compared = (*_NOT_COMPARED, *PRETRAINING_ONLY) if paired else _NOT_COMPARED
    task = Task(model, task_data, start.preloaded, not_compared, is_likelihood=not paired)
    shares = shape.stream_weights(config.semantic_codebook_weight, config.last_codebook_weight)
    return Inputs(
        task, layout, torch.tensor(shares, dtype=sum_dtype(ranks.device), device=ranks.device), data, decisive
    )


def _open_data(path: Path, ranks: Ranks, needs_pairs: bool) -> Data:
    data = open_data(path, ranks.on_main(lambda: hash_shards(path)))
    if needs_pairs and data.kind != "pairs":
        raise UserError(
            f"{path} holds no preference pairs. Prepare a file of pairs, or adopt shards with --pairs=True."
        )
    if not needs_pairs and data.kind == "pairs":
        ranks.say(f"note: {path} holds pairs, so this run trains on their chosen sides")
    return data


def _architecture(
    settings: Config,
    data: Data | None,
    stored: StoredModel | None,
    contexts: list[int],
    paired: bool,
    *,
    preload_strict: bool,
    dummy_data: bool,
    pack: bool = False,
    suppress_text: bool = False,
    depth_share: float = 1.0,
) -> GPTConfig:
    """`settings` are those of the model's shape, and `contexts` the kinds that its rows are to get."""
    earlier = stored.config if stored else None
    needs = Needs.of(data, context_share(contexts)) if data else Needs()
    if paired and earlier:  # tuning can't teach a model to read longer prompts
        needs = needs._replace(prompt=min(needs.prompt, earlier.t_text))
    fills_block = not data or data.kind == "corpus" or bool(dummy_data or pack)
    config = settle_architecture(settings, data.streams if data else None, needs, earlier, preload_strict, fills_block)
    if data and stored and preload_strict:
        data.processor.require_same(stored.processor, data.path, stored.path)
    if data:
        config = fitted_to_rows(config, data)
    if depth_share < 1 and not config.depth_decoder:
        raise UserError("depth_share would have no effect without a depth decoder. Add --depth_n_layer=2.")
    if suppress_text:
        config = replace(config, t_text=0)  # which the model keeps, for all that later reads it
    if paired:
        return replace(config, dropout=0.0)
    trained = [name for kind, name in NAMES.items() if kind in contexts or name in config.trained_contexts]
    return replace(config, trained_contexts=",".join(trained), stage=earlier.stage + 1 if earlier else 0)

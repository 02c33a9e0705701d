"""Join train_vlm.py's settings, its scenes and a model into a `Task` for the machinery."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import funcy

from ..data.row_store import DEFAULT_CACHE
from ..errors import UserError
from ..prepare.records import renames_of
from ..prepare.splits import splits_of_files
from ..settings import Config
from ..train.folder import checks_rows
from ..train.preloading import find_preloaded
from ..train.ranks import Ranks
from ..train.task import Task, TaskData, TaskModel
from .examples import Scenes, open_scenes
from .foveated import Foveated
from .scenes import FIELDS, SceneReader, find_sources
from .storage import open_vision_model

# A resumed run compares what these lead to, or they change no update.
_NOT_COMPARED = ("text_data", "skip_broken", "dino", "llm", "image_size", "max_total_frames", "tuned_parts")
_N_PEEKED = 100  # rows, to see whether there is video


@dataclass(frozen=True)
class VisionInputs:
    task: Task
    splits: dict[str, Scenes]  # whole, whatever text_ratio draws
    start: dict[str, Any]  # all that decides the starting model's losses
    cache: Path


def open_vision_inputs(config: Config, ranks: Ranks) -> VisionInputs:
    sources = find_sources(config.data_dir, "data_dir")
    is_checked = config.call(checks_rows)
    named = splits_of_files(sources) if config.split_by_name and is_checked else {}
    sources += find_sources(config.text_data, "text_data") if config.text_data else []
    preloaded = config.call(find_preloaded, ranks)
    reader = SceneReader(config.caption_prompt, config.encoding, renames_of(config.columns, FIELDS))
    if config.tracking is None and not preloaded and "deep_query" not in config.given:
        config["tracking"] = any(
            one.is_video for _, scene in funcy.take(_N_PEEKED, reader.read(sources[0])) for one in scene.media
        )
    opened = open_vision_model(preloaded.path if preloaded else None, config)
    model, cache = opened.model, Path(config.cache_dir or DEFAULT_CACHE)
    reader, index = replace(reader, caption_prompt=opened.caption_prompt), None if config.dry_run else cache
    splits = config.call(
        open_scenes, sources, named, reader, opened.collator, opened.settings, config.dpo, is_checked, index, ranks.say
    )
    train, store = splits["val" if config.debug_val_only else "train"], splits["train"].store
    if not len(train):
        raise UserError(f"{config.data_dir} has no rows to train on. Check the file, and its split column.")
    if not (most := store.index["n_frames"].max()):
        raise UserError(f"No row of {config.data_dir} has an image or video. Add --columns=file_name=THEIR_NAME.")
    train = train if config.text_ratio is None else train.mixed(config.text_ratio, config.seed)
    if most > config.max_total_frames:
        raise UserError(
            f"A row has {most} frames, past max_total_frames={config.max_total_frames}. Raise it, or lower max_frames."
        )
    ranks.say(f"{len(train):,} training rows in an epoch, and {len(splits['val']):,} held out")

    weights = None if config.dry_run else ranks.on_main(opened.hash_weights)
    task_model = TaskModel(
        module=model,
        blocks=opened.blocks,
        weight_of=opened.weight_of,
        write=opened.write,
        read=opened.read,
        identity={"weights": weights, "caption_prompt": opened.caption_prompt, **opened.settings},
        **(_parts(model, config) if isinstance(model, Foveated) else {"writes_frozen_weights": False}),
    )
    task_data = TaskData(
        train=train,
        val={"val": splits["val"]},
        seed=config.seed,
        examples_per_batch=config.batch_size // (2 if config.dpo else 1),
        identity={"data": store.fingerprint},
        fits=lambda frames: frames.sum() <= config.max_total_frames,
    )
    task = Task(task_model, task_data, preloaded, _NOT_COMPARED, is_likelihood=not config.dpo)
    data = [store.fingerprint, len(splits["val"])]
    return VisionInputs(task, splits, {"weights": weights, "architecture": opened.settings, "data": data}, cache)


def _parts(model: Foveated, config: Config) -> dict[str, Any]:
    """Freeze what is to be frozen, and give the task's fields for the rest."""
    rates = {}
    for part, module in model.named_children():
        if config.get(f"freeze_{part}"):
            module.requires_grad_(False)
        else:
            rates[part] = config.learning_rate if config[f"lr_{part}"] is None else config[f"lr_{part}"]
    return {"part_rates": rates, "tuned_blocks": list(model.dino.layers) if config.tuned_parts == "encoder" else None}

"""Join train_vlm.py's settings, its scenes and a model into a `Task` for the machinery."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configurator import Config

from utils.data.row_store import DEFAULT_CACHE
from utils.errors import UserError
from utils.nn.preloading import find_preloaded
from utils.prepare.fields import renames_of
from utils.prepare.split_names import splits_of_files
from utils.train.interfaces import Task, TaskData, TaskModel
from utils.train.ranks import Ranks
from utils.train.resuming import checks_rows
from utils.vision.examples import Scenes, open_scenes
from utils.vision.foveated import Foveated
from utils.vision.scenes import FIELDS, SceneReader, find_sources
from utils.vision.storage import open_vision_model

# A resumed run compares what these lead to, or they change no update.
_NOT_COMPARED = frozenset(
    (
        *(
            "data_dir",
            "text_data",
            "columns",
            "encoding",
            "skip_broken",
            "split_by_name",
            "cache_dir",
            "model_cache_loss_name",
        ),
        *("preload_checkpoint", "dino", "llm", "image_size", "max_total_frames", "tuned_parts"),
    )
)


@dataclass(frozen=True)
class VisionInputs:
    task: Task
    splits: dict[str, Scenes]  # whole, whatever text_ratio draws
    start: dict[str, Any]  # all that decides the starting model's losses
    cache: Path


def open_vision_inputs(config: Config, ranks: Ranks) -> VisionInputs:
    sources = find_sources(config.data_dir, "data_dir")
    is_checked = checks_rows(config)
    named = splits_of_files(sources) if config.split_by_name and is_checked else {}
    sources += find_sources(config.text_data, "text_data") if config.text_data else []
    preloaded = find_preloaded(
        config.preload_checkpoint, Path(config.out_dir), config.overwrite, config.preload_optimizer, ranks
    )
    opened = open_vision_model(preloaded.path if preloaded else None, config)
    model, cache = opened.model, Path(config.cache_dir or DEFAULT_CACHE)
    splits = open_scenes(
        sources,
        named,
        SceneReader(opened.caption_prompt, config.encoding, renames_of(config.columns, FIELDS)),
        opened.collator,
        opened.settings,
        config.dpo,
        config.skip_broken,
        config.val_fraction,
        is_checked,
        None if config.dry_run else cache,
        ranks.say,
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
    task = Task(
        model=TaskModel(
            module=model,
            blocks=opened.blocks,
            weight_of=opened.weight_of,
            write=opened.write,
            read=opened.read,
            **(_parts(model, config) if isinstance(model, Foveated) else {"writes_frozen_weights": False}),
        ),
        data=TaskData(
            train=train,
            val={"val": splits["val"]},
            seed=config.seed,
            examples_per_batch=config.batch_size // (2 if config.dpo else 1),
            fits=lambda frames: frames.sum() <= config.max_total_frames,
        ),
        preloaded=preloaded.noting(weights=weights) if preloaded else None,
        identity={
            "trainer": "train_vlm.py",
            "data": store.fingerprint,
            "weights": weights,
            "caption_prompt": opened.caption_prompt,
            **opened.settings,
        },
        covered_settings=_NOT_COMPARED,
        is_likelihood=not config.dpo,
    )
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

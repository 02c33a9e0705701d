"""Join train_decision.py's settings, its rows and a model into a `Task` for the machinery."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from configurator import Config

from torch import nn

from utils.data.row_store import DEFAULT_CACHE
from utils.decision.examples import Budget, Questions, Variation, open_questions, split_rows
from utils.decision.questions import FIELDS, QuestionReader, find_tables
from utils.decision.storage import open_decision_model
from utils.errors import UserError
from utils.extras import require
from utils.files import fingerprint
from utils.nn.preloading import find_preloaded
from utils.prepare.fields import renames_of
from utils.train.folder import RunFolder
from utils.train.interfaces import Task, TaskData, TaskModel, WeightOf
from utils.train.ranks import Ranks
from utils.train.resuming import checks_rows

# A resumed run compares what these lead to, or they change no update.
_NOT_COMPARED = frozenset(
    (
        "data_dir",
        "columns",
        "encoding",
        "split_by_name",
        "cache_dir",
        "preload_checkpoint",
        "encoder",
        "max_tokens",
        "max_attn",
    )
)
_SPIKE_FLOOR = 0.5


@dataclass(frozen=True)
class DecisionInputs:
    task: Task
    val: Questions
    test: Questions


def open_decision_inputs(config: Config, ranks: Ranks) -> DecisionInputs:
    tables = find_tables(config.data_dir)
    preloaded = find_preloaded(
        config.preload_checkpoint, Path(config.out_dir), config.overwrite, config.preload_optimizer, ranks
    )
    opened = open_decision_model(preloaded.path if preloaded else None, config)
    model, collator, own = opened.model, opened.collator, opened.collator.config
    model.encoder.requires_grad_(not config.freeze_encoder)
    for layer in model.encoder.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = config.dropout

    renames = renames_of(config.columns, FIELDS)
    sorts_keys = _sorts_keys(config, ranks, opened.card)
    if preloaded:
        config.fill({"question": opened.card["defaults"]["question"], "question_type": opened.card["defaults"]["type"]})
    reader = QuestionReader(config.question, config.question_type, config.options, renames, config.encoding, sorts_keys)
    budget = Budget(config.max_tokens, config.max_attn, max(own.max_length, own.chunk_tokens))
    model_settings = [asdict(own), fingerprint(opened.tokenizer.get_vocab())]
    cache = None if config.dry_run else Path(config.cache_dir or DEFAULT_CACHE)
    store = open_questions(
        tables, reader, collator, model_settings, budget, config.rename_options > 0, cache, config.split_by_name
    )
    rows = split_rows(store, config.val_fraction, checks_rows(config), ranks.say)
    budget = replace(budget, n_shared=store.notes["n_shared"])
    variation = Variation(config.seed, config.shuffle_options, config.options_per_row, config.rename_options)
    train = Questions(store, rows["val" if config.debug_val_only else "train"], collator, budget, variation)
    val, test = (Questions(store, rows[part], collator, budget) for part in ("val", "test"))
    if not len(train):
        raise UserError(f"{config.data_dir} has no rows to train on. Check the file, and its split column.")

    weights = None if config.dry_run else ranks.on_main(opened.hash_weights)
    block = require("transformers.modeling_layers", "the encoder").GradientCheckpointingLayer
    defaults = {"question": config.question, "type": config.question_type, "options": store.notes["options"]}
    defaults["sorts_keys"] = sorts_keys
    task = Task(
        model=TaskModel(
            module=model,
            blocks=[layer for layer in model.encoder.modules() if isinstance(layer, block)],
            weight_of=None,
            write=partial(opened.write, defaults=defaults),
            read=_read_model,
            part_rates={"heads": config.head_lr},
        ),
        data=TaskData(
            train=train, val={"val": val}, seed=config.seed, examples_per_batch=config.batch_size, fits=budget.fits
        ),
        preloaded=preloaded.noting(weights=weights) if preloaded else None,
        identity={
            "trainer": "train_decision.py",
            "data": store.fingerprint,
            "n_examples": len(train),
            "weights": weights,
            "sorts_keys": sorts_keys,
            **asdict(own),
        },
        covered_settings=_NOT_COMPARED,
        is_likelihood=False,
        spike_floor=_SPIKE_FLOOR,
    )
    return DecisionInputs(task, val, test)


def _sorts_keys(config: Config, ranks: Ranks, card: dict[str, Any]) -> bool:
    """A run that goes on, and a model that is trained further, read states as they did."""
    if run := ranks.on_main(partial(RunFolder(Path(config.out_dir)).kept_run, config.overwrite)):
        return run.identity.get("sorts_keys", False)
    return card["defaults"].get("sorts_keys", False) if card else True


def _read_model(folder: Path) -> WeightOf:
    weights = open_decision_model(folder, Config()).model.state_dict()
    return lambda name, shape: weights[name]

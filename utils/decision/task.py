"""Open a decision model, new or stored, and join it with train_decision.py's rows into a `Task`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.row_store import DEFAULT_CACHE
from ..errors import UserError, require
from ..files import fingerprint
from ..hub import load_from_transformers, transformers_folder
from ..model_files import WEIGHTS, hash_weights, read_card, read_tensors, require_family, save_tensors, write_card
from ..prepare.records import renames_of
from ..settings import Config
from ..train.folder import RunFolder, checks_rows
from ..train.preloading import find_preloaded
from ..train.ranks import Ranks
from ..train.task import Task, TaskData, TaskModel, WeightOf
from .batch import Collator, DecisionConfig
from .examples import Budget, Questions, Variation, open_questions, split_rows
from .model import ENCODER_TYPES, DecisionModel
from .questions import FIELDS, QuestionReader, find_tables

_FIXED = ("max_state_chunks", "chunk_positions", "head_width", "head_layers")  # the heads' weights depend on these
# A resumed run compares what these lead to, or they change no update.
_NOT_COMPARED = ("encoder", "max_tokens", "max_attn")
_SPIKE_FLOOR = 0.5


@dataclass(frozen=True)
class Opened:
    model: DecisionModel
    collator: Collator
    tokenizer: Any
    card: dict[str, Any]
    folders: list[Path]  # of its weights

    def hash_weights(self) -> str:
        return fingerprint([hash_weights(folder) for folder in self.folders])

    def write(self, folder: Path, weights: Mapping[str, Tensor], defaults: dict[str, Any]) -> None:
        """`defaults` are the question, type and options of rows that have none."""
        write_card(folder, "decision", {**asdict(self.collator.config), "defaults": defaults, "calibration": {}})
        parts = {
            part: {name.removeprefix(part): x for name, x in weights.items() if name.startswith(part)}
            for part in ("encoder.", "heads.")
        }
        save_tensors(parts["heads."], folder / WEIGHTS)
        # transformers writes the names that its later releases will read, which may not be those in memory.
        self.model.encoder.save_pretrained(folder / "encoder", state_dict=parts["encoder."])  # type: ignore[operator]
        self.tokenizer.save_pretrained(folder / "encoder")


def open_decision_model(path: Path | None, config: Config) -> Opened:
    """A setting that the user hasn't given is the stored model's."""
    card, names = dict[str, Any](), [field.name for field in fields(DecisionConfig)]
    if path:
        require_family(path, "decision", if_plain="To start one from an encoder, give train_decision.py --encoder.")
        card = read_card(path, [*names, "defaults", "calibration"])
        config.refuse(["encoder"], "the preloaded model brings its own")
        if name := next((name for name in _FIXED if name in config.given and config[name] != card[name]), None):
            raise UserError(f"{name}={config[name]}, but the preloaded model has {card[name]}. Leave the setting out.")
    own = DecisionConfig(**config.over(card, names))
    name = str(path / "encoder") if path else config.encoder
    if (kind := load_from_transformers("AutoConfig", name, "encoder").model_type) not in ENCODER_TYPES:
        raise UserError(f"encoder={name} is a {kind} model. Choose one of these types: {', '.join(ENCODER_TYPES)}.")
    attention = "eager" if kind == "mpnet" else "sdpa"  # transformers has no other for it
    options = {"dtype": torch.float32, "attn_implementation": attention, "output_loading_info": True}
    encoder, loading = load_from_transformers("AutoModel", name, "encoder", **options)
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler")):
        raise UserError(f"encoder={name} has no weights for {', '.join(missing[:4])}. Restore it from a copy.")
    encoder.pooler = None  # unused, and DDP stops at a parameter with no gradient
    if own.head_width % 32 or own.chunk_tokens < 3:
        raise UserError("head_width must be a multiple of 32, and chunk_tokens at least 3. Correct them.")
    with torch.random.fork_rng([]):
        torch.manual_seed(config.get("seed", 0))  # every rank must draw the same heads
        model = DecisionModel(own, encoder)
    if max(own.max_length, own.chunk_tokens) > model.longest_sequence:
        raise UserError(f"encoder={name} reads {model.longest_sequence} tokens. Lower max_length and chunk_tokens.")
    if path:
        read = read_tensors(path / WEIGHTS)
        model.heads.load_state_dict({key: read(key, weight.shape) for key, weight in model.heads.named_parameters()})
    tokenizer = load_from_transformers("AutoTokenizer", name, "encoder")
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():  # as transformers makes one with no files
        raise UserError(f"encoder={name} has no tokenizer. Restore its tokenizer.json.")
    folders = [transformers_folder(name, "encoder"), *([path] if path else [])]
    return Opened(model, Collator(tokenizer, own), tokenizer, card, folders)


def open_decision_inputs(config: Config, ranks: Ranks) -> tuple[Task, Questions, Questions]:
    """The task, and the val and test rows."""
    tables = find_tables(config.data_dir)
    preloaded = config.call(find_preloaded, ranks)
    opened = open_decision_model(preloaded.path if preloaded else None, config)
    model, collator, own = opened.model, opened.collator, opened.collator.config
    model.encoder.requires_grad_(not config.freeze_encoder)
    for layer in model.encoder.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = config.dropout

    renames = renames_of(config.columns, FIELDS)
    # A run that goes on, and a model that is trained further, read states as they did.
    run = ranks.on_main(partial(RunFolder(Path(config.out_dir)).kept_run, config.overwrite))
    earlier = run.identity if run else opened.card.get("defaults", {"sorts_keys": True})
    sorts_keys = earlier.get("sorts_keys", False)
    if preloaded:
        config.fill({"question": opened.card["defaults"]["question"], "question_type": opened.card["defaults"]["type"]})
    reader = QuestionReader(config.question, config.question_type, config.options, renames, config.encoding, sorts_keys)
    budget = Budget(config.max_tokens, config.max_attn, max(own.max_length, own.chunk_tokens))
    model_settings = [asdict(own), fingerprint(opened.tokenizer.get_vocab())]
    cache = None if config.dry_run else Path(config.cache_dir or DEFAULT_CACHE)
    store = open_questions(
        tables, reader, collator, model_settings, budget, config.rename_options > 0, cache, config.split_by_name
    )
    rows = split_rows(store, config.val_fraction, config.call(checks_rows), ranks.say)
    budget = replace(budget, n_shared=store.notes["n_shared"])
    variation = config.call(Variation)
    train = Questions(store, rows["val" if config.debug_val_only else "train"], collator, budget, variation)
    val, test = (Questions(store, rows[part], collator, budget) for part in ("val", "test"))
    if not len(train):
        raise UserError(f"{config.data_dir} has no rows to train on. Check the file, and its split column.")

    weights = None if config.dry_run else ranks.on_main(opened.hash_weights)
    block = require("transformers.modeling_layers", "the encoder").GradientCheckpointingLayer
    defaults = {"question": config.question, "type": config.question_type, "options": store.notes["options"]}
    defaults["sorts_keys"] = sorts_keys
    task_model = TaskModel(
        module=model,
        blocks=[layer for layer in model.encoder.modules() if isinstance(layer, block)],
        weight_of=None,
        write=partial(opened.write, defaults=defaults),
        read=_read_model,
        identity={"weights": weights, "sorts_keys": sorts_keys, **asdict(own)},
        part_rates={"heads": config.head_lr},
    )
    identity = {"data": store.fingerprint, "n_examples": len(train)}
    data = TaskData(
        train=train,
        val={"val": val},
        seed=config.seed,
        examples_per_batch=config.batch_size,
        identity=identity,
        fits=budget.fits,
    )
    task = Task(task_model, data, preloaded, _NOT_COMPARED, is_likelihood=False, spike_floor=_SPIKE_FLOOR)
    return task, val, test


def _read_model(folder: Path) -> WeightOf:
    weights = open_decision_model(folder, Config()).model.state_dict()
    return lambda name, shape: weights[name]

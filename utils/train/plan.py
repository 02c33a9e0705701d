"""What a run will do: its length, which examples each rank reads, and at what learning rate."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from configurator import Config
from utils.data.order import shuffled
from utils.errors import UserError
from utils.train.checkpoints import saved_steps
from utils.train.folder import FREE_SETTINGS
from utils.train.interfaces import Examples, Task
from utils.train.parallel import pick_dtype, shard_count
from utils.train.ranks import Ranks


@dataclass(frozen=True)
class Deal:
    """Deals examples to the micro-steps of a group of ranks: all ranks, or with staged data, one node's."""

    rank: int
    size: int
    per_batch: int

    def hand(self, examples: np.ndarray, sizes: np.ndarray, n_micro_steps: int | None = None) -> list[np.ndarray]:
        """This rank's micro-batches. All ranks get equally many, so some may be empty.

        Dealt from the longest down, to and fro, so that no rank waits long for another.
        """
        n_batches = self.size * (n_micro_steps or math.ceil(len(examples) / (self.per_batch * self.size)))
        lap, seat = np.divmod(np.argsort(np.argsort(-sizes, kind="stable")), max(1, n_batches))
        owners = np.where(lap % 2, n_batches - 1 - seat, seat)
        ends = np.cumsum(np.bincount(owners, minlength=n_batches))
        return np.split(examples[np.argsort(owners, kind="stable")], ends)[self.rank : n_batches : self.size]


@dataclass(frozen=True)
class Order:
    n_examples: int
    per_step: int
    steps_per_epoch: int
    seed: int | None  # None: stored order

    def examples(self, data_step: int) -> tuple[int, np.ndarray]:
        """A step's epoch and examples. An epoch's last step is short."""
        epoch, step = divmod(data_step, self.steps_per_epoch)
        positions = np.arange(step * self.per_step, min((step + 1) * self.per_step, self.n_examples))
        return epoch, positions if self.seed is None else shuffled(positions, self.n_examples, self.seed, epoch)


@dataclass(frozen=True)
class Schedule:
    learning_rate: float
    min_lr: float
    warmup_iters: int
    decay_iters: int

    def __post_init__(self) -> None:
        if self.min_lr > self.learning_rate:
            raise UserError(f"min_lr={self.min_lr:g} is above learning_rate={self.learning_rate:g}. Lower min_lr.")

    def rate(self, step: int) -> float:
        """A linear warm-up, then half a cosine down to `min_lr`."""
        if step < self.warmup_iters:
            return self.learning_rate * (step + 1) / (self.warmup_iters + 1)
        if step >= self.decay_iters:
            return self.min_lr
        progress = (step - self.warmup_iters) / (self.decay_iters - self.warmup_iters)
        return self.min_lr + (self.learning_rate - self.min_lr) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Plan:
    n_steps: int
    per_step: int  # examples, over all ranks
    order: Order
    deal: Deal
    val_deal: Deal
    schedule: Schedule
    dtype: str
    n_shards: int
    n_params: int
    n_trained_params: int
    identity: dict[str, Any]  # all that a resumed run must agree on
    summary: str

    def hands(self, train: Examples, first_step: int, n_micro_steps: int) -> Iterator[tuple[int, np.ndarray]]:
        """The epoch and examples of each of this rank's micro-batches, from a step on."""
        for epoch, examples in map(self.order.examples, itertools.count(first_step)):
            yield from ((epoch, hand) for hand in self.deal.hand(examples, train.sizes(examples, epoch), n_micro_steps))

    def estimate(self, task: Task, grad_checkpointing: bool) -> str:
        batch = task.train.largest_batch(task.examples_per_batch)
        state = (4 * self.n_params + 12 * self.n_trained_params) / self.n_shards / 1e9  # gradient, two moments
        activations = task.activation_bytes(batch, 4 if self.dtype == "float32" else 2, grad_checkpointing) / 1e9
        return (
            f"largest micro-batch: {batch}\nmemory estimate for each rank: {state + activations:.2f} GB "
            f"({state:.2f} for weights, gradients and optimizer; {activations:.2f} for activations and logits)"
        )


def make_plan(config: Config, ranks: Ranks, task: Task) -> Plan:
    _check_settings(config, task)
    val_deal = deal = Deal(ranks.rank, ranks.size, task.examples_per_batch)
    if task.is_staged:
        if len({ranks.nodes.count(node) for node in ranks.nodes}) > 1:
            raise UserError("local_data_shard_dir needs equally many ranks on each node. Set --ntasks-per-node.")
        deal = Deal(ranks.on_this_node.index(ranks.rank), len(ranks.on_this_node), task.examples_per_batch)
    per_rank = task.examples_per_batch * config.gradient_accumulation_steps
    shares = ranks.gather(len(task.train))
    steps_per_epoch = math.ceil(max(shares) / (per_rank * deal.size))
    order = Order(len(task.train), per_rank * deal.size, steps_per_epoch, config.seed if config.shuffle_data else None)
    by_epochs = None if config.epochs is None else math.ceil(round(config.epochs * steps_per_epoch, 6))
    n_steps = min((limit for limit in (config.max_iters, by_epochs) if limit is not None), default=steps_per_epoch)
    if by_epochs is not None and config.max_iters is not None:
        ranks.say("note: max_iters and epochs are both set, and the sooner ends the run; set either to None")
    if config.warmup_iters > n_steps > 0:
        ranks.say(f"note: the run ends within its warm-up of {config.warmup_iters:,} steps, below learning_rate")
    if max(shares) > 1.1 * min(shares) + 1:
        ranks.say(f"warning: nodes hold from {min(shares):,} to {max(shares):,} examples, so many steps are short")
    min_lr = config.learning_rate / 10 if config.min_lr is None else config.min_lr
    schedule = Schedule(config.learning_rate, min_lr, config.warmup_iters, n_steps)

    dtype = pick_dtype(config.dtype, ranks.device)
    strategy = config.sharding_strategy if config.fsdp else "no_shard"
    n_shards = shard_count(ranks, strategy, config.shard_group_size)
    if not config.fsdp and "sharding_strategy" in config.given and config.sharding_strategy != "no_shard":
        ranks.say("note: sharding_strategy has no effect without --fsdp=True")
    if config.fsdp and ranks.size == 1:
        ranks.say("note: fsdp has no effect in one process")

    global_batch = config.batch_size * config.gradient_accumulation_steps * ranks.size
    identity = {name: config[name] for name in config if name not in FREE_SETTINGS | task.covered_settings}
    identity |= task.identity | {
        "the global batch (batch_size x gradient_accumulation_steps x ranks)": global_batch,
        "the number of nodes that share the data (local_data_shard_dir)": ranks.n_nodes if task.is_staged else 1,
        "dtype": dtype,
        "min_lr": min_lr,
    }
    n_params = sum(parameter.numel() for parameter in task.model.parameters())
    n_trained = sum(parameter.numel() for parameter in task.model.parameters() if parameter.requires_grad)
    layout = f"FSDP {strategy}" if n_shards > 1 else "DDP" if ranks.size > 1 else "one process"
    summary = (
        f"{n_params:,} parameters{f', {n_trained:,} of them trained' if n_trained < n_params else ''}; "
        f"{dtype} on {ranks.device.type}, {layout}\n"
        f"{n_steps:,} steps ({n_steps / steps_per_epoch:,.2f} epochs) of {global_batch} rows: batch_size "
        f"{config.batch_size} x accumulation {config.gradient_accumulation_steps} x ranks {ranks.size}"
    )
    per_step = per_rank * ranks.size
    return Plan(
        n_steps, per_step, order, deal, val_deal, schedule, dtype, n_shards, n_params, n_trained, identity, summary
    )


def _check_settings(config: Config, task: Task) -> None:
    source, out_dir = task.preloaded_from, Path(config.out_dir).resolve()
    if source and out_dir in (source.resolve(), source.resolve().parent):
        raise UserError(f"out_dir={config.out_dir} holds the model that this run starts from. Use a new out_dir.")
    if config.preload_optimizer and not (
        source and source.name == "model" and saved_steps(source.parent / "checkpoints")
    ):
        raise UserError("preload_optimizer needs a finished run's folder, with its checkpoints, as preload_checkpoint.")
    if config.overwrite and (config.eval_only or config.resume is True):
        raise UserError("overwrite would discard the run that eval_only or resume=True is to read. Leave one out.")
    if config.eval_only and not len(task.val["val"]):
        raise UserError("eval_only needs validation rows. Prepare the data with val_fraction above 0.")
    if config.spike_factor is not None and config.spike_factor <= 1:
        raise UserError(f"spike_factor={config.spike_factor} would call every step a spike. Try 1.8.")

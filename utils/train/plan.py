"""What a run will do, worked out from its settings: its length, its batches, its learning rate and its ranks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import funcy

from ..errors import UserError
from ..settings import Config
from .hardware import pick_dtype
from .order import BatchIndices, BatchSampler, Order, PackedOrder
from .parallel import shard_count
from .ranks import Ranks
from .task import ExampleSource, Task, TaskData

_WARMUP_SHARE = 0.05
_STABLE_SHARE = 0.8
# A resumed run may change these, which leave the sequence of updates as it is.
_FREE_SETTINGS = frozenset(
    """out_dir resume overwrite dry_run eval_only device compile grad_checkpointing memory_check fsdp
    sharding_strategy shard_group_size master_addr master_port join_timeout_seconds
    save_interval save_minutes keep_checkpoints step_save_iters max_rollbacks
    eval_interval eval_iters log_interval wandb_log wandb_project wandb_run_name wandb_dir debug_gradients report
    full_validation csv_log tensorboard_log cache_dir local_cache_dir model_cache_loss_name decoder""".split()  # noqa: SIM905
)
# Of these it compares what they lead to: the data, the weights, the global batch and the schedule.
_COMPARED_BY_RESULT = frozenset(
    """data_dir columns encoding split_by_name preload_checkpoint dtype
    batch_size gradient_accumulation_steps max_iters epochs lr_decay_iters min_lr""".split()  # noqa: SIM905
)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """utils/train/settings.py explains the fields."""

    lr_schedule: str
    learning_rate: float
    min_lr: float | None
    target_lr: float | None
    warmup_iters: int | None
    warmup_ratio: float | None  # if given, it takes the place of `warmup_iters`
    stable_iters: int | None
    decay_iters: int  # shares are of this, so a run that is extended keeps its schedule

    def __post_init__(self) -> None:
        if self.lr_schedule != "constant" and (self.min_lr or 0) > self.learning_rate:
            raise UserError(f"min_lr={self.min_lr:g} is above learning_rate={self.learning_rate:g}. Lower min_lr.")
        if (self.lr_schedule == "converging") != (self.target_lr is not None):
            raise UserError("lr_schedule=converging and target_lr need each other. Give both, or neither.")
        if self.lr_schedule != "wsd" and self.stable_iters is not None:
            raise UserError(
                f"lr_schedule={self.lr_schedule} ignores stable_iters. Leave it out, or use --lr_schedule=wsd."
            )

    def with_peak(self, peak: float) -> Self:
        """For a part of the model with a rate of its own, whose floor keeps its proportion."""
        has_floor = self.min_lr is not None and self.learning_rate > 0
        return replace(
            self, learning_rate=peak, min_lr=peak * ((self.min_lr or 0) / self.learning_rate) if has_floor else None
        )

    @property
    def floor(self) -> float:
        if self.target_lr is not None:
            return self.target_lr
        if self.lr_schedule == "constant":
            return self.learning_rate
        return self.learning_rate / 10 if self.min_lr is None else self.min_lr

    @property
    def ends_at_zero(self) -> bool:
        return self.floor == 0 < self.learning_rate

    @property
    def warmup(self) -> int:
        if self.warmup_ratio is None:
            return int(_WARMUP_SHARE * self.decay_iters) if self.warmup_iters is None else self.warmup_iters
        return math.ceil(round(self.warmup_ratio * self.decay_iters, 6))

    @property
    def decay_start(self) -> int:
        if self.lr_schedule == "wsd" and self.stable_iters is None:
            return self.warmup + int(_STABLE_SHARE * max(0, self.decay_iters - self.warmup))
        return self.warmup + (self.stable_iters or 0)

    def rate(self, step: int) -> float:
        if step < self.warmup:
            return self.learning_rate * (step + 1) / (self.warmup + 1)
        if step < self.decay_start:
            return self.learning_rate
        if step >= self.decay_iters:
            return self.floor
        done = (step - self.decay_start) / (self.decay_iters - self.decay_start)
        left = (1 + math.cos(math.pi * done)) / 2 if self.lr_schedule in ("cosine", "converging") else 1 - done
        return self.floor + (self.learning_rate - self.floor) * left

    def notes(self, n_steps: int) -> Iterator[str]:
        if self.warmup > n_steps > 0:
            yield f"the run ends within its warm-up of {self.warmup:,} steps, below learning_rate: lower warmup_iters"
        elif self.warmup > self.decay_iters > 0:
            yield "lr_decay_iters lies within the warm-up, so the rate drops to min_lr as soon as that ends"
        elif self.stable_iters and self.decay_start >= n_steps:
            yield "the run ends within stable_iters, so its learning rate never decays"
        if self.lr_schedule in ("constant", "converging") and self.min_lr is not None:
            yield f"min_lr has no effect with lr_schedule={self.lr_schedule}"


@dataclass(frozen=True, kw_only=True)
class Plan:
    n_steps: int
    n_micro_steps: int
    order: Order
    sampler: BatchSampler
    schedule: Schedule
    validates_fully: bool  # after each epoch and at the end
    dtype: str
    n_shards: int
    identity: dict[str, Any]  # all that a resumed run must agree on

    def micro_batches(self, train: ExampleSource, first_step: int) -> Iterator[BatchIndices]:
        """This rank's, from a step on."""
        for epoch, examples in map(self.order.examples, itertools.count(first_step)):
            batches = self.sampler.micro_batches(examples, train.sizes(examples, epoch), self.n_micro_steps)
            yield from (BatchIndices(epoch, batch, i == len(batches)) for i, batch in enumerate(batches, 1))


def make_plan(config: Config, ranks: Ranks, task: Task) -> Plan:
    sampler = _sampler(task.data, ranks)
    order = _order(task.data, ranks, sampler.size * config.gradient_accumulation_steps, config.shuffle_data)
    limits = [n for n in (config.max_iters, config.epochs and order.steps_for(config.epochs)) if n is not None]
    n_steps = min(limits, default=order.steps_per_epoch)
    # Of the two ways to give the warm-up, the later one counts, so that a flag overrides a config file.
    stated = config.stated(name for name in config.given if name in ("warmup_iters", "warmup_ratio"))
    warmups = [name for name, value in stated.items() if value or name not in config.restored]
    schedule = config.call(
        Schedule,
        warmup_ratio=config.warmup_ratio if warmups[-1:] == ["warmup_ratio"] else None,
        decay_iters=n_steps if config.lr_decay_iters is None else config.lr_decay_iters,
    )
    patience = config.early_stopping_patience
    # Otherwise a full validation would take longer than the run.
    is_worth_it = n_steps >= order.steps_per_epoch and not task.is_online
    dtype = pick_dtype(config.dtype, ranks.device)
    identity = funcy.omit(dict(config), {*_FREE_SETTINGS, *_COMPARED_BY_RESULT, *task.not_compared})
    identity |= task.data.identity | task.model.identity
    identity |= {
        "trainer": config.script.name,
        "global_batch": config.batch_size * config.gradient_accumulation_steps * ranks.size,
        "n_data_shares": ranks.n_nodes if task.data.is_staged else 1,
        "dtype": dtype,
        "min_lr": schedule.floor,
    }
    notes = {
        "max_iters and epochs are both set, and the sooner ends the run; set either to None": len(limits) == 2,
        "early_stopping_patience counts epochs, and this run has too few to stop early": (
            patience and n_steps <= (patience + 1) * order.steps_per_epoch
        ),
        f"of warmup_iters and warmup_ratio the later counts, for {schedule.warmup:,} steps": (
            config.warmup_iters and config.warmup_ratio is not None
        ),
        "sharding_strategy has no effect without --fsdp=True": (
            not config.fsdp and "sharding_strategy" in config.given and config.sharding_strategy != "no_shard"
        ),
        "fsdp has no effect in one process": config.fsdp and ranks.size == 1,
    }
    for note in (*funcy.compact(notes), *schedule.notes(n_steps)):
        ranks.say(f"note: {note}")
    by_default = bool(task.data.benchmarks or patience or (is_worth_it and not config.eval_only))
    return Plan(
        n_steps=n_steps,
        n_micro_steps=config.gradient_accumulation_steps,
        order=order,
        sampler=sampler,
        schedule=schedule,
        validates_fully=by_default if config.full_validation is None else config.full_validation,
        dtype=dtype,
        n_shards=shard_count(ranks, config.sharding_strategy if config.fsdp else "no_shard", config.shard_group_size),
        identity=identity,
    )


def _sampler(data: TaskData, ranks: Ranks) -> BatchSampler:
    if not data.is_staged:
        return BatchSampler(ranks.rank, ranks.size, data.examples_per_batch, data.fits)
    if len({ranks.nodes.count(node) for node in ranks.nodes}) > 1:
        raise UserError("Data on each node's own disk needs equally many ranks on each node. Set --ntasks-per-node.")
    return BatchSampler(ranks.on_this_node.index(ranks.rank), len(ranks.on_this_node), data.examples_per_batch)


def _order(data: TaskData, ranks: Ranks, batches_per_step: int, shuffle: bool) -> Order:
    shares = ranks.gather(len(data.train))
    if max(shares) > 1.1 * min(shares) + 1:
        ranks.say(f"warning: nodes hold from {min(shares):,} to {max(shares):,} examples, so many steps are short")
    seed = data.seed if shuffle else None
    if data.positions_per_batch:
        budget = data.positions_per_batch * batches_per_step
        return PackedOrder(data.train, budget, seed, lambda n_steps: max(ranks.gather(n_steps)))
    per_step = data.examples_per_batch * batches_per_step
    return Order(len(data.train), per_step, math.ceil(max(shares) / per_step), seed)

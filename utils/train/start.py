"""Put a run together from a trainer's settings and its task. The parts get only the values that they need."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import hub
from ..errors import UserError, require
from ..files import sole_writer
from ..settings import Config
from . import hardware
from .checkpoints import Checkpoints, load_newest
from .compiling import compiles
from .folder import FORMAT, RunFolder, RunRecord, saved_steps, shipped_configs
from .optimizer import MakeOptimizer, Muon, Optimizer, adamw
from .parallel import ParallelModel, unsharded_weights
from .plan import Plan, make_plan
from .ranks import Ranks, StopSignals
from .recorder import Recorder
from .run import Run
from .task import Task, TaskData
from .validation import Validation


@contextmanager
def start_run(config: Config, ranks: Ranks, task: Task) -> Iterator[Run]:
    """Yield a run whose model holds its starting weights. Exit if this is a dry run, or the run is complete."""
    _check_settings(config, task)
    plan = make_plan(config, ranks, task)
    ranks.say(config.call(_summary, task, plan, ranks))
    if advice := hardware.precision_advice(ranks.device, config.dtype):
        ranks.say(f"note: {advice}")
    if config.dry_run:
        ranks.say(_memory_estimate(task, plan, ranks, config.grad_checkpointing))
        ranks.say("dry run: nothing was trained or written")
        raise SystemExit(0)
    hardware.tune(ranks.device, plan.dtype, is_sharded=plan.n_shards > 1)
    signals, folder = StopSignals(), Path(config.out_dir)
    with signals.caught(), hardware.explain_out_of_memory(), ExitStack() as lock:
        ranks.on_main(lambda: lock.enter_context(sole_writer(folder)))
        recorder = _resume_or_start(config, ranks, task, plan)
        plan = replace(plan, schedule=replace(plan.schedule, decay_iters=recorder.record.decay_iters))
        is_compiled = compiles(config.compile, ranks)
        model = config.call(ParallelModel, task.model, ranks, getattr(torch, plan.dtype), plan.n_shards, is_compiled)
        # Frozen weights aren't checkpointed: they are still those of the start.
        tensors: dict[str, Any] = {"model": {n: w.detach() for n, w in model.parameters.items() if w.requires_grad}}
        optimizer = None
        if not config.eval_only and config.report != "again":
            make = config.call(_optimizer_maker, task.model.blocks, plan.dtype)
            optimizer = Optimizer(model.parameters, make, config.weight_decay, config.grad_clip, task.model.part_rates)
            tensors["optimizer"] = optimizer.state()
            if config.preload_optimizer and task.preloaded and not recorder.resumes:
                _preload_optimizer(optimizer, task.preloaded.path, ranks)
            _rehearse(model, optimizer, task.data, with_largest_batch=config.memory_check or bool(config.compile))
        per_step = task.data.examples_per_batch * plan.n_micro_steps * ranks.size
        validation = config.call(
            Validation,
            task=task,
            model=model,
            signals=signals,
            subset_size=config.eval_iters and config.eval_iters * per_step,
            is_full=plan.validates_fully,
        )
        checkpoints = config.call(Checkpoints, folder / "checkpoints", ranks, tensors)
        run = config.call(Run, task, plan, ranks, model, optimizer, validation, checkpoints, recorder, signals)
        with run.recording():
            yield run


def _check_settings(config: Config, task: Task) -> None:
    has_val = len(task.data.val["val"]) > 0
    if config.preload_optimizer and not task.preloaded:
        raise UserError("preload_optimizer needs a finished run's folder, with its checkpoints, as preload_checkpoint.")
    if config.overwrite and (config.eval_only or config.resume is True):
        raise UserError("overwrite would discard the run that eval_only or resume=True is to read. Leave one out.")
    if config.eval_only and not has_val:
        raise UserError("eval_only needs validation rows. Hold some out, with val_fraction above 0.")
    if not config.early_stopping_patience:
        config.refuse(["early_stopping_min_delta"], "early_stopping_patience isn't set")
    elif not has_val:
        raise UserError("early_stopping_patience needs validation rows. Hold some out, with val_fraction above 0.")
    if config.full_validation is False and (config.early_stopping_patience or task.data.benchmarks):
        raise UserError("Early stopping and benchmarks come with full validations. Leave out full_validation=False.")
    if config.spike_factor is not None and config.spike_factor <= 1:
        raise UserError(f"spike_factor={config.spike_factor} would call every step a spike. Try 1.8.")


def _summary(task: Task, plan: Plan, ranks: Ranks, *, batch_size: int, sharding_strategy: str) -> str:
    n_params, n_trained = task.model.n_parameters(), task.model.n_parameters(only_trained=True)
    trained = f", {n_trained:,} of them trained" if n_trained < n_params else ""
    layout = f"FSDP {sharding_strategy}" if plan.n_shards > 1 else "DDP" if ranks.size > 1 else "one process"
    unit = "blocks, packed with whole rows" if task.data.positions_per_batch else "rows"
    return (
        f"{n_params:,} parameters{trained}; {plan.dtype} on {ranks.device.type}, {layout}\n"
        f"{plan.n_steps:,} steps ({plan.n_steps / plan.order.steps_per_epoch:,.2f} epochs) of "
        f"{plan.identity['global_batch']} {unit}: batch_size {batch_size} x accumulation "
        f"{plan.n_micro_steps} x ranks {ranks.size}"
    )


def _memory_estimate(task: Task, plan: Plan, ranks: Ranks, grad_checkpointing: bool) -> str:
    batch, model = task.data.largest_batch(), task.model
    n_values = model.n_parameters() + 3 * model.n_parameters(only_trained=True)  # a gradient and two moments
    unsharded = unsharded_weights(model.module, model.blocks)
    n_sharded = n_values - sum(weight.numel() for weight in unsharded)
    n_bytes = 4 * n_sharded / plan.n_shards + sum(weight.nbytes for weight in unsharded)
    bytes_per_value = 4 if plan.dtype == "float32" else 2
    parts = {
        "weights, gradients and optimizer": n_bytes / 1e9,
        "activations and logits": model.module.activation_bytes(batch, bytes_per_value, grad_checkpointing) / 1e9,
    }
    if ranks.device.type == "cpu":
        parts["the program"] = hardware.PROGRAM_GB
    listed = "; ".join(f"{size:.2f} for {name}" for name, size in parts.items())
    return f"largest micro-batch: {batch}\nmemory estimate for each rank: {sum(parts.values()):.2f} GB ({listed})"


def _resume_or_start(config: Config, ranks: Ranks, task: Task, plan: Plan) -> Recorder:
    """Refuse a run in the folder that had other settings, and exit if it is complete."""
    folder = RunFolder(Path(config.out_dir))
    new = RunRecord(
        n_steps=plan.n_steps,
        decay_iters=plan.schedule.decay_iters,
        started_from=task.preloaded.record | {"weights": plan.identity["weights"]} if task.preloaded else None,
        identity=plan.identity,
        hub_revisions=dict(hub.revisions),
        began_in_format=FORMAT,
        configs=list(shipped_configs(config.files)),
        given=list(config.given),
    )
    has_own_decay = config.lr_decay_iters is not None
    resumed = ranks.on_main(
        partial(folder.resumed_run, new, has_own_decay, config.resume, config.overwrite, config.eval_only)
    )
    is_complete = bool(resumed) and ranks.on_main(partial(folder.is_complete, plan.n_steps))
    if config.report == "again" and not is_complete:
        raise UserError(f"report=again needs a finished run, and {folder.path} holds none. Leave it out to train.")
    if is_complete and not config.eval_only and config.report != "again":
        ranks.say(f"The run in {folder.path} is complete. Unless it stopped early, a larger max_iters extends it.")
        raise SystemExit(0)
    if config.eval_only and not resumed and not task.preloaded:
        raise UserError(f"eval_only finds no run in {folder.path}. Check out_dir, or give --preload_checkpoint.")
    record = resumed or new
    if plan.schedule.ends_at_zero and record.decay_iters < record.n_steps and not config.eval_only:
        if has_own_decay:
            raise UserError(
                f"With min_lr=0, the rate is zero from lr_decay_iters={record.decay_iters} on, and the run has "
                f"{record.n_steps} steps. Set --lr_decay_iters={record.n_steps}."
            )
        ranks.say(f"The schedule had come down to zero, so it now ends at step {record.n_steps:,}.")
        record = replace(record, decay_iters=record.n_steps)
    plain = {name: value for name, value in plan.identity.items() if not isinstance(value, dict)}
    settled = {name: plain.get(name, value) for name, value in config.items()}
    if config.tensorboard_log:
        require("tensorboard", "tensorboard_log")
    return config.call(Recorder, folder.path, ranks, task, record, resumed is not None, settled)


def _optimizer_maker(
    blocks: list[nn.Module], dtype: str, *, optimizer: str, beta1: float, beta2: float
) -> MakeOptimizer:
    if optimizer == "adamw":
        return adamw(beta1, beta2)
    linears = (layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear))
    matrices = [layer.weight for layer in linears if layer.weight.requires_grad]
    if not matrices:
        raise UserError("optimizer=muon is for the blocks' matrices, and none of them trains. Use optimizer=adamw.")
    precision = torch.bfloat16 if dtype == "bfloat16" else torch.float32
    return partial(Muon, matrices=matrices, betas=(beta1, beta2), dtype=precision)


def _preload_optimizer(optimizer: Optimizer, model_folder: Path, ranks: Ranks) -> None:
    earlier = model_folder.parent / "checkpoints"
    steps = ranks.on_main(partial(saved_steps, earlier))
    if model_folder.name != "model" or not steps:
        raise UserError(f"preload_optimizer needs a finished run with its checkpoints, and {model_folder} is of none.")
    load_newest(earlier, steps[-1:], {"optimizer": optimizer.state()}, ranks, set_aside=False)


def _rehearse(model: ParallelModel, optimizer: Optimizer, data: TaskData, with_largest_batch: bool) -> None:
    """The largest batch shows a lack of memory now, and the compiler tunes its kernels to the first that it sees.

    DDP regroups gradients after a first pass, so even an empty one keeps resuming exact.
    """
    if with_largest_batch or model.ranks.size > 1:
        outputs = model((data.largest_batch() if with_largest_batch else data.train.batch([])).to(model.ranks.device))
        sum(x.sum() for x in (outputs.values() if isinstance(outputs, dict) else [outputs])).backward()  # type: ignore[union-attr]
        optimizer.zero_grad()

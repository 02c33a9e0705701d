"""Put a run together from a trainer's settings and its task. The parts get only the values that they need."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from configurator import Config

import torch

from utils import hub
from utils.errors import UserError
from utils.files import sole_writer
from utils.train import hardware
from utils.train.checkpoints import Checkpoints
from utils.train.folder import FORMAT, RunFolder, RunRecord, is_restart
from utils.train.interfaces import Task
from utils.train.logger import Logger
from utils.train.muon import Muon
from utils.train.optimizer import Optimizer, adamw
from utils.train.parallel import ParallelModel, compiles, unsharded_weights
from utils.train.plan import Plan, make_plan
from utils.train.ranks import Ranks
from utils.train.recorder import Recorder
from utils.train.resuming import shipped_configs
from utils.train.run import Run
from utils.train.saver import Saver
from utils.train.signals import StopSignals
from utils.train.validation import Validation


@contextmanager
def start_run(config: Config, ranks: Ranks, task: Task) -> Iterator[Run]:
    """Yield a run whose model holds its starting weights. Exit if this is a dry run, or the run is complete."""
    plan = make_plan(config, ranks, task)
    if advice := hardware.precision_advice(ranks.device, config.dtype):
        ranks.say(f"note: {advice}")
    if config.dry_run:
        ranks.say(_memory_estimate(task, plan, ranks, config.grad_checkpointing))
        ranks.say("dry run: nothing was trained or written")
        raise SystemExit(0)
    hardware.tune(ranks.device, plan.dtype, is_sharded=plan.n_shards > 1)
    signals = StopSignals()
    with signals.caught(), hardware.explain_out_of_memory(), ExitStack() as lock:
        ranks.on_main(lambda: lock.enter_context(sole_writer(Path(config.out_dir))))
        recorder = _recorder(config, ranks, task, plan)
        plan = replace(plan, schedule=replace(plan.schedule, decay_iters=recorder.record.decay_iters))
        model = _model(config, ranks, task, plan)
        optimizer = None if config.eval_only else _optimizer(config, task, plan, model, recorder.resumes)
        run = Run(
            task=task,
            plan=plan,
            ranks=ranks,
            model=model,
            optimizer=optimizer,
            validation=_validation(config, task, plan, model, signals),
            saver=_saver(config, model, optimizer),
            recorder=recorder,
            signals=signals,
            seed=config.seed,
            log_interval=config.log_interval,
            spike_factor=config.spike_factor,
            debug_gradients=config.debug_gradients,
        )
        with run.recording():
            yield run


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


def _recorder(config: Config, ranks: Ranks, task: Task, plan: Plan) -> Recorder:
    """For the run that the folder holds, or for a new one."""
    folder = RunFolder(Path(config.out_dir))
    new = RunRecord(
        n_steps=plan.n_steps,
        decay_iters=plan.schedule.decay_iters,
        started_from=task.preloaded.record if task.preloaded else None,
        identity=plan.identity,
        hub_revisions=dict(hub.revisions),
        began_in_format=FORMAT,
        configs=list(shipped_configs(config)),
        given=list(config.given),
    )
    has_own_decay = config.lr_decay_iters is not None
    resumed = ranks.on_main(
        partial(folder.resumed_run, new, has_own_decay, config.resume, config.overwrite, config.eval_only)
    )
    if resumed and not config.eval_only and ranks.on_main(partial(folder.is_complete, plan.n_steps)):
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
    logger = Logger(folder.path, plan.n_steps, config.csv_log, config.tensorboard_log)
    start_wandb = partial(
        logger.start_wandb,
        project=config.wandb_project,
        name=config.wandb_run_name or folder.path.name,
        folder=Path(config.wandb_dir or folder.path),
        run_id=record.id,
        settings=settled,
        is_needed=not resumed and not is_restart(),
    )
    return Recorder(
        ranks=ranks,
        folder=folder,
        record=record,
        resumes=resumed is not None,
        settings=settled,
        logger=logger,
        start_wandb=start_wandb if config.wandb_log else None,
        model=task.model,
        preloaded=None if config.eval_only else task.preloaded,
    )


def _model(config: Config, ranks: Ranks, task: Task, plan: Plan) -> ParallelModel:
    return ParallelModel(
        task.model.module,
        task.model.blocks,
        task.model.weight_of,
        ranks,
        getattr(torch, plan.dtype),
        plan.n_shards,
        reshard_after_forward=config.sharding_strategy != "shard_grad_op",
        grad_checkpointing=config.grad_checkpointing,
        compile=compiles(config.compile, ranks),
        tuned_blocks=task.model.tuned_blocks,
    )


def _optimizer(config: Config, task: Task, plan: Plan, model: ParallelModel, resumes: bool) -> Optimizer:
    make = adamw(config.beta1, config.beta2)
    if config.optimizer == "muon":
        dtype = torch.bfloat16 if plan.dtype == "bfloat16" else torch.float32
        make = partial(Muon, matrices=_block_matrices(task), betas=(config.beta1, config.beta2), dtype=dtype)
    optimizer = Optimizer(model.parameters, make, config.weight_decay, config.grad_clip, task.model.part_rates)
    if config.preload_optimizer and task.preloaded and not resumes:
        path = task.preloaded.path
        earlier = Checkpoints(path.parent / "checkpoints", model.ranks)
        if path.name != "model" or not earlier.steps():
            raise UserError(f"preload_optimizer needs a finished run with its checkpoints, and {path} is of none.")
        earlier.load_newest({"optimizer": optimizer.state()}, earlier.steps()[-1:], set_aside=False)
    # The largest batch shows a lack of memory now, and the compiler tunes its kernels to the first that it sees.
    # DDP regroups gradients after a first pass, so even an empty one keeps resuming exact.
    if config.memory_check or config.compile:
        _rehearse(model, task.data.largest_batch())
    elif model.ranks.size > 1:
        _rehearse(model, task.data.train.batch([]))
    optimizer.zero_grad()
    return optimizer


def _block_matrices(task: Task) -> list[torch.Tensor]:
    linears = (layer for block in task.model.blocks for layer in block.modules() if isinstance(layer, torch.nn.Linear))
    matrices: list[torch.Tensor] = [layer.weight for layer in linears if layer.weight.requires_grad]
    if not matrices:
        raise UserError("optimizer=muon is for the blocks' matrices, and none of them trains. Use optimizer=adamw.")
    return matrices


def _rehearse(model: ParallelModel, batch: Any) -> None:
    outputs = model(batch.to(model.ranks.device))
    sum(x.sum() for x in (outputs.values() if isinstance(outputs, dict) else [outputs])).backward()  # type: ignore[union-attr]


def _validation(config: Config, task: Task, plan: Plan, model: ParallelModel, signals: StopSignals) -> Validation:
    per_step = task.data.examples_per_batch * plan.n_micro_steps * model.ranks.size
    is_asked_for = bool(config.full_validation or task.data.benchmarks)
    return Validation(
        data=task.data,
        model=model,
        signals=signals,
        is_likelihood=task.is_likelihood,
        is_online=task.is_online,
        subset_size=config.eval_iters and config.eval_iters * per_step,
        interval=config.eval_interval,
        is_full=is_asked_for if config.eval_only else plan.validates_fully,
        patience=config.early_stopping_patience,
        min_delta=config.early_stopping_min_delta,
    )


def _saver(config: Config, model: ParallelModel, optimizer: Optimizer | None) -> Saver:
    # Frozen weights aren't checkpointed: they are still those of the start.
    trained = {name: weight.detach() for name, weight in model.parameters.items() if weight.requires_grad}
    return Saver(
        checkpoints=Checkpoints(Path(config.out_dir) / "checkpoints", model.ranks),
        tensors={"model": trained, "optimizer": optimizer.state()} if optimizer else {"model": trained},
        interval=config.save_interval,
        permanent_interval=config.step_save_iters,
        minutes=config.save_minutes,
        n_kept=config.keep_checkpoints,
        max_rollbacks=config.max_rollbacks if config.spike_factor else None,
    )

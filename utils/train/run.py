"""A run's loop: its steps, with validation, logging and checkpoints between them."""

import gc
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import UserError
from . import hardware
from .checkpoints import Checkpoints, Progress
from .folder import STOP_NOTE
from .optimizer import Optimizer
from .parallel import ParallelModel
from .plan import Plan
from .ranks import LOST_PEER, Interrupted, Ranks, StopSignals
from .recorder import Recorder
from .step import Speed, Step, prefetched
from .task import Task
from .validation import Measure, Validation

_GC_INTERVAL = 100  # a collection on one rank stalls all, so all collect at the same step
_MAX_SKIPPED_IN_A_ROW = 25
_IF_NOT_FINITE = "Lower learning_rate, or use --dtype=bfloat16 or float32."


@dataclass
class Run:
    """utils/train/start.py puts it together."""

    task: Task
    plan: Plan
    ranks: Ranks
    model: ParallelModel
    optimizer: Optimizer | None  # None: the run only evaluates
    validation: Validation
    checkpoints: Checkpoints
    recorder: Recorder
    signals: StopSignals
    _: KW_ONLY
    seed: int
    log_interval: int
    spike_factor: float | None
    debug_gradients: bool
    report: bool | str
    _progress: Progress = field(default_factory=Progress)
    _epochs: float = 0.0
    _has_stalled: bool = False
    _cleanup: ExitStack = field(default_factory=ExitStack)

    def steps(self, measure: Measure) -> Iterator[Step]:
        """Yield the steps that are left. The caller runs each one's micro-batches, then calls its `update`."""
        if self.report == "again":
            return
        if self.recorder.resumes:
            self._progress = self.checkpoints.restore(set_aside=self.optimizer is not None)
            self.ranks.say(f"resuming from step {self._progress.iter}")
        if self.optimizer is None:
            self._evaluate_only(measure)
            return
        self.recorder.begin(self._progress.iter)
        if self.spike_factor and not self.recorder.resumes:
            self.checkpoints.save(self._progress)  # something to roll back to
        self._measure_best_again(measure)
        yield from self._train(measure)
        self._finish(measure)

    def stop_if_asked(self) -> None:
        """For long work before the first step. Every rank must call this together."""
        self.signals.stop_if_asked(self.ranks)

    def unless_stopped(self, work: Callable[[], None]) -> None:
        """For each rank's own work before an update, such as a reward, which may hang. All must call this together."""
        self.ranks.each(partial(self.signals.unless_stopped, work))
        self.stop_if_asked()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Write summary.json, however the run ends."""
        gc.freeze()
        gc.disable()
        try:
            with self._cleanup, self._saving_on_a_stop():
                yield
                self.stop_if_asked()  # a rank that has left during the report is missed here
        except Interrupted:
            self._record_interruption()
            self.ranks.gather(None)  # a launcher kills the rest when the first rank exits
            raise
        except Exception as error:
            if LOST_PEER.search(str(error)) and self._stop_note.exists():
                self._record_interruption()
                raise Interrupted(int(self._stop_note.read_text())) from None
            self.recorder.end("failed", self._progress, self._epochs, str(error))
            raise
        else:
            self.recorder.end("early_stopped" if self._has_stalled else "complete", self._progress, self._epochs)
        finally:
            gc.enable()
            gc.unfreeze()

    @contextmanager
    def _saving_on_a_stop(self) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            if self.recorder.has_begun and self.optimizer and self._progress.iter:
                self.checkpoints.save(self._progress)
            raise

    def _train(self, measure: Measure) -> Iterator[Step]:
        n_steps, train = self.plan.n_steps, self.task.data.train
        speed = Speed(self.ranks, hardware.peak_flops(hardware.device_name(self.ranks.device), self.plan.dtype))
        indices = self.plan.micro_batches(train, self._progress.data_step)  # a rollback keeps its place in the data
        batches = self._cleanup.enter_context(closing(prefetched(train, indices, self.ranks.device)))
        started, n_made = 0.0, 0
        while (now := self._progress.iter) < n_steps:
            row = self._evaluate(measure)
            if self._has_stalled:
                return
            is_logged = bool(row) or now % self.log_interval == 0 or now == n_steps - 1
            step_started = time.perf_counter()
            started = started or step_started  # the first validation says nothing of the time that is left
            step = self._next_step(batches, speed, is_logged)
            yield step
            speed.seconds += time.perf_counter() - step_started
            n_made += 1
            if is_logged or not step.is_finite:
                seconds_left = (time.perf_counter() - started) / n_made * (n_steps - now - 1)
                row = {"iter": now, "epoch": self._epochs, **step.metrics, **row, **speed.report()}
                self.recorder.log(row, seconds_left)
            self._after(step)

    def _next_step(self, batches: Iterator[tuple[Any, bool]], speed: Speed, is_logged: bool) -> Step:
        assert self.optimizer
        progress, schedule, device = self._progress, self.plan.schedule, self.ranks.device
        # Dropout's random state is a function of the step, so there is none to store.
        seed = int(np.random.SeedSequence([self.seed, progress.data_step, self.ranks.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        by_part = {part: schedule.with_peak(peak) for part, peak in self.task.model.part_rates.items()}
        return Step(
            progress.iter,
            schedule.rate(progress.iter) * progress.lr_factor,
            {part: own.rate(progress.iter) * progress.lr_factor for part, own in by_part.items()},
            progress.loss_scale if self.plan.dtype == "float16" else 1.0,
            self.debug_gradients and is_logged,
            batches,
            self.model,
            self.optimizer,
            speed,
            lambda: self.signals.requests() | {"save": self.checkpoints.is_overdue()},
        )

    def _after(self, step: Step) -> None:
        """Count the step; then roll back, save or stop, as all ranks agree."""
        progress = self._progress
        progress.iter += 1
        self._epochs = self.plan.order.epochs_at(progress.data_step)
        progress.n_tokens += step.n_targets
        progress.n_cropped_tokens += step.n_cropped
        progress.count_step(step.is_finite)
        if not step.is_finite:
            self.ranks.say(f"warning: step {step.iter} isn't finite, and was not applied")
        if progress.n_skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            raise UserError(f"{progress.n_skipped_in_a_row} steps in a row weren't finite. {_IF_NOT_FINITE}")
        if self._is_spike(step):
            self._progress = self.checkpoints.roll_back(progress)
            self.recorder.rewind(self._progress.iter)
            self.ranks.say(
                f"warning: the loss spiked at step {step.iter}. Rolled back to step {self._progress.iter}, skipped the "
                "data in between, and halved the learning rate."
            )
        elif "save" in step.requests or self.checkpoints.is_scheduled(progress.iter):
            self.checkpoints.save(progress)
        if progress.iter % _GC_INTERVAL == 0:
            gc.collect()
        self.signals.stop_if_among(step.requests)

    def _is_spike(self, step: Step) -> bool:
        if not self.spike_factor or step.objective is None:
            return False
        watched = max(step.objective, self.task.spike_floor)
        return self._progress.is_spike(watched, self.spike_factor, self.plan.schedule.warmup)

    def _evaluate(self, measure: Measure) -> dict[str, float]:
        """Whatever is due before the coming step, or at the end."""
        progress = self._progress
        self._epochs = self.plan.order.epochs_at(progress.data_step)
        is_end = progress.iter >= self.plan.n_steps
        ends_epoch = self._epochs > 0 and self._epochs.is_integer()
        row = self.validation.whatever_is_due(measure, progress.iter, ends_epoch, is_end)
        if row:
            self.recorder.evaluation = dict(row)
        if self.validation.is_best(row, progress):
            self.recorder.write_model("best", self.model)
        if ends_epoch and not is_end:
            self._has_stalled = self.validation.has_stalled(row, progress, int(self._epochs))
        return row

    def _measure_best_again(self, measure: Measure) -> None:
        """If eval_iters has changed, the loss to beat is one of other rows."""
        best, n_rows = self.recorder.folder / "best", self.validation.n_judging_rows
        is_stale = self._progress.best_loss is not None and self._progress.n_judging_rows != n_rows
        self._progress.n_judging_rows = None if is_stale else n_rows
        if is_stale and self.ranks.on_main(best.exists):
            self.model.load(self.task.model.read(best), with_frozen=False)
            loss = self.validation.judging_loss(measure)
            self._progress = replace(self.checkpoints.restore(), best_loss=loss, n_judging_rows=n_rows)

    def _finish(self, measure: Measure) -> None:
        progress, best = self._progress, self.recorder.folder / "best"
        self.checkpoints.save(progress)  # first: the last validation can take longer than a job has left
        row = self.recorder.evaluation if self._has_stalled else self._evaluate(measure)
        self.checkpoints.save(progress)  # only what that has added to the progress
        if row:
            self.recorder.log({"iter": progress.iter, **row})
        if self._has_stalled:
            self.ranks.say(f"Stopping early: no gain since epoch {progress.gain_epoch}. best/ has the best model.")
        self.recorder.write_model("model", self.model)
        if 0 < progress.iter == progress.n_skipped:
            raise UserError(f"No step was finite, so the model is as it started. {_IF_NOT_FINITE}")
        if self.validation.is_full and progress.best_iter is not None and best.exists():
            if progress.best_iter != progress.iter:
                self.model.load(self.task.model.read(best), with_frozen=False)
                row = self.validation.full(measure, {})
            self.recorder.evaluation |= {f"best/{name}": row[name] for name in row if not name.startswith("val/")}
        self._stop_at_once_from_now()

    def _stop_at_once_from_now(self) -> None:
        """All that is left is the trainer's report, which the same command can make again."""
        self.stop_if_asked()
        self._cleanup.callback(self.signals.exit_at_once, None)
        self.signals.exit_at_once(self._leave)

    def _leave(self, signal_number: int) -> None:
        """The other ranks may lose this one before they have a signal of their own. The note tells them why."""
        own = self._stop_note.with_name(f"{STOP_NOTE}.{self.ranks.rank}")
        own.write_text(str(signal_number))
        own.replace(self._stop_note)
        self._record_interruption()

    @property
    def _stop_note(self) -> Path:
        return self.recorder.folder / STOP_NOTE

    def _record_interruption(self) -> None:
        self.recorder.end("interrupted", self._progress, self._epochs)
        self.ranks.say(f"Interrupted at step {self._progress.iter}. The same command goes on from there.")

    def _evaluate_only(self, measure: Measure) -> None:
        step = self._progress.iter
        self.recorder.evaluation = self.validation.whatever_is_due(measure, step, ends_epoch=False, is_end=True)
        row = {"iter": step, **self.recorder.evaluation}
        self.ranks.say(json.dumps(row))
        if not self.recorder.resumes:  # a trained run's folder is left as it is
            self.recorder.begin(step)
            self.recorder.log(row)

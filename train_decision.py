"""Train a model that gives a calibrated probability for each option of a question about a state.

$ python train_decision.py config/decision_small.py --data_dir=tickets.csv
$ torchrun --nproc_per_node=8 train_decision.py config/decision_large.py --data_dir=questions.jsonl
"""

from pathlib import Path
from typing import Literal

from configurator import Chance, Count, NonNegative, Positive, Share, Template, Verbatim, Whole, configure

from torch import Tensor

from utils.decision.batch import DecisionBatch
from utils.decision.model import is_right, loss_terms
from utils.decision.questions import TYPES, QuestionType
from utils.decision.report import calibrate_and_report
from utils.decision.task import open_decision_inputs
from utils.errors import exit_on_user_error
from utils.pages.report import page_if_it_fails
from utils.train.folder import settings_of_the_run
from utils.train.ranks import join_ranks
from utils.train.settings import *
from utils.train.start import start_run
from utils.train.task import Mean

# data and output
data_dir: str = "data/decisions"  # a JSONL, CSV or Parquet file, or a folder of them
out_dir: Template = "out/decision"  # the run folder; {name} stands for a setting's value
preload_checkpoint: str | None = None  # an earlier run; None: new heads on the encoder
columns: dict[str, str] | None = None  # for other field names: state=THEIR_NAME,label=THEIR_NAME
encoding: str | None = None  # of tables; None: UTF-8
question: Verbatim = ""  # for rows that have none; a preloaded run keeps its own
question_type: QuestionType = "choice"  # likewise; a score's options are ordered
options: list[str] | None = None  # likewise; None: every label in the data
val_fraction: Share = 0.2  # held out, unless a split column holds rows out: half to calibrate, and half to report
split_by_name: bool = True  # hold out files named val or test
cache_dir: str | None = None  # for the rows' index; None: data/cache
shuffle_data: bool = True  # a new order each epoch
seed: Whole = 1337  # of the heads, the data order and dropout
# batches
batch_size: Count = 32  # rows for each rank and micro-step; up to 8 questions on one long state count as one
gradient_accumulation_steps: Count = 1  # micro-steps in a step
max_tokens: Count = 16_384  # in a micro-batch; a step is cut into as many as that takes, by length
max_attn: Count = 8_388_608  # and its tokens times its longest sequence
# the options of choice rows, in training
shuffle_options: bool = True  # with their targets
options_per_row: Count | None = None  # a sample of so many, with those that the target has; None: all
rename_options: Chance = 0.0  # the share of rows whose options get neutral ids for names
# model; a preloaded one keeps its values, unless they are given
encoder: str = "answerdotai/ModernBERT-base"  # a hub id or a transformers folder
max_length: Count = 512  # tokens in a sequence; options that don't fit go on in another
early_state_tokens: Whole = 128  # of the state, in the question's sequence
chunk_tokens: Count = 512  # the rest is cut into chunks of so many
max_state_chunks: Whole = 8  # what comes after these isn't read, and is counted
chunk_positions: Literal["learned", "sinusoidal"] = "learned"  # how the markers tell chunks apart
options_apart: bool = False  # encode each option alone, once for a batch: far faster for a long, fixed list
head_width: Count = 256  # features in the head that scores the markers
head_layers: Count = 2  # in each, markers attend to the question's sequence and the chunks
# training the encoder; each run gives these anew
dropout: Share = 0.0  # in the encoder, wherever it has such a layer
freeze_encoder: bool = False  # train only the heads
# objective, for a target t and a prediction p
w_soft: NonNegative = 1.0  # CE(t, p)
w_hard: NonNegative = 0.3  # CE(argmax t, p)
w_brier: NonNegative = 0.3  # |p - t|^2
w_ord: NonNegative = 0.1  # the expected distance from argmax t, in score rows
w_conf: NonNegative = 0.2  # the confidence head's cross-entropy on whether argmax p is argmax t
# optimizer
max_iters: Whole | None = None  # steps in the run
epochs: Positive | None = None  # or passes over the data; with neither, one pass
learning_rate: NonNegative = 5e-5  # the encoder's peak
head_lr: NonNegative = 2e-4  # the heads'
min_lr: NonNegative | None = None  # where the decay ends, and head_lr in proportion; None: a tenth of the peak
warmup_iters: Whole | None = None  # steps of linear warm-up; None: a twentieth of the run
lr_decay_iters: Whole | None = None  # the step at which the decay ends; None: the last
beta1: Share = 0.9  # AdamW's decay of the mean gradient
beta2: Share = 0.98  # and of the mean squared gradient
weight_decay: NonNegative = 0.01  # not on norms and biases
grad_clip: NonNegative = 1.0  # the largest gradient norm; 0: no limit
spike_factor = 1.8

config = configure(globals(), restore=settings_of_the_run)


def _objective(outputs: dict[str, Tensor], batch: DecisionBatch) -> tuple[Mean, dict[str, Mean]]:
    logits, targets, types = outputs["logits"], batch.targets[: batch.n_targets], batch.types[: batch.n_targets]
    terms = loss_terms(logits, outputs["confidence"], targets, is_ordered=types == TYPES.index("score"))
    weights = {"soft": w_soft, "hard": w_hard, "brier": w_brier, "ord": w_ord, "conf": w_conf}
    n_rows = logits.new_full((), batch.n_targets)
    loss = Mean(sum(weights[name] * term.sum() for name, term in terms.items()), n_rows)
    metrics = {f"{name}_loss": Mean(term.sum(), n_rows) for name, term in terms.items()}
    metrics["accuracy"], metrics["cut_share"] = Mean(is_right(logits, targets).sum(), n_rows), Mean(batch.n_cut, n_rows)
    return loss, {"loss": loss, **metrics}


@exit_on_user_error()
def main() -> None:
    with config.call(join_ranks) as ranks:
        task, val, test = open_decision_inputs(config, ranks)
        with start_run(config, ranks, task) as run, page_if_it_fails(run):
            for step in run.steps(lambda batch: _objective(run.model(batch), batch)[1]):
                for batch in step.micro_batches():
                    step.backward(*_objective(run.model(batch), batch))
                step.update()
            if not eval_only:
                calibrate_and_report(Path(out_dir), ranks, val, test, run.plan.dtype, with_page=bool(report))


if __name__ == "__main__":
    main()

"""Tune a model on preference pairs, against its own cached losses as the reference.

$ torchrun train_dpo.py config/dpo_base.py --dpo_beta=5.0
$ python train_dpo.py --preload_checkpoint=out/pretrain --data_dir=data/pairs --loss_type=sigmoid
"""

from pathlib import Path
from typing import Literal

from configurator import Config, Count, NonNegative, Positive, Share, Template, Whole, configure

import torch
from torch import Tensor

from utils.data.batch import Batch
from utils.data.selection import LongRows, examples_of
from utils.errors import UserError, exit_on_user_error
from utils.gpt.legacy_settings import LEGACY_SETTINGS, PRETRAINING_ONLY, apply_legacy_settings
from utils.gpt.report import judge_of, trial_on_data, write_report
from utils.gpt.settings import *
from utils.gpt.task import Inputs, open_inputs
from utils.pages.report import page_if_it_fails
from utils.preference.losses import LOSSES, LossType, ScoredPairs, preference_loss, usual_settings
from utils.preference.reference import NoReference, Reference, load_reference, mean_losses
from utils.train.folder import settings_of_the_run
from utils.train.ranks import Ranks, join_ranks
from utils.train.run import Run
from utils.train.settings import *
from utils.train.start import start_run
from utils.train.task import Mean

# data and output
data_dir: str = "data/demo/pairs"  # pairs, made by prepare_memmap.py
out_dir: Template = "out/dpo_{loss_type}_beta{dpo_beta}"  # the run folder; {name} stands for a setting's value
preload_checkpoint: str | None = None  # the run, model folder, .pt file or hub id to tune: also the reference
batch_size: Count = 16  # rows for each rank and micro-step: two for each pair
gradient_accumulation_steps: Count = 1  # micro-steps in a step
shuffle_data: bool = True  # a new order of pairs each epoch
weights_multiplier: str | None = None  # draw data sets more or less often: "a:2;b:0.5"
filtered_indices_path: str | None = None  # train only on the rows in this file: {"train": [row, ...]}
seed: Whole = 1337  # of the data order
# row layout
block_size: Count | None = None  # positions in a row; None: the model's, or more if the data needs it
t_text: Whole | None = None  # of these, the most for a recording's prompt; None: the model's
t_audio: Count | None = None  # and the most for its audio, delay included; None: as for block_size
long_rows: LongRows = "auto"  # for a row that is too long; auto: cut if a length is given, or else leave_out
# objective
loss_type: LossType = "ipo"  # the preference loss; each brings its own beta and reduction: see docs/training.md
dpo_beta: Positive = 5.0  # higher keeps the policy closer to the reference
logp_reduction: Literal["mean", "sum"] = "mean"  # a row's log-probability, over its targets
label_smoothing: Share = 0.0  # the share of labels taken to be wrong; for sigmoid and robust
simpo_gamma: NonNegative | None = None  # the margin that simpo aims at; None: 0.5
sft_loss_scale: NonNegative = 0.0  # adds this multiple of the chosen side's mean loss
loss_clip_threshold: Positive | None = None  # leave out a pair while its chosen side's loss is above this
semantic_codebook_weight: Positive = 4.0  # of the semantic streams, against the coarse ones
last_codebook_weight: NonNegative = 0.5  # weights fall from 1 to this within each group
# report
reward: list[str] | None = None  # a judge for the report, of samples from before and after; it trains nothing
# reference cache
model_cache_loss_name: str = "reference"  # starts the cache file's name
cache_dir: str | None = None  # None: the data folder
eval_loss_batch_size: Count | None = None  # rows for each rank in the reference pass; None: batch_size
# what trains
lora_r: Whole | None = None  # an adapter's rank; None continues a preloaded adapter; 0 merges it and trains all
lora_alpha: Positive | None = None  # the adapter's output is scaled by lora_alpha / lora_r; None: twice lora_r
lora_dropout: Share = 0.0  # on the adapter's input; off in DPO, like all dropout
lora_targets: list[str] | None = None  # such as q_proj,v_proj; None: every projection in the blocks
freeze: list[str] | None = None  # patterns of parameter names, such as embeddings,layers.0,mlp.*_proj
# optimizer
max_iters: Whole | None = None  # steps in the run
epochs: Positive | None = None  # or passes over the data; with neither, one pass
learning_rate: NonNegative = 1e-5  # the peak
min_lr: NonNegative | None = None  # where the decay ends; None: a tenth of the peak
warmup_iters: Whole | None = None  # steps of linear warm-up; None: a twentieth of the run
lr_decay_iters: Whole | None = None  # the step at which the decay ends; None: the last
beta1: Share = 0.9  # AdamW's decay of the mean gradient
beta2: Share = 0.95  # and of the mean squared gradient
weight_decay: NonNegative = 0.0  # not on norms and biases
grad_clip: NonNegative = 1.0  # the largest gradient norm; 0: no limit


def _adjust(config: Config) -> None:
    apply_legacy_settings(config)
    if "do_ipo" not in config:  # such files were written against the defaults above, for either loss
        config.fill(usual_settings(config.loss_type, **config.stated(["logp_reduction"])))


config = configure(globals(), also=LEGACY_SETTINGS, adjust=_adjust, restore=settings_of_the_run)
with exit_on_user_error():
    _loss_of = config.call(preference_loss)


def _objective(
    losses: Tensor, ref_losses: Tensor, batch: Batch, weights: Tensor, clip: float | None
) -> tuple[Mean, dict[str, Mean]]:
    """Both losses are mean cross-entropies, (rows, streams). Row 2i is rejected, and row 2i + 1 is chosen."""
    pairs = ScoredPairs.of(losses, ref_losses, batch.counts, weights, logp_reduction)
    # With h = (log p - log ref) of the chosen side minus that of the rejected side,
    # ipo is (h - 1 / (2 beta))^2, and sigmoid is -log sigmoid(beta h).
    preference = _loss_of(pairs.logp - pairs.ref_logp)
    loss = preference + sft_loss_scale * pairs.chosen_loss  # (pairs,)
    is_clipped = pairs.chosen_loss > (clip or torch.inf)  # a NaN isn't, and so is seen

    metrics = {
        "loss": Mean.of(preference, where=~is_clipped),
        **pairs.metrics(dpo_beta),
        **{f"chosen_loss_{stream}": Mean.of(losses[1::2, i]) for i, stream in enumerate(batch.targets)},
        **({"clipped_share": Mean.of(is_clipped)} if clip else {}),
        "cut_share": Mean(batch.n_cut, batch.n_rows),
    }
    return Mean.of(loss, where=~is_clipped), metrics


@exit_on_user_error()
def main() -> None:
    _check_settings()
    judge = judge_of(reward)
    with config.call(join_ranks) as ranks:
        inputs = open_inputs(config, ranks, paired=True)
        weights = inputs.stream_weights
        with start_run(config, ranks, inputs.task) as run, page_if_it_fails(run):
            reference = _reference(run, ranks, inputs)

            def measure(batch: Batch) -> dict[str, Mean]:
                """Without clipping, so that every evaluation is of the same pairs."""
                losses = mean_losses(run.model(batch), batch)
                return _objective(losses, reference.losses(batch), batch, weights, clip=None)[1]

            for step in run.steps(measure):
                for batch in step.micro_batches():
                    losses = mean_losses(run.model(batch), batch)
                    if step.iter == 0:
                        reference.check(batch, losses)
                    loss, metrics = _objective(losses, reference.losses(batch), batch, weights, loss_clip_threshold)
                    step.backward(loss, metrics)
                step.update()
            if report and not eval_only:
                trial = trial_on_data(inputs.data, inputs.layout, ranks.device, not dummy_data, judge)
                write_report(run, trial, with_before=preload_strict)


def _reference(run: Run, ranks: Ranks, inputs: Inputs) -> Reference | NoReference:
    if lora_dropout or config.get("dropout"):
        ranks.say("note: dropout is off in DPO, or the policy would never match its reference")
    if not LOSSES[loss_type].has_reference:
        ranks.say(f"{loss_type} has no reference, so nothing is cached and the cache's settings have no effect")
        return NoReference()
    depends_on = inputs.start | {"data": inputs.data.fingerprint}
    folder, rows = Path(cache_dir or inputs.data.path), eval_loss_batch_size or batch_size
    every = {split: examples_of(inputs.data, split, inputs.layout, paired=True) for split in inputs.data.splits}
    streams = inputs.layout.shape.scored_streams
    return load_reference(run, every, streams, run.model, depends_on, folder, model_cache_loss_name, rows)


def _check_settings() -> None:
    if eval_only or not report:
        config.refuse(["reward"], "no report is written")
    if name := next((name for name in PRETRAINING_ONLY if config.get(name)), None):
        raise UserError(
            f"{name}={config[name]} is unsupported in DPO, whose rows must stay as the reference scored them. Set it "
            "to False. A pair's context is given when it is prepared: see docs/music.md."
        )
    for name in ("batch_size", "eval_loss_batch_size"):
        if (config[name] or 0) % 2:
            raise UserError(f"{name}={config[name]} counts rows, and a pair has two. Make it even.")


if __name__ == "__main__":
    main()

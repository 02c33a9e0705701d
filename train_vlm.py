"""Train a model that answers questions about images and video: a foveated one, or a public one through LoRA.

$ python train_vlm.py config/vlm_stage1.py --data_dir=photos/
$ torchrun --nproc_per_node=8 train_vlm.py config/vlm_lora_a.py --data_dir='shards/*.tar'
"""

from pathlib import Path
from typing import Literal

from configurator import Config, Count, NonNegative, Positive, Share, Template, Verbatim, Whole, configure

from torch import Tensor

from utils.errors import UserError, exit_on_user_error
from utils.pages.report import page_if_it_fails
from utils.preference.losses import LOSSES, LossType, ScoredPairs, preference_loss, usual_settings
from utils.preference.reference import NoReference, Reference, load_reference, mean_losses
from utils.train.folder import settings_of_the_run
from utils.train.ranks import join_ranks
from utils.train.run import Run
from utils.train.settings import *
from utils.train.start import start_run
from utils.train.task import Mean
from utils.vision.examples import VisionBatch
from utils.vision.report import write_vision_report
from utils.vision.task import VisionInputs, open_vision_inputs

# data and output
data_dir: str = "data/vision"  # a folder with metadata.jsonl, a table, or WebDataset shards
out_dir: Template = "out/vlm"  # the run folder; {name} stands for a setting's value
preload_checkpoint: str | None = None  # an earlier stage's run, or a public image-text model; None: a new foveated one
columns: dict[str, str] | None = None  # for other field names: caption=THEIR_NAME
encoding: str | None = None  # of tables; None: UTF-8
caption_prompt: Verbatim = "What is shown?"  # for rows that have no question; a preloaded run keeps its own
val_fraction: Share = 0.05  # held out, unless a split column holds rows out
split_by_name: bool = True  # hold out files and folders named val or test
skip_broken: bool = False  # leave out, and count, rows whose files can't be read or whose prompt doesn't fit
text_data: str | None = None  # further rows, with no image or video
text_ratio: Share | None = None  # their share of an epoch; None: each once
cache_dir: str | None = None  # for the rows' index and the reference's losses; None: data/cache
shuffle_data: bool = True  # a new order each epoch
seed: Whole = 1337  # of new weights and the data order
# batches
batch_size: Count = 16  # rows for each rank and micro-step: two for each pair
gradient_accumulation_steps: Count = 1  # micro-steps in a step
max_total_frames: Count = 256  # in a micro-batch; a step is cut into as many as that takes
block_size: Count | None = None  # positions in a row; None: the model's context
frame_rate: Positive = 1.0  # frames taken from each second of video
min_frames: Count = 1  # of a video
max_frames: Count = 64  # of a row, evenly spaced
# the foveated model; a preloaded one keeps its values, unless they are given
dino: str = "facebook/dinov2-small"  # the encoder
llm: str = "HuggingFaceTB/SmolLM2-135M"  # the language model
image_size: Count = 224  # frames are resized to this square
query_dim: Count = 384  # features in a query
deep_query: bool = True  # a query passes every encoder layer, not just the last
tracking: bool | None = None  # a glance starts from what the one before it saw; None: if a new model sees video
visual_scale: Positive = 0.14  # the size of a visual token, to match the embeddings
replicate_image_frames: Count = 1  # glances at a still image
coarse_only: bool = False  # use the static query alone
# training the foveated model; each run gives these anew
lambda_coarse: NonNegative = 0.0  # adds this multiple of the coarse pass's loss
freeze_dino: bool = False  # keep the encoder as it is
freeze_llm: bool = False  # keep the language model as it is
lr_connector: NonNegative | None = None  # the peak for the queries and the projection; None: learning_rate
lr_dino: NonNegative | None = None  # for the encoder
lr_llm: NonNegative | None = None  # for the language model
tuned_parts: Literal["both", "encoder"] = "both"  # what compile and grad_checkpointing apply to
# LoRA on a public model
lora_r: Whole | None = None  # an adapter's rank; None continues a preloaded adapter
lora_alpha: Positive | None = None  # the adapter's output is scaled by lora_alpha / lora_r; None: twice lora_r
lora_dropout: Share = 0.0  # on the adapter's input
lora_targets: list[str] | None = None  # such as q_proj,v_proj; None: every projection in the language layers
max_pixels_single: Count = 512 * 512  # in a row's one image
max_pixels_sequence: Count = 256 * 256  # in each frame of a row that has several
# preferences
dpo: bool = False  # tune on pairs; otherwise learn the replies, or a pair's chosen one
loss_type: LossType = "sigmoid"  # the preference loss; each brings its own beta and reduction
dpo_beta: Positive = 0.1  # higher keeps the policy closer to the reference
logp_reduction: Literal["mean", "sum"] = "sum"  # a row's log-probability, over its targets
label_smoothing: Share = 0.0  # the share of labels taken to be wrong; for sigmoid and robust
simpo_gamma: NonNegative | None = None  # the margin that simpo aims at; None: 0.5
sft_loss_scale: NonNegative = 0.0  # adds this multiple of the chosen side's mean loss
model_cache_loss_name: str = "reference"  # starts the cache file's name
# optimizer
max_iters: Whole | None = None  # steps in the run
epochs: Positive | None = None  # or passes over the data; with neither, one pass
learning_rate: NonNegative = 1e-4  # the peak
min_lr: NonNegative | None = None  # where the decay ends, and other rates in proportion; None: a tenth of the peak
warmup_iters: Whole | None = None  # steps of linear warm-up; None: a twentieth of the run
lr_decay_iters: Whole | None = None  # the step at which the decay ends; None: the last
beta1: Share = 0.9  # AdamW's decay of the mean gradient
beta2: Share = 0.95  # and of the mean squared gradient
weight_decay: NonNegative = 0.01  # not on norms and biases
grad_clip: NonNegative = 1.0  # the largest gradient norm; 0: no limit


def _adjust(config: Config) -> None:
    config.fill(usual_settings(config.loss_type, **config.stated(["logp_reduction"])))


config = configure(globals(), adjust=_adjust, restore=settings_of_the_run)
_FOR_DPO = ("loss_type", "dpo_beta", "logp_reduction", "label_smoothing", "simpo_gamma", "sft_loss_scale")


def _likelihood(outputs: dict[str, Tensor], batch: VisionBatch) -> tuple[Mean, dict[str, Mean]]:
    n_targets = batch.counts.sum()
    total = outputs["fine"].sum() + (lambda_coarse * outputs["coarse"].sum() if lambda_coarse else 0)
    return Mean(total, n_targets), {"loss": Mean(total, n_targets)}


def _preference(outputs: dict[str, Tensor], ref_losses: Tensor, batch: VisionBatch) -> tuple[Mean, dict[str, Mean]]:
    """As in train_dpo.py, with one stream."""
    losses, weights = mean_losses(outputs["fine"], batch), ref_losses.new_ones(1)
    pairs = ScoredPairs.of(losses, ref_losses, batch.counts, weights, logp_reduction)
    preference = config.call(preference_loss)(pairs.logp - pairs.ref_logp)
    metrics = {"loss": Mean.of(preference), "likelihood_accuracy": Mean.of(pairs.is_likelier())}
    return Mean.of(preference + sft_loss_scale * pairs.chosen_loss), metrics | pairs.metrics(dpo_beta)


def _passes(outputs: dict[str, Tensor], batch: VisionBatch) -> dict[str, Mean]:
    """What the foveated model adds to the log, when both of its passes have scored the text."""
    metrics = {"cut_share": Mean(batch.n_cut, batch.n_rows)}
    if "coarse" in outputs:
        n_glances = batch.visual[0]["is_glance"].sum()
        metrics |= {f"{name}_loss": Mean(outputs[name].sum(), batch.n_targets) for name in ("fine", "coarse")}
        metrics["attention_entropy"] = Mean(outputs["entropy"], n_glances)
        metrics["coarse_attention_entropy"] = Mean(outputs["coarse_entropy"], n_glances)
    return metrics


@exit_on_user_error()
def main() -> None:
    _check_settings()
    with config.call(join_ranks) as ranks:
        inputs = open_vision_inputs(config, ranks)
        with start_run(config, ranks, inputs.task) as run, page_if_it_fails(run):
            reference = _reference(run, inputs)

            def objective(outputs: dict[str, Tensor], batch: VisionBatch) -> tuple[Mean, dict[str, Mean]]:
                loss, metrics = (
                    _preference(outputs, reference.losses(batch), batch) if dpo else _likelihood(outputs, batch)
                )
                return loss, metrics | _passes(outputs, batch)

            for step in run.steps(lambda batch: objective(run.model(batch, with_coarse=True), batch)[1]):
                for batch in step.micro_batches():
                    outputs = run.model(batch, with_coarse=lambda_coarse > 0)
                    if step.iter == 0:
                        reference.check(batch, mean_losses(outputs["fine"], batch))
                    step.backward(*objective(outputs, batch))
                step.update()
            if report and not eval_only:
                ranks.on_main(
                    lambda: write_vision_report(Path(out_dir), inputs.splits["val"] or inputs.splits["train"])
                )


def _reference(run: Run, inputs: VisionInputs) -> Reference | NoReference:
    if not dpo or not LOSSES[loss_type].has_reference:
        return NoReference()
    most_frames = max(1, inputs.splits["train"].store.index["n_frames"].max())
    rows = min(batch_size, 2 * int(max_total_frames // most_frames))

    def summed(batch: VisionBatch) -> Tensor:
        return run.model(batch)["fine"]

    return load_reference(run, inputs.splits, ["text"], summed, inputs.start, inputs.cache, model_cache_loss_name, rows)


def _check_settings() -> None:
    for part in ("dino", "llm"):
        if config[f"freeze_{part}"] and config[f"lr_{part}"] is not None:
            print(f"note: lr_{part} has no effect with freeze_{part}=True")
    if not (compile or grad_checkpointing):
        config.refuse(["tuned_parts"], "neither compile nor grad_checkpointing is set")
    if not dpo:
        config.refuse([*_FOR_DPO, "model_cache_loss_name"], "dpo isn't set")
        return
    config.call(preference_loss)  # which checks its settings
    if lambda_coarse or lora_dropout:
        raise UserError("In DPO the policy must match its reference, so lambda_coarse and lora_dropout must be 0.")
    if batch_size % 2:
        raise UserError(f"batch_size={batch_size} counts rows, and a pair has two. Make it even.")


if __name__ == "__main__":
    main()

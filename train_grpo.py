"""Improve a model from a reward: draw prompts, sample a group for each, score the samples, update.

$ python train_grpo.py --preload_checkpoint=out/pretrain --prompts=data/demo/pairs --reward=pitch
$ torchrun --nproc_per_node=2 train_grpo.py config/grpo_digits.py
"""

from pathlib import Path
from typing import Literal

from configurator import Config, Count, NonNegative, Portion, Positive, Share, Template, Whole, configure

import numpy as np
import torch
from torch import Tensor

from utils.data.batch import to_device
from utils.errors import UserError, exit_on_user_error
from utils.gpt.online import open_online_inputs, reference_policy, require_gradient
from utils.gpt.report import Trial, write_report
from utils.gpt.rollouts import OnlineInputs, PromptBatch, RolloutMaker, Rollouts, heard_likelihoods
from utils.pages.report import logged_rows, page_if_it_fails
from utils.pages.verdict import online_faults
from utils.preference.losses import preference_loss, usual_settings
from utils.rewards.judges import Rewards, parse_rewards, unread_settings
from utils.rewards.settings import *
from utils.train.folder import settings_of_the_run
from utils.train.ranks import join_ranks
from utils.train.run import Run
from utils.train.settings import *
from utils.train.start import start_run
from utils.train.task import Mean

# prompts and output
prompts: str | None = None  # a file of them: one a line, or rows with a prompt field; or a data folder
data_dir: str = ""  # a data folder, whose prompts are taken if `prompts` isn't given
val_prompts: str | None = None  # to validate on; None: those that the prompts' split column or data folder holds out
val_fraction: Share = 0.1  # or else this share of them
chat: bool | None = None  # put each plain prompt into the chat template; None: if the model has one
cut_prompts: bool = False  # cut one that is longer than an audio model's t_text, in place of refusing it
out_dir: Template = "out/online_{objective}"  # the run folder; {name} stands for a setting's value
preload_checkpoint: str | None = None  # the run, model folder, .pt file or hub id to tune
speech_format: str | None = None  # orpheus, or a file like config/orpheus.json, for a checkpoint that has none stored
decoder: str | None = None  # file.py:function, which plays the codes of a model that has no codec
local_cache_dir: str | None = None  # copy that model to this folder, once on each node
batch_size: Count = 32  # rows for each rank and micro-step: whole groups
gradient_accumulation_steps: Count = 1  # micro-steps in a step
shuffle_data: bool = True  # a new order of prompts each epoch
seed: Whole = 1337  # of the order and the draws
block_size: Count | None = None  # positions in a row; None: the model's
# sampling
num_samples: Count = 8  # in a prompt's group
max_new_tokens: Count | Literal["auto"] | None = "auto"  # or frames; None: all that fit; auto: 256 for text
temperature: Positive = 1.0  # the objective scores at it too
coarse_temperature: Positive | None = None  # of the coarse streams; None: temperature, or 0 without hears_itself
top_k: Whole | None = None  # draw from only so many of the likeliest ids; None or 0: all
top_p: Portion = 1.0  # and of those, from the fewest that hold this much probability
guidance_scale: NonNegative = 1.0  # above 1, steer away from the empty prompt
sample_batch_size: Count | None = None  # samples at once, on each rank; None: batch_size
# besides the reward
eval_reward: list[str] | None = None  # a second judge, of the validation samples alone
cut_penalty: NonNegative = 0.0  # off the reward of a sample that reached the limit on length
repeat_penalty: NonNegative = 0.0  # off that of one that has an equal in its group
# objective
objective: Literal["grpo", "ipo", "sigmoid", "sft", "diffro"] = "grpo"  # see docs/training.md
scale_advantages: bool = True  # grpo: divide them by their group's standard deviation
kl_beta: NonNegative = 0.0  # grpo and diffro: the weight of the KL divergence from the start; 0.1 for a learnt reward
num_iterations: Count = 1  # updates on each step's samples
clip_epsilon: Positive = 0.2  # grpo: after the first of them, an id's probability ratio counts up to 1 +- this
pairs_per_prompt: Count | None = 1  # ipo, sigmoid, sft: a group's best so many, against its worst; None: half
dpo_beta: Positive = 5.0  # ipo and sigmoid: higher keeps the policy closer to the starting model
logp_reduction: Literal["mean", "sum"] = "mean"  # ipo and sigmoid: a row's log-probability, over its targets
semantic_codebook_weight: Positive = 4.0  # of the semantic streams, against the coarse ones
last_codebook_weight: NonNegative = 0.5  # weights fall from 1 to this within each group of streams
# what trains
lora_r: Whole | None = None  # an adapter's rank; None continues a preloaded adapter; 0 merges it and trains all
lora_alpha: Positive | None = None  # the adapter's output is scaled by lora_alpha / lora_r; None: twice lora_r
lora_targets: list[str] | None = None  # such as q_proj,v_proj; None: every projection in the blocks
freeze: list[str] | None = None  # patterns of parameter names, such as embeddings,layers.0,mlp.*_proj
# optimizer
max_iters: Whole | None = None  # steps in the run
epochs: Positive | None = None  # or passes over the prompts; with neither, one pass
learning_rate: NonNegative = 1e-5  # the peak
min_lr: NonNegative | None = None  # where the decay ends; None: a tenth of the peak
warmup_iters: Whole | None = None  # steps of linear warm-up; None: a twentieth of the run
lr_decay_iters: Whole | None = None  # the step at which the decay ends; None: the last
beta1: Share = 0.9  # AdamW's decay of the mean gradient
beta2: Share = 0.95  # and of the mean squared gradient
weight_decay: NonNegative = 0.0  # not on norms and biases
grad_clip: NonNegative = 1.0  # the largest gradient norm; 0: no limit


def _adjust(config: Config) -> None:
    if config.objective == "sigmoid":
        config.fill(usual_settings("sigmoid", **config.stated(["logp_reduction"])))
    if config.objective == "grpo" and any(name.startswith("learnt:") for name in config.reward or []):
        config.fill({"kl_beta": 0.1})  # a reward from few votes is easy to fool


config = configure(globals(), adjust=_adjust, restore=settings_of_the_run)


def _advantages(rewards: np.ndarray) -> np.ndarray:
    """(groups, group size) -> (rows,). A group of equal rewards gets exactly 0."""
    advantages = (rewards - rewards.mean(axis=1, keepdims=True)) * (np.ptp(rewards, axis=1, keepdims=True) > 0)
    if scale_advantages:
        advantages /= rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4
    return advantages.ravel().astype(np.float32)


def _objective(logp: Tensor, sampled_logp: Tensor, ref_logp: Tensor, rows: Rollouts) -> tuple[Mean, dict[str, Mean]]:
    """Of each drawn id, (targets,): its log-probability now, when it was drawn, and under the starting model."""
    weights = rows.target_weights

    def mean(values: Tensor, counts: Tensor | bool = True) -> Mean:
        return Mean((values * weights * counts).sum(), (weights * counts).sum())

    gap = ref_logp - logp
    kl = gap.exp() - gap - 1  # an estimate that is never negative
    metrics = {"entropy": mean(-sampled_logp)} | ({"kl": mean(kl)} if _has_reference() else {})
    if objective == "grpo":  # Shao et al. 2024, equation 3, as a mean over all of the step's ids
        advantages = to_device(_advantages(rows.rewards), logp.device)[rows.target_rows]
        ratio = (logp - sampled_logp).exp()
        clipped = ratio.clamp(1 - clip_epsilon, 1 + clip_epsilon)
        losses = -torch.minimum(ratio * advantages, clipped * advantages)
        loss = mean(losses + kl_beta * ratio * kl if kl_beta else losses)
        if num_iterations > 1:
            metrics["ratio_clipped_share"] = mean(clipped * advantages < ratio * advantages)
    elif objective == "sft":
        loss = mean(-logp, counts=torch.isin(rows.target_rows, rows.pairs(pairs_per_prompt)[:, 1]))
    else:
        pairs = rows.pairs(pairs_per_prompt)
        sides, ref_sides = (rows.by_row(each, logp_reduction)[pairs] for each in (logp, ref_logp))
        loss = Mean.of(config.call(preference_loss, loss_type=objective)(sides - ref_sides))
    return loss, {"loss": loss, **rows.metrics, **metrics}


def _diffro(
    logps: list[Tensor], ref_logps: list[Tensor], rewards: Tensor, rows: Rollouts
) -> tuple[Mean, dict[str, Mean]]:
    """Du et al. 2025: the reward itself has a gradient. Each stream has the log-probabilities (targets, ids)."""
    divergences = [(ref.exp() * (ref - own)).sum(dim=1) for own, ref in zip(logps, ref_logps, strict=True)]
    kl = rows.by_row(torch.cat(divergences), "mean")
    loss = Mean.of(kl_beta * kl - rewards)
    return loss, {"loss": loss, "reward": Mean.of(rewards), **rows.metrics} | ({"kl": Mean.of(kl)} if kl_beta else {})


@exit_on_user_error()
def main() -> None:
    _check_settings()
    if dry_run and not preload_checkpoint:
        config.call(Rewards, [*{*(reward or []), *(eval_reward or [])}], torch.device("cpu"))
        return print("The settings are sound. With no preload_checkpoint, there is no plan or memory estimate.")
    with config.call(join_ranks) as ranks:
        if top_k or top_p < 1 or guidance_scale != 1:
            ranks.say(
                "note: top_k, top_p and guidance change what is drawn, and the objective doesn't correct for that"
            )
        inputs = open_online_inputs(config, ranks, _has_reference())
        with start_run(config, ranks, inputs.task) as run, page_if_it_fails(run):
            precision = getattr(torch, run.plan.dtype)
            rewards = config.call(Rewards, reward, ranks.device, precision)
            eval_rewards = config.call(Rewards, eval_reward, ranks.device, precision) if eval_reward else None
            maker = config.call(RolloutMaker, run, inputs, rewards, eval_rewards, objective != "diffro")
            reference = reference_policy(inputs, ranks.device, precision) if _has_reference() else None
            warned: set[str] = set()

            def measure(batch: PromptBatch) -> dict[str, Mean]:
                (rows,) = maker.make([batch])
                surprise = -run.model(rows) * rows.target_weights
                return rows.metrics | {"entropy": Mean(surprise.sum(), rows.target_weights.sum())}

            for step in run.steps(measure):
                _warn(run, warned)
                rollouts = maker.make(list(step.inputs()), step.iter)
                fixed: list[tuple[Tensor, Tensor]] = []  # each micro-batch's sampled_logp and ref_logp
                for _ in range(num_iterations):
                    for i, rows in enumerate(step.micro_batches(rollouts)):
                        if objective == "diffro":
                            logps = run.model(rows, of_all_ids=True)
                            ref_logps = reference(rows, of_all_ids=True) if reference else logps
                            step.backward(*_diffro(logps, ref_logps, heard_likelihoods(maker, logps, rows), rows))
                            continue
                        logp = run.model(rows)
                        if i == len(fixed):
                            fixed.append((logp.detach(), reference(rows) if reference else logp.detach()))
                        step.backward(*_objective(logp, *fixed[i], rows))
                    step.update()
            if report and not eval_only:
                write_report(
                    run, _trial(inputs, [eval_rewards, rewards] if eval_rewards else [rewards]), with_before=True
                )
            elif not eval_only:
                _warn(run, warned)


def _trial(inputs: OnlineInputs, judges: list[Rewards]) -> Trial:
    """For the report, with draws that the run hasn't seen."""
    asked, note = inputs.sets["val"] or inputs.sets["train"], "With the run's sampling settings"
    fooled = " The model was tuned for this reward and may have fooled it: eval_reward adds another judge."
    caveat = "" if eval_reward else fooled
    split = "validation" if inputs.sets["val"] else "training"
    return Trial(inputs.layout, asked.requests, split, inputs.sampling, seed + 1, note, lambda _: judges, caveat, True)


def _has_reference() -> bool:
    return kl_beta > 0 or objective in ("ipo", "sigmoid")


def _warn(run: Run, warned: set[str]) -> None:
    """Once for each kind, as soon as a validation shows it."""
    if run.ranks.is_main:
        for metric, fault in online_faults([*logged_rows(Path(out_dir), limit=1), run.recorder.evaluation]).items():
            if metric not in warned:
                warned.add(metric)
                print(f"warning: {fault.headline}. {fault.advice}", flush=True)


def _check_settings() -> None:
    parse_rewards(reward)
    config.refuse(unread_settings([*{*(reward or []), *(eval_reward or [])}]), "no reward that is named reads it")
    config.refuse(["spike_factor"], "an online loss shows no spikes")
    if prompts:
        config.refuse(["data_dir"], "prompts is given")
    elif not data_dir:
        raise UserError("Name the prompts to tune on: --prompts=FILE, or --prompts=DATA_FOLDER.")
    if objective == "grpo":
        config.refuse(["pairs_per_prompt"], "objective=grpo weighs all of a group's samples")
    elif objective == "diffro":
        unread = ["pairs_per_prompt", "scale_advantages", "num_iterations", "cut_penalty", "repeat_penalty"]
        config.refuse([*unread, "asr_choices"], "objective=diffro")
        require_gradient(reward)
    else:
        config.refuse(["scale_advantages", "clip_epsilon"], f"objective={objective}")
        if kl_beta:
            raise UserError(f"kl_beta would have no effect, because objective={objective}. Set --kl_beta=0.")
    if objective not in ("ipo", "sigmoid"):
        config.refuse(["dpo_beta", "logp_reduction"], f"objective={objective}")
    if num_iterations == 1:
        config.refuse(["clip_epsilon"], "with num_iterations=1 every ratio is 1")
    if num_samples < 2 and objective != "diffro":
        raise UserError("A sample is judged against the others of its prompt. Set num_samples to 2 or more.")
    if batch_size % num_samples:
        raise UserError(f"batch_size={batch_size} counts rows, and a group has {num_samples}. Make it a multiple.")


if __name__ == "__main__":
    main()

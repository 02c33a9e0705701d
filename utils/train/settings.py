"""The machinery's settings. Every trainer takes them with `import *`, and they stay ordinary globals.

`plan.py` lists those that may change when a run is resumed.
"""

from typing import Literal

from ..settings import Count, NonNegative, Positive, Share, Template, Whole

# run
resume: Literal["auto"] | bool = "auto"  # auto goes on from the newest checkpoint; True needs one; False forbids one
overwrite: bool = False  # discard the run in out_dir and start again
dry_run: bool = False  # print the plan and a memory estimate, and train nothing
eval_only: bool = False  # evaluate the run in out_dir, or else the preloaded model, and train nothing
preload_optimizer: bool = False  # also take the optimizer's state from the run in preload_checkpoint
# optimizer and schedule
optimizer: Literal["adamw", "muon"] = "adamw"  # muon takes the blocks' matrices, and leaves the rest to AdamW
lr_schedule: Literal["cosine", "linear", "constant", "wsd", "converging"] = "cosine"  # wsd: stable, then linear
target_lr: Positive | None = None  # converging takes each part's rate, from above or below, to this one
warmup_ratio: Share | None = None  # the warm-up as a share of the run, in place of warmup_iters
stable_iters: Whole | None = None  # wsd's steps at the peak; None: 80% of those after the warm-up
early_stopping_patience: Count | None = None  # stop after so many epochs with no better full validation loss
early_stopping_min_delta: NonNegative = 0.0  # the least fall in that loss that counts as better
# hardware
device: str = "auto"  # auto takes CUDA, then MPS, then the CPU
dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of matrix products; weights stay float32
compile: Literal["auto"] | bool = False  # the blocks, in a minute or so; auto: on CUDA, if a compiler works
grad_checkpointing: bool = False  # recompute each block in the backward pass, to save memory
memory_check: bool = True  # try the largest micro-batch at start-up
# cluster
fsdp: bool = False  # shard weights, gradients and optimizer over the ranks
sharding_strategy: Literal["full_shard", "shard_grad_op", "hybrid_shard", "no_shard"] = "full_shard"  # with fsdp
shard_group_size: Count | None = None  # ranks that share a copy of the model in hybrid_shard; None: a node's
master_addr: str | None = None  # None: the launcher's choice
master_port: Count | None = None  # None: the launcher's choice
join_timeout_seconds: Positive = 300.0  # how long to wait for every rank at start-up
# checkpoints
save_interval: Whole = 1000  # steps between checkpoints; 0: none by step
save_minutes: Positive | None = 30.0  # also save when this long has passed since the last checkpoint
keep_checkpoints: Count = 2  # older ones are deleted
step_save_iters: Whole = 0  # steps between permanent checkpoints; 0: none
spike_factor: Positive | None = None  # roll back when the loss jumps by this factor; 1.8 is usual
max_rollbacks: Whole = 3  # one more spike stops the run
# evaluation and logging
eval_interval: Whole = 250  # steps between evaluations; 0: only at the end
eval_iters: Count | None = 20  # global batches in the fixed validation subset; None: the whole split
full_validation: bool | None = None  # on the whole split, after each epoch and at the end; None: if an epoch passes
log_interval: Count = 10  # steps between lines of metrics
report: bool | Literal["again"] = True  # at the end, write report.html; again: only that, for a finished run
csv_log: bool = False  # also write metrics.csv
tensorboard_log: bool = False  # also write events to tensorboard/ in out_dir
wandb_log: bool = False  # also log to Weights & Biases; WANDB_MODE=offline needs no account
wandb_project: str = "nanopref"  # the project there
wandb_run_name: Template | None = None  # None: the name of out_dir
wandb_dir: str | None = None  # None: inside out_dir
# debugging
debug_gradients: bool = False  # log each layer's gradient norm
debug_val_only: bool = False  # train on the validation split, to see that the loop can fit it

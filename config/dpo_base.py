# The demo: tune the model of pretrain_base.py to stop fumbling notes.
data_dir = "data/demo/pairs"
preload_checkpoint = "out/pretrain"
out_dir = "out/dpo_{loss_type}_beta{dpo_beta}"
wandb_run_name = "dpo_{loss_type}_beta{dpo_beta}"
loss_type = "sigmoid"
dpo_beta = 2.0
logp_reduction = "mean"
sft_loss_scale = 0.5
batch_size = 32
max_iters = 50
warmup_iters = 5
learning_rate = 3e-4
eval_interval = 25

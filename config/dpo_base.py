# The demo: tune the model of pretrain_base.py to prefer the right notes.
data_dir = "data/demo/pairs"
preload_checkpoint = "out/pretrain"
out_dir = "out/dpo_{loss_type}_beta{dpo_beta}"
wandb_run_name = "dpo_{loss_type}_beta{dpo_beta}"
batch_size = 32
max_iters = 100
warmup_iters = 10
learning_rate = 5e-5
eval_interval = 25

# One round of make_music.py: tune the model of pretrain_tunes.py on the best and the worst of its own samples.
data_dir = "out/tunes/round_1/pairs"
preload_checkpoint = "out/tunes/pretrained"
out_dir = "out/tunes_{loss_type}_beta{dpo_beta}"
wandb_run_name = "tunes_{loss_type}_beta{dpo_beta}"
loss_type = "sigmoid"
dpo_beta = 2.0
logp_reduction = "mean"
sft_loss_scale = 0.3
batch_size = 32
epochs = 2
learning_rate = 3e-4  # at 1e-3, a fifth of the melodies lose their length

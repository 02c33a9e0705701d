# Tune the model of pretrain_songs.py on pairs of windows, or of its own samples.
# python prepare_memmap.py --input=pairs.jsonl --like=out/songs --out_dir=data/song_pairs
data_dir = "data/song_pairs"
preload_checkpoint = "out/songs"
out_dir = "out/songs_{loss_type}_beta{dpo_beta}"
wandb_run_name = "songs_{loss_type}_beta{dpo_beta}"
loss_type = "sigmoid"
dpo_beta = 2.0
logp_reduction = "mean"
sft_loss_scale = 0.5
compile = "auto"
batch_size = 16
gradient_accumulation_steps = 2
epochs = 2
learning_rate = 3e-5  # a twentieth of pretraining's, as in dpo_tunes.py
eval_interval = 100

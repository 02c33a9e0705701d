# Tune the model of pretrain_speech.py on pairs of recordings.
# python prepare_memmap.py --input=pairs.jsonl --like=out/speech --out_dir=data/speech_pairs
data_dir = "data/speech_pairs"
preload_checkpoint = "out/speech"
out_dir = "out/speech_{loss_type}_beta{dpo_beta}"
wandb_run_name = "speech_{loss_type}_beta{dpo_beta}"
loss_type = "sigmoid"
dpo_beta = 5.0
logp_reduction = "mean"
sft_loss_scale = 0.5
batch_size = 32
max_iters = 200
epochs = 2  # or a few pairs would be learnt by heart
warmup_ratio = 0.1
learning_rate = 2e-5  # at 1e-4 aligned speech is drawn out, and at 5e-4 it is no longer understood
eval_interval = 100
log_interval = 25

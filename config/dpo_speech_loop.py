# One round of docs/tutorial.md: IPO on a model's own ranked samples, with that model as the reference.
out_dir = "out/speech_loop_{loss_type}_beta{dpo_beta}"
batch_size = 32
epochs = 3
warmup_iters = 10
learning_rate = 3e-4
last_codebook_weight = 0.0  # the last streams are mostly noise, by which pairs are easily memorised
sft_loss_scale = 0.1
log_interval = 50

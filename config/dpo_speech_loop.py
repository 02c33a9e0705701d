# One round of docs/tutorial.md: IPO on a model's own ranked samples, with that model as the reference.
out_dir = "out/speech_loop_{loss_type}_beta{dpo_beta}"
batch_size = 32
max_iters = 80
learning_rate = 2e-4
sft_loss_scale = 0.1
log_interval = 50

# Stage 3: DPO on pairs of answers.
data_dir = "data/answer_pairs"
preload_checkpoint = "out/vlm_stage2"
out_dir = "out/vlm_stage3_beta{dpo_beta}"
dpo = True
batch_size = 32
learning_rate = 1e-6
warmup_ratio = 0.1

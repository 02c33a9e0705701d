# Whisper teaches the voice of config/pretrain_voice.py to speak more clearly.
reward = "asr:openai/whisper-tiny"
whisper_seconds = 2.0
objective = "diffro"
kl_beta = 1.0  # keeps the voice, and keeps it from sounds that only Whisper understands
semantic_codebook_weight = 1.0
last_codebook_weight = 1.0
temperature = 0.6
num_samples = 1
batch_size = 16
learning_rate = 3e-4
lr_schedule = "linear"
min_lr = 0.0
warmup_iters = 5
max_iters = 600
eval_iters = 3
eval_interval = 200
log_interval = 25

# MiniLM, 23M parameters: for a CPU.
encoder = "sentence-transformers/all-MiniLM-L6-v2"
out_dir = "out/decision_small"
head_width = 128
head_layers = 1
learning_rate = 1e-4
head_lr = 5e-4
epochs = 3
warmup_ratio = 0.06
min_lr = 0.0
lr_schedule = "linear"

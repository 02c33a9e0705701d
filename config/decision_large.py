# ModernBERT-large, 395M parameters.
encoder = "answerdotai/ModernBERT-large"
out_dir = "out/decision_large"
max_length = 1024
head_width = 512
learning_rate = 3e-5
epochs = 3
warmup_ratio = 0.06

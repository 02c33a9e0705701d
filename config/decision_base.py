# ModernBERT-base, 149M parameters.
out_dir = "out/decision_base"
max_length = 1024
epochs = 3
warmup_ratio = 0.06

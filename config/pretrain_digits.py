# The first stage of docs/digits.md: spoken digits with augmented copies, and "word speaker" as the prompt.
data_dir = "data/digits"
out_dir = "out/digits"
batch_size = 32
dropout = 0.1
text_dropout = 0.1
max_iters = 2000
warmup_iters = 50
learning_rate = 2e-3
eval_interval = 500
log_interval = 100

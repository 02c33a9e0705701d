# A composer of four bars on two cores, from data that config/prepare_tunes.py has made.
data_dir = "out/tunes/data"
out_dir = "out/tunes/pretrained"
start_from_codec = True
tag_dropout = 0.05
text_dropout = 0.05
n_layer = 4
n_head = 4
d_head = 32
optimizer = "muon"
learning_rate = 6e-3
lr_schedule = "linear"
min_lr = 0.0
warmup_iters = 20
batch_size = 24
max_iters = 1500
eval_interval = 500
log_interval = 100

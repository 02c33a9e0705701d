# A smaller model and a shorter run, for the race to nanoGPT's validation loss in bench/against_nanogpt.py.
# python prepare_memmap.py --input=tinyshakespeare.txt --tokenizer=char --out_dir=data/shakespeare
data_dir = "data/shakespeare"
out_dir = "out/shakespeare_quick"
n_layer = 2
n_head = 3
d_mlp = 192
block_size = 32
batch_size = 32
use_qk_norm = True
tie_word_embeddings = False
embed_scale_factor = 10.0
max_iters = 540
warmup_iters = 20
lr_schedule = "wsd"
stable_iters = 150
learning_rate = 8e-3
min_lr = 0.0
eval_interval = 0
eval_iters = None
log_interval = 100
report = False

# A character model at the budget of nanoGPT's CPU recipe: 2,000 steps x 12 rows x 64 characters.
# python prepare_memmap.py --input=tinyshakespeare.txt --tokenizer=char --out_dir=data/shakespeare
data_dir = "data/shakespeare"
out_dir = "out/shakespeare"
block_size = 64
batch_size = 12
max_iters = 2000
warmup_iters = 100
learning_rate = 2e-3
beta2 = 0.99
eval_interval = 500
eval_iters = None
log_interval = 100

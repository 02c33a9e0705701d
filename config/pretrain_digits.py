# The Free Spoken Digit Dataset, with "word speaker" as the prompt. Without the copies, the model soon overfits.
# python prepare_memmap.py --input=digits/clips.jsonl --out_dir=data/digits --tokenizer=bpe --augment_copies=3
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

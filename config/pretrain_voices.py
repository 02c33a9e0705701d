# Spoken words in the voice of a reference clip. The data needs a speaker column; the prompt is the word alone.
# python sample.py --checkpoint=out/voices --prompt=seven --reference_audio=me.wav
data_dir = "data/speech"
out_dir = "out/voices"
allow_artist = 0.9
batch_size = 16
dropout = 0.1
max_iters = 1200
warmup_iters = 50
learning_rate = 2e-3
eval_interval = 400
log_interval = 100

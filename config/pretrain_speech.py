# A first, small model of a few thousand recordings: spoken words, sentences or music.
# python prepare_memmap.py --input=speech/ --out_dir=data/speech
# If all clips say one of a few words, add --group_by=file_name there, or a whole word is held out.
# For music, or many hours of speech, add --codec=kyutai/mimi there: see docs/data.md.
data_dir = "data/speech"
out_dir = "out/speech"
batch_size = 32
dropout = 0.1
max_iters = 400  # about five passes over 2,400 clips; more overfits
warmup_iters = 50
learning_rate = 2e-3
eval_interval = 100
log_interval = 50

# Melodies that make_music.py has rendered, for config/pretrain_tunes.py.
out_dir = "out/tunes/data"
tokenizer = "bpe"  # a token for each tag and chord
coarse_n_codebooks = 1  # one instrument plays one note at a time, which two streams hold
codebook_size = 512

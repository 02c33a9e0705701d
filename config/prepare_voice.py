# Transcribed speech, for config/pretrain_voice.py.
out_dir = "out/voice/data"
tokenizer = "phonemes"
align = True
parallel_codebooks = True
sample_rate = 16_000
vocoder = "kyutai/mimi"
trim_silence = True
augment_copies = 2

# For make_voice.py on one GPU, with several hours of recordings. No run has tried these sizes.
prepare = ["config/prepare_voice.py", "--sample_rate=24000", "--coarse_n_codebooks=15"]
pretrain = [
    "config/pretrain_voice.py",
    *("--n_layer=8", "--n_head=6", "--d_head=64", "--dropout=0.1"),
    *("--batch_size=64", "--max_iters=20000", "--learning_rate=2e-3", "--warmup_iters=200", "--compile=auto"),
]
tune = ["config/grpo_voice.py", "--batch_size=64", "--max_iters=1000", "--learning_rate=3e-4"]

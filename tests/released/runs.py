"""The commands of the half-done runs that are stored here. Each was stopped by a signal after two steps of four."""

STEPS = {"max_iters": 4, "learning_rate": 0.01, "log_interval": 1, "eval_interval": 1, "batch_size": 4}
SMALL = {"n_layer": 1, "n_head": 1, "d_head": 4, "d_mlp": 8}
ONLINE = {"reward": "reward.py:score", "num_samples": 2, "report": False}
LENGTHS = {"max_length": 16, "chunk_tokens": 8, "head_width": 32, "head_layers": 1, "max_state_chunks": 0}

# Many of them cut rows, or validate on test rows, as a new run wouldn't.
RUNS = {
    "delayed": ("train_pretrain.py", {"data_dir": "clips", "block_size": 12, "allow_artist": 0.5, **SMALL}),
    "aligned": ("train_pretrain.py", {"data_dir": "aligned_clips", "hears_itself": False, **SMALL}),
    "mimi": ("train_pretrain.py", {"data_dir": "mimi_clips", "optimizer": "muon", **SMALL}),
    "csm": ("train_pretrain.py", {"data_dir": "csm_clips", "depth_n_layer": 1, **SMALL}),
    "flattened": ("train_pretrain.py", {"data_dir": "flattened_clips", "preload_checkpoint": "llama", "lora_r": 2}),
    "adopted": ("train_pretrain.py", {"data_dir": "fixed_width", "block_size": 8, **SMALL}),
    "dpo": (
        "train_dpo.py",
        {"data_dir": "pairs", "preload_checkpoint": "llama", "block_size": 8, "loss_type": "sigmoid"},
    ),
    "grpo": (
        "train_grpo.py",
        {"prompts": "prompts.jsonl", "preload_checkpoint": "llama", "objective": "sigmoid", **ONLINE},
    ),
    "vision": (
        "train_vlm.py",
        {"data_dir": "scenes.jsonl", "dino": "dino", "llm": "llama", "image_size": 8, "query_dim": 4, "dpo": True}
        | {"block_size": 72},
    ),
    "decision": (
        "train_decision.py",
        {"data_dir": "rows.jsonl", "encoder": "bert", "early_state_tokens": 2, **LENGTHS},
    ),
}

VOICE = {
    "input": "spoken.jsonl",
    "out_dir": "voice",
    "prepare": "config/prepare_voice.py,--codebook_size=8,--coarse_n_codebooks=1,--augment_copies=0,--sample_rate=8000",
    "pretrain": "config/pretrain_voice.py,--max_iters=200,--n_layer=1,--n_head=1,--d_head=4,--report=False",
    "tune": "config/grpo_voice.py,--max_iters=1,--batch_size=2,--val_fraction=0,--report=False",
    "judges": "wer:facebook/wav2vec2-base-960h",
    "max_judged": 2,
    "dtype": "float32",
}
VOICE_TIME = 1_700_000_000  # of its recordings, which git doesn't keep

# The demo: play held-out melodies before and after tuning, and judge their pitch.
checkpoint = "out/dpo_ipo_beta5.0"
baseline = "out/pretrain"
prompts = "data/demo/pairs"
reward = "pitch"
num_samples = 4
out_dir = "out/demo_clips"

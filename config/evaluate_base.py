# After `train_dpo.py config/dpo_base.py --dpo_beta=5.0`: judge held-out melodies before and after tuning.
checkpoint = "out/dpo_sigmoid_beta5.0"
baseline = "out/pretrain"
prompts = "data/demo/pairs"
reward = "pitch"
num_samples = 4
out_dir = "out/demo_clips"

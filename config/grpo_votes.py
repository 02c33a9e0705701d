# Tune a small audio model on a reward that learn_reward.py has learnt from votes. An imported model needs a lower rate.
preload_checkpoint = "out/pretrain"
reward = "learnt:out/reward"
out_dir = "out/tuned_on_votes"
temperature = 0.8
num_samples = 4
batch_size = 48
learning_rate = 3e-4
max_iters = 150  # 7,200 samples; a third of them give less than half the gain

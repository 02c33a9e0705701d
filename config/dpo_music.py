# Tune the model of pretrain_music.py. Try it with --dry_run=True, which needs no data and no model.
data_dir = "data/music_pairs"
preload_checkpoint = "out/music"
out_dir = "out/music_{loss_type}_beta{dpo_beta}"
wandb_run_name = "music_{loss_type}_beta{dpo_beta}"

loss_clip_threshold = 4.0
shuffle_data = False
dtype = "bfloat16"
compile = "auto"
batch_size = 8
max_iters = 2_000
warmup_iters = 100
learning_rate = 1e-6
beta1 = 0.9
beta2 = 0.9
weight_decay = 0.1

# Checked against the model and the data.
text_codebook_size = 60_001
semantic_n_codebooks, semantic_codebook_size = 1, 4_000
coarse_n_codebooks, coarse_codebook_size = 12, 2_048
semantic_shift_factor, coarse_shift_factor = 50, 5
t_text, t_audio, block_size = 1152, 3136, 4288
n_layer, n_head, n_kv_head, d_head = 24, 16, 4, 64
rope_theta, attention_sliding_window_size, global_every_n_layers = 500_000, 1024, 1

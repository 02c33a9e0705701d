# Stage 1 of the foveated model: captions. The new connector starts 100 times as fast as the pretrained parts.
# python train_vlm.py config/vlm_stage1.py --data_dir=CAPTIONS
data_dir = "data/captions"
out_dir = "out/vlm_stage1"
batch_size = 32
replicate_image_frames = 8
lr_schedule = "converging"
learning_rate = 1e-5
lr_connector = 1e-3
target_lr = 3e-5
warmup_ratio = 0.03

# A few hundred labelled photos on a CPU, with the encoder frozen.
# python train_vlm.py config/vlm_photos.py --data_dir=PHOTOS
data_dir = "data/photos"
out_dir = "out/vlm_photos"
freeze_dino = True
replicate_image_frames = 2
batch_size = 8
epochs = 3
learning_rate = 1e-4
lr_connector = 3e-3
warmup_iters = 5
lr_schedule = "wsd"
stable_iters = 90
min_lr = 0.0
eval_interval = 0
full_validation = False

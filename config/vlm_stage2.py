# Stage 2: instructions, of which only the answers are scored. Add --text_data=FILE --text_ratio=0.14 to keep up text.
data_dir = "data/instructions"
preload_checkpoint = "out/vlm_stage1"
out_dir = "out/vlm_stage2"
batch_size = 32
learning_rate = 3e-5
warmup_ratio = 0.03

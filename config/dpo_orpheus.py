# Orpheus through LoRA, on pairs that were prepared with --like=THIS_MODEL --speech_format=orpheus.
data_dir = "data/orpheus_pairs"
out_dir = "out/orpheus_beta{dpo_beta}"
preload_checkpoint = "canopylabs/orpheus-3b-0.1-ft"
lora_r = 16
loss_type = "sigmoid"
dpo_beta = 5.0
logp_reduction = "mean"
sft_loss_scale = 0.5
batch_size = 2
gradient_accumulation_steps = 4
grad_checkpointing = True
learning_rate = 2e-5
warmup_ratio = 0.05

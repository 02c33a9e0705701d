# DPO as in the paper, on SmolLM2. To follow sft_smollm.py, add --preload_checkpoint=out/smollm_sft.
# python prepare_memmap.py --input=pairs.jsonl --like=HuggingFaceTB/SmolLM2-135M-Instruct --out_dir=data/smollm_pairs
preload_checkpoint = "HuggingFaceTB/SmolLM2-135M-Instruct"
data_dir = "data/smollm_pairs"
out_dir = "out/smollm_{loss_type}_beta{dpo_beta}"
wandb_run_name = "smollm_{loss_type}_beta{dpo_beta}"
loss_type = "sigmoid"
batch_size = 8
gradient_accumulation_steps = 2
learning_rate = 1e-5  # with --lora_r=16, try 1e-4
eval_interval = 100
log_interval = 5

# Teach SmolLM2 from prompt/completion rows or conversations. Only the replies are scored.
# python prepare_memmap.py --input=chats.jsonl --like=HuggingFaceTB/SmolLM2-135M-Instruct --out_dir=data/smollm_sft
preload_checkpoint = "HuggingFaceTB/SmolLM2-135M-Instruct"
data_dir = "data/smollm_sft"
out_dir = "out/smollm_sft"
batch_size = 4
gradient_accumulation_steps = 4
warmup_iters = 10
learning_rate = 5e-5  # with --lora_r=16, try 5e-4
weight_decay = 0.0
eval_interval = 100
log_interval = 5

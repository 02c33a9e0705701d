# A recogniser teaches the model of pretrain_digits.py to say its digits clearly. bench/digits.py writes the prompts,
# which name the speaker, or tuning would settle on the voice that the recogniser likes best.
# torchrun --nproc_per_node=2 train_grpo.py config/grpo_digits.py
preload_checkpoint = "out/digits"
prompts = "digits/prompts.jsonl"
val_prompts = prompts  # sixty prompts are all that there is to say, so validation makes fresh draws of them
out_dir = "out/digits_{objective}"
reward = "asr:openai/whisper-tiny,speaker*12"  # the second slows the drift of the voices
asr_choices = "zero,one,two,three,four,five,six,seven,eight,nine"
whisper_seconds = 1.4
repeat_penalty = 1.5
num_samples = 12
batch_size = 60  # for each of two ranks
max_new_tokens = 30
temperature = 0.7
coarse_temperature = 0.2  # noise in these streams hides which choices of the first were good
semantic_codebook_weight = 12.0
last_codebook_weight = 0.0  # the last streams are mostly noise
num_iterations = 2  # judging a sample costs more than training on it
kl_beta = 0.1  # without it, words get clearer for Whisper alone
max_iters = 200
warmup_iters = 3
learning_rate = 6e-4
eval_interval = 100
log_interval = 10

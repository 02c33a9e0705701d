"""The settings that sample.py and evaluate.py share. Both take them with `import *`."""

from typing import Literal

from configurator import Count, NonNegative, Portion, Positive, Verbatim, Whole

# sampling
prompt: Verbatim | None = None  # one prompt
prompts: str | None = None  # or a file of them: one a line, or rows with a prompt field; or a data folder
chat: bool = False  # put each plain prompt into the chat template, as the user's turn
continue_from: str | None = None  # a recording, or .npy codes, that every sample starts with
num_samples: Count = 1  # for each prompt
max_new_tokens: Count | None = None  # or frames; None: until the model ends, or its block is full
temperature: NonNegative = 1.0  # 0 is greedy
top_k: Whole | None = None  # draw from only so many of the likeliest ids; None or 0: all
top_p: Portion = 1.0  # and of those, from the fewest that hold this much probability
guidance_scale: NonNegative = 1.0  # above 1, steer away from the empty prompt; train with text_dropout for this
seed: Whole = 1337  # of the draws
# hardware
batch_size: Count = 32  # rows at once, on each rank
device: str = "auto"  # auto takes CUDA, then MPS, then the CPU
dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of matrix products
master_addr: str | None = None  # None: the launcher's choice
master_port: Count | None = None  # None: the launcher's choice
join_timeout_seconds: Positive = 300.0  # how long to wait for every rank at start-up

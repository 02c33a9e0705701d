"""The settings that sample.py and evaluate.py share. Both take them with `import *`."""

from typing import Literal

from configurator import Count, NonNegative, Portion, Positive, Verbatim, Whole

# sampling
prompt: Verbatim | None = None  # one prompt
prompts: str | None = None  # or a file of them: one a line, or rows with a prompt field; or a data folder
chat: bool = False  # put each plain prompt into the chat template, as the user's turn
num_samples: Count = 1  # for each prompt
max_new_tokens: Count | None = None  # or frames; None: until the model ends, or its block is full
temperature: NonNegative = 1.0  # 0 is greedy
coarse_temperature: NonNegative | None = None  # of the coarse audio streams; None: temperature
top_k: Whole | None = None  # draw from only so many of the likeliest ids; None or 0: all
top_p: Portion = 1.0  # and of those, from the fewest that hold this much probability
guidance_scale: NonNegative = 1.0  # above 1, steer away from the empty prompt; train with text_dropout for this
seed: Whole = 1337  # of the draws
# context: each a recording or .npy codes, for every prompt; or a field of that name in the file of prompts
continue_from: str | None = None  # every sample starts with this
reference_audio: str | None = None  # a voice or artist to follow; train with allow_artist
original_audio: str | None = None  # an original to cover; train with allow_cover
infill_audio: str | None = None  # redo a span of this, and keep the rest; train with infill_augment
infill_start: NonNegative | None = None  # the span, in seconds
infill_end: Positive | None = None  # the new span may have another length
# hardware
batch_size: Count = 32  # rows at once, on each rank
device: str = "auto"  # auto takes CUDA, then MPS, then the CPU
dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of matrix products
master_addr: str | None = None  # None: the launcher's choice
master_port: Count | None = None  # None: the launcher's choice
join_timeout_seconds: Positive = 300.0  # how long to wait for every rank at start-up

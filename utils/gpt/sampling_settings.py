"""The settings that sample.py and evaluate.py share, and take with `import *`. `nanopref.load` has them too."""

from typing import Literal

from ..settings import Count, NonNegative, Portion, Positive, Verbatim, Whole

# sampling
prompt: Verbatim | None = None  # one prompt
prompts: str | None = None  # or a file of them: one a line, or rows with a prompt field; or a data folder
chat: bool | None = None  # put each plain prompt into the chat template; None: if the model has one
num_samples: Count = 1  # for each prompt
max_new_tokens: Count | None = None  # or frames; None: until the model ends, or its block is full
temperature: NonNegative | None = None  # 0 is greedy; None: the model's published one, 0.1 for a voice, or 1
coarse_temperature: NonNegative | None = None  # of the coarse streams; None: temperature, or 0 without hears_itself
top_k: Whole | None = None  # draw from only so many of the likeliest ids; 0: all; None: as published, or all
top_p: Portion | None = None  # and of those, from the fewest that hold this much probability; None: as published, or 1
repetition_penalty: Positive | None = None  # above 1, ids that came before are less likely; None: as published, or 1
guidance_scale: NonNegative = 1.0  # above 1, steer away from the empty prompt; train with text_dropout for this
seed: Whole = 1337  # of the draws
# an audio model's prompts and sound
tags: list[str] | None = None  # such as flute,fast, for every prompt; or a field of that name
lyrics: Verbatim | None = None  # the line to follow, in place of prompt; or a field of that name
cut_prompts: bool = False  # cut one that is longer than the model's t_text, in place of refusing it
by_sentence: bool | None = None  # read each sentence alone, and join them; None: if aligned, or too long as phonemes
decoder: str | None = None  # file.py:function, which plays the codes of a model that has no codec

# published speech models
speech_format: str | None = None  # orpheus, or a file like config/orpheus.json, for a checkpoint that has none stored
speaker: Verbatim | None = None  # CSM's number or Orpheus's name, for every prompt; or a field of that name
reference_text: Verbatim | None = None  # for CSM, what reference_audio says; or a field of that name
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
dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"  # of the weights; int8 is for a GPT on a CPU
compile: Literal["auto"] | bool = False  # the sampling step, in a minute or so; auto: on CUDA, if a compiler works
master_addr: str | None = None  # None: the launcher's choice
master_port: Count | None = None  # None: the launcher's choice
join_timeout_seconds: Positive = 300.0  # how long to wait for every rank at start-up

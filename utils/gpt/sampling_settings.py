"""The audio model's inputs and the hardware of sample.py and evaluate.py. Both take them with `import *`."""

from typing import Literal

from configurator import Count, NonNegative, Positive, Verbatim

# an audio model's prompts and sound
cut_prompts: bool = False  # cut one that is longer than the model's t_text, in place of refusing it
by_sentence: bool | None = None  # read each sentence alone, and join them; None: see docs/sampling.md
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
dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of matrix products
compile: Literal["auto"] | bool = False  # the sampling step, in a minute or so; auto: on CUDA, if a compiler works
master_addr: str | None = None  # None: the launcher's choice
master_port: Count | None = None  # None: the launcher's choice
join_timeout_seconds: Positive = 300.0  # how long to wait for every rank at start-up

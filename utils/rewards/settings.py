"""The rewards' settings, for scripts that use a reward on the side. They take them with `import *`."""

from ..settings import Positive

# reward
reward: list[str] | None = None  # wer:MODEL, speaker, quality, file.py:function...; several as a*2,b*0.5
language: str | None = None  # for wer, cer and asr: a code or a name; None: the voice's own, or else English
max_silence_seconds: Positive = 2.0  # wer, cer, speaker and quality count a longer silence as a flaw
asr_choices: list[str] | None = None  # all that a clip could say; asr is then the right one's log-probability
whisper_seconds: Positive = 5.0  # asr pads clips to a multiple of this for Whisper; less is faster

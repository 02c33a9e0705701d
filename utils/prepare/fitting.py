"""Fit a codec to the input, and choose the part of it that a tokenizer is fitted to."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import funcy
import numpy as np
import torch

from ..audio.codec import Codec
from ..audio.codec_table import fetch_codec
from ..audio.mel_codec import MelCodec
from ..audio.recordings import Clip
from ..audio.vocoder import VocodedCodec
from ..audio.wrapping_codecs import LEVEL_DB, SILENCE_DB, AlignedCodec, LevelledCodec, SemanticCodec
from ..errors import UserError
from ..resuming import progress_bar
from ..text.chat import THOUGHT_END, THOUGHT_START
from ..text.tags import with_tags
from ..text.template import THOUGHT, Conversation
from ..text.tokenizer import Tokenizer, fit_tokenizer
from .audio_rows import Cutter
from .records import Document, Record, Take
from .report import Report
from .survey import Survey
from .text_rows import pieces_of_document

SAMPLE_SECONDS = 30.0  # windows in which long recordings are fitted to, and played back
_MAX_CODEC_CLIPS = 20_000
_MAX_BPE_CHARACTERS = 100_000_000
_READ_TOGETHER = 32
_LEAST_SENTENCES = 20  # to tell transcripts by
_SPEECH_RATES = (3, 30)  # characters a second
_LEAST_CORRELATION = 0.6  # of a prompt's length with its clip's
_ENGLISH = {"the", "and", "of", "you", "that", "it", "with", "his", "had", "this"}  # about a sixth of its words
_LEAST_ENGLISH = 0.05
_MOST_TOKEN_RATE = 24  # a second: a little below the built-in codec's frames
_LEAST_ALIGNABLE = 0.95


def texts_to_fit(survey: Survey, kind: str, encoding: str | None, chat_template: str | None) -> Iterator[str]:
    """For `char` and `phonemes`, all text, since each needs an id. For `bpe`, an even sample of the training text."""

    stand_in = fit_tokenizer("bytes", [], 0)
    template = (stand_in.with_template(chat_template) if chat_template else stand_in).template

    def written(turns: Conversation, prompt: Any) -> Iterator[str]:
        with suppress(UserError):  # it is refused when it is encoded
            yield template.render(prompt + turns if chat_template else turns, add_generation_prompt=True)
        yield from (f"{THOUGHT_START}\n{turn[THOUGHT]}{THOUGHT_END}" for turn in turns if THOUGHT in turn)

    def texts(split: str) -> Iterator[str]:
        for record in survey.records(split):
            if isinstance(record.sides[0], Clip) and kind != "phonemes" and record.meta.get("tags"):
                yield with_tags(str(record.prompt), record.meta["tags"])
                continue
            for part in (record.prompt, *record.sides):
                if isinstance(part, Document):
                    yield from pieces_of_document(part, encoding)
                elif isinstance(part, str):
                    yield part
                elif isinstance(part, list):
                    yield from written(part, record.prompt if part is not record.prompt else [])

    if kind in ("char", "phonemes"):
        return itertools.chain(*map(texts, ("train", "val", "test")))
    rng = np.random.default_rng(0)
    share = _MAX_BPE_CHARACTERS / max(1, survey.n_characters)
    return (text for text in texts("train") if rng.random() < share)


def clips_to_fit(survey: Survey, cutter: Cutter, report: Report, sample_rate: int) -> Iterator[tuple[np.ndarray, str]]:
    """Training recordings in random order, each with its prompt. A part of a long one has none."""
    rng = np.random.default_rng(cutter.seed)
    share = _MAX_CODEC_CLIPS / survey.count("train")
    takes = [
        (Take(window, change), str(record.prompt) if window == side else "")
        for number, record in enumerate(survey.records("train"))
        if rng.random() < share
        for side in record.sides
        if isinstance(side, Clip)
        for window in side.windows(SAMPLE_SECONDS)
        for change in cutter.changes("train", number)
    ]
    n_read = 0
    for some in funcy.chunks(
        _READ_TOGETHER, iter(progress_bar(rng.permutation(len(takes)), "fitting the codec", "clips"))
    ):
        waves = {}
        for i in sorted(some):  # an archive is quick to read only forwards
            try:
                waves[i] = takes[i][0].read(sample_rate)
            except UserError:
                if not report.skips_bad_rows:  # otherwise it is listed when it is encoded
                    raise
        n_read += len(waves)
        yield from ((waves[i], takes[i][1]) for i in some if i in waves)
    if not n_read:
        raise UserError("No training recording can be decoded. Check the files.")


def holds_transcripts(survey: Survey) -> bool:
    """Whether the prompts are what is said. Unlike captions, those grow with their clips, at a voice's rate."""
    sizes = [
        (len(one.prompt), one.sides[-1].seconds) for one in _some_records(survey) if isinstance(one.sides[-1], Clip)
    ]
    n_characters, seconds = np.array(sizes).reshape(-1, 2).T
    if len(sizes) < _LEAST_SENTENCES or not (
        seconds.all() and n_characters.all() and n_characters.std() * seconds.std()
    ):
        return False
    is_at_a_voices_rate = _SPEECH_RATES[0] <= np.median(n_characters / seconds) <= _SPEECH_RATES[1]
    return bool(is_at_a_voices_rate and np.corrcoef(n_characters, seconds)[0, 1] > _LEAST_CORRELATION)


def looks_english(records: Iterable[Record]) -> bool:
    words = re.findall(r"\w+", " ".join(str(record.prompt) for record in records).lower())
    return sum(word in _ENGLISH for word in words) > _LEAST_ENGLISH * len(words)


def tokenizer_for_speech(survey: Survey, has_language: bool) -> str:
    """Phonemes of the wrong language would be worse than letters."""
    if has_language or looks_english(_some_records(survey)):
        print("The prompts are transcripts, so they are read as phonemes. --tokenizer=bytes keeps their spelling.")
        return "phonemes"
    print("The prompts are transcripts, and don't look like English. Add --language, and they are read as phonemes.")
    return "bytes"


def fits_alignment(survey: Survey, tokenizer: Tokenizer) -> bool:
    """Whether nearly all clips are short enough to fit an aligner to, and have a frame for each token."""
    clips = ((one.prompt, one.sides[-1].seconds) for one in _some_records(survey) if isinstance(one.sides[-1], Clip))
    fits = [
        len(tokenizer.encode_start(str(text))) / _MOST_TOKEN_RATE < seconds <= SAMPLE_SECONDS for text, seconds in clips
    ]
    return bool(np.mean(fits) >= _LEAST_ALIGNABLE)


def _some_records(survey: Survey) -> Iterator[Record]:
    return itertools.islice(survey.records("train"), 0, None, 1 + survey.count("train") // 2000)


def new_codec(
    survey: Survey,
    clips: Callable[[int], Iterable[tuple[np.ndarray, str]]],
    tokenizer: Tokenizer,
    device: torch.device,
    *,
    codec: str,
    coarse_n_codebooks: int,
    sample_rate: int | None,
    codebook_size: int,
    parallel_codebooks: bool,
    vocoder: str | None,
    vocoder_iters: int,
    semantic_model: str | None,
    semantic_layer: int,
    semantic_codebook_size: int | None,
    normalize_level: bool,
    trim_silence: bool,
    align: bool,
    seed: int,
) -> Codec:
    """`clips` is `clips_to_fit`, at a sample rate."""
    if 0 in survey.sample_rates:
        raise UserError("The input mixes recordings and .npy codes. Name the codes' codec with --like, or part them.")
    n_streams = coarse_n_codebooks + (semantic_model is None)
    if n_streams == 0:
        raise UserError("semantic_model needs coarse_n_codebooks of 1 or more. A trainer can still leave them out.")

    def waves(rate: int) -> Iterable[np.ndarray]:
        return (wave for wave, _ in clips(rate))

    made: Codec
    if codec == "mel":
        rate = sample_rate or (16_000 if vocoder else min(survey.sample_rates.most_common(1)[0][0], 24_000))
        made = MelCodec.fit(waves(rate), rate, n_streams, codebook_size, seed, parallel_codebooks)
    else:
        made = fetch_codec(codec, n_streams)
    plain = made
    if semantic_model:
        made = SemanticCodec.fit(made, semantic_model, semantic_layer, semantic_codebook_size or 256, waves, seed)
    if normalize_level or trim_silence:
        made = LevelledCodec(made, LEVEL_DB if normalize_level else None, SILENCE_DB if trim_silence else None)
    if align:
        said = ((wave, tokenizer.encode_start(text)) for wave, text in clips(made.sample_rate))
        made = AlignedCodec.fit(made, said, tokenizer.size)
    if vocoder:  # last, since it takes longest, and the aligner may refuse the corpus
        from .vocoder_training import train_vocoder  # the trainers' imports take a second

        made = VocodedCodec(made, *train_vocoder(plain, vocoder, waves, vocoder_iters, seed, device))
    return made

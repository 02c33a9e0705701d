"""Does a clip say what it should? That is its `transcript`, or else its prompt. A speech recogniser is the judge."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import funcy
import numpy as np
import regex

from ..data.samples import Sample
from ..errors import UserError, require
from ..text.sentences import with_inner_stops
from ..text.tags import split_tags
from ..text.written_out import with_numbers_as_words, written_out
from .judge import Errors, Judge, Setup, wave_of
from .recogniser import Recogniser

_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "km", "my", "bo")  # so their errors are counted in characters


def word_errors(model: str, setup: Setup) -> Judge:
    return _errors(model, setup, counts_words=True)


def character_errors(model: str, setup: Setup) -> Judge:
    return _errors(model, setup, counts_words=False)


def text_likelihood(model: str, setup: Setup) -> Judge:
    """The text's log-probability among `asr_choices`, or else its log-likelihood for each word."""
    recogniser = _recogniser(model, setup)
    choices = funcy.ldistinct(choice.lower() for choice in setup.asr_choices or [])

    def among_choices(samples: Sequence[Sample]) -> list[float]:
        waves = [wave_of(sample) for sample in samples]
        if odd := next((sample for sample in samples if words_of(sample).lower() not in choices), None):
            raise UserError(
                f"{words_of(odd)!r:.60}, of the sample {odd['id']}, isn't among asr_choices. Add it, or give the "
                "prompts a transcript field."
            )
        logp = recogniser.log_likelihoods(waves, choices, is_whole=False).log_softmax(dim=1)
        return [logp[i, choices.index(words_of(sample).lower())].item() for i, sample in enumerate(samples)]

    def for_each_word(samples: Sequence[Sample]) -> list[float]:
        waves = [wave_of(sample) for sample in samples]
        scores = np.zeros(len(samples))
        for text, rows in funcy.group_by(lambda i: words_of(samples[i]), range(len(samples))).items():
            scores[rows] = recogniser.log_likelihoods([waves[i] for i in rows], [text], is_whole=True)[:, 0].numpy()
            scores[rows] /= max(1, len(text.split()))
        return scores.tolist()

    return partial(_by_language, among_choices if choices else for_each_word, recogniser, setup)


def _errors(model: str, setup: Setup, counts_words: bool) -> Judge:
    recogniser, jiwer = _recogniser(model, setup), require("jiwer", "An error rate")

    def count(sample: Sample) -> Errors:
        has_words = counts_words and recogniser.language not in _WITHOUT_SPACES
        align = jiwer.process_words if has_words else jiwer.process_characters
        edits = align(normalised(words_of(sample), recogniser), normalised(sample["heard"][model], recogniser))
        n_missed = edits.substitutions + edits.deletions
        return Errors(n_missed + edits.insertions, n_missed + edits.hits)

    def judge(samples: Sequence[Sample]) -> list[Errors]:
        if blank := next((sample for sample in samples if not words_of(sample).strip()), None):
            raise UserError(f"The sample {blank['id']} has no words to listen for. Give it a prompt or a transcript.")
        unheard = [sample for sample in samples if model not in sample.setdefault("heard", {})]  # by wer or by cer
        for sample, text in zip(unheard, recogniser.transcribe(funcy.lmap(wave_of, unheard)), strict=True):
            sample["heard"][model] = text
        return [count(sample) for sample in samples]

    return partial(_by_language, judge, recogniser, setup)


def _by_language(judge: Judge, recogniser: Recogniser, setup: Setup, samples: Sequence[Sample]) -> list[Any]:
    scores: dict[int, Any] = {}
    for language, places in funcy.group_by(lambda i: language_of(samples[i], setup), range(len(samples))).items():
        recogniser.listen_for(language)
        scores |= dict(zip(places, judge([samples[i] for i in places]), strict=True))
    return [scores[i] for i in range(len(samples))]


def language_of(sample: Sample, setup: Setup) -> str:
    return setup.language or str(sample.get("language") or "en")


def _recogniser(model: str, setup: Setup) -> Recogniser:
    if model not in setup.loaded:
        setup.loaded[model] = Recogniser(
            model, setup.device, setup.whisper_seconds, setup.language or "en", setup.dtype
        )
    return setup.loaded[model]


def words_of(sample: Sample) -> str:
    if sample.get("transcript") in (None, ""):
        return split_tags(str(sample["prompt"]))[1]
    return str(sample["transcript"])


def normalised(text: str, recogniser: Recogniser) -> str:
    """With no case, no punctuation, and one way to write each number. Every word and every part of a letter stays."""
    language = recogniser.language
    if language == "en":
        return _whispers_english(recogniser)(regex.sub(r"[][()<>]", " ", text)).strip()
    text = written_out(with_inner_stops(unicodedata.normalize("NFKC", text), language), language)
    words = regex.findall(r"[\p{L}\p{M}\p{N}]+", regex.sub(r"\p{Cf}", "", with_numbers_as_words(text, language)))
    return ("" if language in _WITHOUT_SPACES else " ").join(words).casefold()


@lru_cache(4)
def _whispers_english(recogniser: Recogniser) -> Callable[[str], str]:
    normalisers = require("transformers.models.whisper.english_normalizer", "An error rate")
    normaliser = normalisers.EnglishTextNormalizer(recogniser.american_spellings)
    normaliser.ignore_patterns = "(?!)"  # it would drop "um" and "hmm"
    return normaliser

"""Text as a voice says it: its sentences, and a tokenizer with an id for each of espeak-ng's phonemes and pauses."""

import logging
import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property, lru_cache
from typing import Any

import funcy
import tokenizers

from ..errors import UserError, require
from ..files import fingerprint
from .tokenizer import END, Tokenizer

LANGUAGE_KEY = "phoneme_language"  # in tokenizer_config.json
_STRESSES = "ˈˌ"
_PAUSES = {".": ".", "!": "!", "?": "?", "。": ".", "！": "!", "？": "?"}  # noqa: RUF001 (every other mark is a comma)
# Not the marks inside 3.5, 1,000 or 12:30.
_MARK = re.compile(r"""([,.;:!?])[.!?]*["'”’»)\]]*(?:\s+|$)|([。！？，、…—])|\s(?:-+|–)\s""")  # noqa: RUF001
# A title, an initial, or letters such as e.g.
_SHORTENED = re.compile(r"\b(Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|vs|[A-HJ-Z]|(?:[A-Za-z]\.)+[A-Za-z])\.(?=\s+\S)")
_SENTENCE_END = re.compile(r"""[.!?…]["'”’»)\]]*\s+|[。！？]\s*|\n\s*\n""")  # noqa: RUF001
_BREAKS = (re.compile(r"[,;:]\s+|[，、—]"), re.compile(r"\s+"))  # noqa: RUF001 (the better first)


class PhonemeTokenizer(Tokenizer):
    gives_text_back = False

    @classmethod
    def fit(cls, texts: Iterable[str], language: str) -> "PhonemeTokenizer":
        symbols = sorted({",", *_PAUSES.values(), *funcy.cat(_phonemes(text, language) for text in texts)})
        vocabulary = {symbol: i for i, symbol in enumerate([*symbols, END])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=END))
        return cls(backend, {"eos_token": END, LANGUAGE_KEY: language})

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([self._ids, self.settings[LANGUAGE_KEY]])

    def encode_starts(self, texts: list[str]) -> list[list[int]]:
        language = self.settings[LANGUAGE_KEY]
        return [funcy.lmapcat(self._ids_of, _phonemes(text, language)) for text in texts]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def _ids_of(self, phoneme: str) -> list[int]:
        """One that the recordings never had is said with another stress, or else as its parts."""
        bare = phoneme.lstrip(_STRESSES)
        for near in (phoneme, *(stress + bare for stress in _STRESSES), bare):
            if near in self._ids:
                return [self._ids[near]]
        if len(bare) == 1:
            raise UserError(
                f"the text has the sound /{bare}/, which the tokenizer's recordings never had. Spell the word in "
                "another way, or train on recordings that have it."
            )
        return funcy.lmapcat(self._ids_of, bare.replace("ː", ""))  # noqa: RUF001


@lru_cache(4096)
def _phonemes(text: str, language: str) -> tuple[str, ...]:
    inner = inner_stops(text)
    text = "".join(character for i, character in enumerate(text) if i not in inner)
    symbols, start = [], 0
    for mark in [*_MARK.finditer(text), None]:
        clause = " ".join(text[start : mark.start() if mark else None].split())
        said = " ".join(_espeak(language)([clause])).replace("|", " ").split()
        symbols += [*said, _PAUSES.get(mark[1] or mark[2], ",")] if mark and said else said
        start = mark.end() if mark else start
    return tuple(symbols)


@cache
def _espeak(language: str) -> Any:
    purpose = "tokenizer=phonemes"
    backend = require("phonemizer.backend", purpose).EspeakBackend
    if not backend.is_available():
        raise UserError(f"{purpose} needs espeak-ng. Run: apt install espeak-ng, or: brew install espeak-ng")
    if not backend.is_supported_language(language):
        raise UserError(f"espeak-ng has no language {language}. Give one of `espeak-ng --voices`, such as en-us or de.")
    quiet = logging.Logger("espeak", logging.ERROR)  # it warns whenever a number becomes several words
    marks = re.compile("(?!)")  # none: it would take the point out of 3.5
    espeak = backend(language, marks, with_stress=True, language_switch="remove-flags", logger=quiet)
    separator = require("phonemizer.separator", purpose).Separator(phone="|", word=" ")
    return funcy.partial(espeak.phonemize, separator=separator)


def inner_stops(text: str) -> set[int]:
    """The places of the full stops that end no sentence."""
    return {word.end() - 1 for word in _SHORTENED.finditer(text)}


def in_parts(text: str, fits: Callable[[str], bool]) -> list[str]:
    inner = inner_stops(text)
    cuts = [0, *(end.end() for end in _SENTENCE_END.finditer(text) if end.start() not in inner), len(text)]
    sentences = funcy.keep(text[start:stop].strip() for start, stop in funcy.pairwise(cuts))
    return funcy.lcat(_halved(sentence, fits) for sentence in sentences)


def _halved(text: str, fits: Callable[[str], bool]) -> list[str]:
    """At the break nearest its middle, until each part fits or is one word."""
    cuts = funcy.some([end.end() for end in kind.finditer(text) if end.end() < len(text)] for kind in _BREAKS)
    if not cuts or fits(text):
        return [text]
    cut = min(cuts, key=lambda place: abs(2 * place - len(text)))
    return _halved(text[:cut].strip(), fits) + _halved(text[cut:].strip(), fits)

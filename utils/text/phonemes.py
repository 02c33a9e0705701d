"""A tokenizer with an id for each of espeak-ng's phonemes and pauses."""

import logging
import re
import unicodedata
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from typing import Any

import funcy
import regex
import tokenizers

from ..errors import UserError, require
from ..files import fingerprint
from .sentences import PAUSES, clauses, with_inner_stops
from .tokenizer import END, LANGUAGE_KEY, Tokenizer
from .written_out import base_of, script_of, written_out

_STRESSES = "ˈˌ"
_LOSES_TONES = ("cmn", "th")  # espeak-ng gives words that differ in tone alone the same phonemes
# The scripts that espeak-ng reads, where they aren't simply the language's own.
_READABLE = {"Jpan": ["Hira", "Kana"], "Kore": ["Hang"], "Hant": ["Han"], "Hans": ["Han"]}
_IN_PLAIN_IPA = str.maketrans({"ᵻ": "ɨ", "ɚ": "ə", "ɝ": "ɜ"})


class PhonemeTokenizer(Tokenizer):
    gives_text_back = False

    @classmethod
    def fit(cls, texts: Iterable[str], language: str) -> "PhonemeTokenizer":
        if base_of(language) in _LOSES_TONES:
            raise UserError(
                f"espeak-ng loses tones of language={language}, and so its meaning. Write the transcripts in Latin "
                "letters with tone numbers, such as pinyin, and prepare them with --tokenizer=char --align=True."
            )
        symbols = sorted({*PAUSES, *funcy.cat(_phonemes(text, language) for text in texts)})
        vocabulary = {symbol: i for i, symbol in enumerate([*symbols, END])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=END))
        return cls(backend, {"eos_token": END, LANGUAGE_KEY: language})

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([self._ids, self.language])

    def encode_starts(self, texts: list[str]) -> list[list[int]]:
        return [funcy.lmapcat(self._ids_of, _phonemes(text, str(self.language))) for text in texts]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def _ids_of(self, phoneme: str) -> list[int]:
        """One that the recordings never had is said with another stress, as its parts, or as the nearest one."""
        bare = phoneme.lstrip(_STRESSES)
        for near in (phoneme, *(stress + bare for stress in _STRESSES), bare):
            if near in self._ids:
                return [self._ids[near]]
        parts = regex.findall(r"[\p{LC}\p{Lo}][\p{M}\p{Lm}\d]*(?:ɜ$)?", bare)  # each with its length and tone
        if len(parts) > 1:
            return funcy.lmapcat(self._ids_of, parts)
        return [self._ids[_nearest(bare, tuple(sorted(self._ids.keys() - {END, *PAUSES})))]]


@cache
def _nearest(phoneme: str, known: tuple[str, ...]) -> str:
    """Of the same tone if that can be, and then by the features of articulation (Mortensen et al. 2016)."""

    def distance(other: str) -> tuple[bool, float]:
        sounds = (one.translate(_IN_PLAIN_IPA) for one in (phoneme, other))
        return _tone(phoneme) != _tone(other), _features().weighted_feature_edit_distance(*sounds)

    return min(known, key=distance)


def _tone(phoneme: str) -> list[str]:
    return regex.findall(r"\d|(?<=[^ˈˌ])ɜ$", phoneme)  # espeak-ng writes a 3 as that vowel


@cache
def _features() -> Any:
    return require("panphon.distance", "A sound that the recordings lack").Distance()


@lru_cache(4096)
def _phonemes(text: str, language: str) -> tuple[str, ...]:
    text = unicodedata.normalize("NFC", text.lower() if text.isupper() else text)  # or IT would be spelt
    require_readable(text, language)
    symbols = []
    for clause, pause in clauses(written_out(with_inner_stops(text, language), language)):
        said = " ".join(_espeak(language)([" ".join(clause.split())])).replace("|", " ").split()
        symbols += [*said, pause] if said and pause else said
    return tuple(symbols)


def require_readable(text: str, language: str) -> None:
    """espeak-ng would say the letters' names, which is right only for a lone one such as π."""
    if not (script := script_of(language)):
        return
    readable = "".join(rf"\p{{scx={name}}}" for name in ["Latn", "Zyyy", *_READABLE.get(script, [script])])
    if found := regex.search(rf"(?![{readable}])(?:\p{{Han}}+|\p{{L}}[\p{{L}}\p{{M}}]+)", text):
        kind = unicodedata.name(found[0][0], "unknown").split()[0].title().replace("Cjk", "Chinese (kanji)")
        raise UserError(
            f"{found[0]!r:.40}, in {text!r:.60}, is in {kind} script, which espeak-ng can't read with "
            f"language={language}. Write it as it sounds in that language (in Japanese, as kana), or correct language."
        )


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

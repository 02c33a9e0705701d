"""Where a text's sentences end, and where a reader pauses, in any script."""

import unicodedata
from collections.abc import Callable, Iterator
from functools import cache

import funcy
import regex

from ..errors import require
from .written_out import ABBREVIATIONS, INNER_STOP, base_of, ordinal_pattern

_CLOSERS = r"""["'\p{Pi}\p{Pf}\p{Pe}]*"""  # German closes a quotation with the marks that open an English one
# A Latin mark needs a space after it, since those in 3.5, 1,000 and 12:30 are no pauses.
_PAUSE = regex.compile(
    rf"([,.;:!?])[.!?]*{_CLOSERS}(?:\s+|$)|((?!\p{{ASCII}})[\p{{Term}}…\u2014]){_CLOSERS}\s*|\s(?:-+|\u2013)\s"
)
_SENTENCE_END = regex.compile(rf"[.!?…]{_CLOSERS}\s+|(?!\p{{ASCII}})\p{{STerm}}{_CLOSERS}\s*|\n\s*\n")
_INITIALS = r"(?![Ii]\.\s)(?:\p{LC}\.)*\p{LC}"  # as in J. K. or e.g., and not the word I
PAUSES = ",.?!"


def clauses(text: str) -> Iterator[tuple[str, str]]:
    """Each with the one of PAUSES that follows it. The last has none."""
    start = 0
    for pause in _PAUSE.finditer(text):
        yield text[start : pause.start()], _kind_of(pause[1] or pause[2] or ",")
        start = pause.end()
    yield text[start:], ""


def _kind_of(mark: str) -> str:
    if "QUESTION" in unicodedata.name(mark):
        return "?"
    if "EXCLAMATION" in unicodedata.name(mark):
        return "!"
    return "." if regex.match(r"\p{STerm}", mark) else ","


def with_inner_stops(text: str, language: str | None) -> str:
    """With INNER_STOP in place of each full stop that ends no sentence."""
    has_one_case = text.isupper() or text.islower()
    if not has_one_case:
        text = regex.sub(r"(?<=\w)\.(?= +\p{Ll})", INNER_STOP, text)
    short_form = rf"(?<=\b(?:{_short_forms(language)}))\.(?= *\n? *\S)(?=\s)"
    return regex.sub(short_form, INNER_STOP, text, flags=regex.IGNORECASE if has_one_case else 0)


@cache
def _short_forms(language: str | None) -> str:
    """A pattern. The Moses toolkit lists those of about 40 languages."""
    words, patterns = list(ABBREVIATIONS.get(base_of(language or "en"), ())), [_INITIALS]
    if language:
        moses = require("sacremoses.corpus", "tokenizer=phonemes").NonbreakingPrefixes()
        listed = moses.words(base_of(language)) if base_of(language) in moses.available_langs else ()
        words += [word for word in listed if len(word) > 1 and not word.isdigit()]
        patterns += [r"No(?=\. \d)", ordinal_pattern(language)]
    return "|".join([*patterns, *map(regex.escape, words)])


def in_parts(text: str, fits: Callable[[str], bool], language: str | None = None) -> list[str]:
    """Its sentences, and of one that doesn't fit, its parts."""
    marked = with_inner_stops(text, language)
    cuts = [0, *(end.end() for end in _SENTENCE_END.finditer(marked)), len(text)]
    sentences = funcy.keep(text[start:stop].strip() for start, stop in funcy.pairwise(cuts))
    return funcy.lcat(_halved(sentence, fits, language) for sentence in sentences)


def _halved(text: str, fits: Callable[[str], bool], language: str | None) -> list[str]:
    """At the pause nearest its middle, or else the space, until each part fits or is one word."""
    marked = with_inner_stops(text, language)
    breaks = (_PAUSE.finditer(marked), regex.finditer(r"\s+", marked))
    cuts = funcy.some([end.end() for end in kind if end.end() < len(text)] for kind in breaks)
    if not cuts or fits(text):
        return [text]
    cut = min(cuts, key=lambda place: abs(2 * place - len(text)))
    return _halved(text[:cut].strip(), fits, language) + _halved(text[cut:].strip(), fits, language)

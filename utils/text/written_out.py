"""Money, dates, units, ordinals and abbreviations, as a reader says them. Babel and num2words know the languages."""

import difflib
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from functools import cache, partial
from typing import Any

import regex

from ..errors import require

INNER_STOP = "\x1f"  # stands for a full stop that ends no sentence
ABBREVIATIONS = {  # those that espeak-ng would spell, and its titles
    "en": {"Mr": "mister", "Mrs": "missus", "Ms": "miz", "Dr": "doctor", "Prof": "professor", "St": "saint"}
    | {"Capt": "captain", "Col": "colonel", "Gen": "general", "Lt": "lieutenant", "Sgt": "sergeant", "Mt": "mount"}
    | {"Gov": "governor", "Sen": "senator", "Rev": "reverend", "Jr": "junior", "Sr": "senior", "vs": "versus"}
    | {"approx": "approximately"},
    "de": {"bzw": "beziehungsweise", "usw": "und so weiter", "ca": "circa", "Nr": "Nummer", "Dr": "Doktor"}
    | {"Prof": "Professor", "z. B": "zum Beispiel", "d. h": "das heißt", "ggf": "gegebenenfalls", "St": "Sankt"},
}
_CURRENCIES = {"$": ("USD", "dollar"), "€": ("EUR", "euro"), "£": ("GBP", "pound"), "¥": ("JPY", "yen")}
_CURRENCIES |= {"₹": ("INR", "rupee")}
_UNITS = {"kg": "kilogram", "mg": "milligram", "km": "kilometer", "cm": "centimeter", "mm": "millimeter"}
_UNITS |= {"km/h": "kilometer-per-hour", "mph": "mile-per-hour", "°C": "celsius", "°F": "fahrenheit"}
_SCALES = {"k": "thousand", "m": "million", "bn?": "billion"}
_NUMBER = r"\d{1,15}(?:[.,]\d{1,15}){0,5}"
_SYMBOL = f"(?P<symbol>[{''.join(_CURRENCIES)}])"
_AMOUNT = rf"(?P<amount>{_NUMBER})(?P<scale> (?:thousand|\w+illi(?:on|ard)\w*))?"
_YEAR = r"(?<![\d.,])\b(?:1[1-9]|20)\d\d(?![.,]?\d)"
_STOP = f"[.{INNER_STOP}]"
_BEFORE_AN_N = "(?i:am|im|vom|zum|beim|zur|den|dem|des)"  # after these, a German ordinal ends in -en
_Rule = tuple[str, str | Callable[[Any], str]]


def base_of(language: str) -> str:
    return language.partition("-")[0]


def written_out(text: str, language: str) -> str:
    """`text` comes from `with_inner_stops`, and loses those. Plain numbers stay, since espeak-ng reads them."""
    for pattern, replacement in _rules(language):
        text = regex.sub(pattern, replacement, text)
    return text.replace(INNER_STOP, "")


def with_numbers_as_words(text: str, language: str) -> str:
    def words(number: Any) -> str:
        with suppress(ValueError):
            return _in_words(_babel("numbers").parse_decimal(number[0], _locale(language), strict=True), language)
        return number[0]

    return regex.sub(_NUMBER, words, text) if _locale(language) else text


def ordinal_pattern(language: str) -> str:
    """Of a number whose full stop makes it an ordinal, as in many languages that write their dates so."""
    locale = _locale(language)
    if not locale or "d." not in locale.date_formats["long"].pattern:
        return "(?!)"
    return rf"\d\d?(?=\. (?i:{_months(locale)}))|(?:{_BEFORE_AN_N}|[Dd](?:er|ie|as)) \d\d?"


@cache
def _rules(language: str) -> list[_Rule]:
    rules: list[_Rule] = []
    if base_of(language) == "en":
        rules.append((r"(?<=\b\p{Lu}\w+ )St\b(?!.? \p{Lu})", "street"))
        rules += [(rf"(?i)(?<={_SYMBOL}{_NUMBER}){short}\b", f" {long}") for short, long in _SCALES.items()]
        months = _locale(language).months["format"]["wide"].values()
        rules += [(rf"\b{month[:3]}{INNER_STOP}?(?= \d)", month) for month in months]
    if base_of(language) == "el":
        rules.append((";", "?"))  # its question mark
    for short, long in ABBREVIATIONS.get(base_of(language), {}).items():
        rules.append((rf"(?i)\b{short.replace('. ', f'{_STOP} ?')}(?={INNER_STOP})", long))
    if not (locale := _locale(language)):
        return rules
    rules += [
        (r"\b\d{4}-\d\d-\d\d\b|\b\d\d?([./])\d\d?\1\d{4}\b", partial(_date, locale)),
        (rf"{_SYMBOL} ?{_AMOUNT}|{_AMOUNT}\s?{_SYMBOL}(?!\d)", partial(_money, language)),
        (rf"({_NUMBER})\s?({'|'.join(_UNITS)})(?![\w/])", partial(_measure, locale)),
    ]

    def ordinal(found: Any) -> str:
        return _in_words(int(found["n"]), language, "ordinal")

    if base_of(language) == "en":
        rules += [
            (rf"(?<=\b(?:{_months(locale)}) )(?P<n>\d\d?)\b(?![.,:]\d)", ordinal),
            (rf"(?:\b[Tt]he )?\b(?P<n>\d\d?)(?= (?:{_months(locale)})\b)", lambda found: f"the {ordinal(found)} of"),
            (rf"({_YEAR})'?s\b", lambda found: f"{_in_words(int(found[1]), language, 'year')}s".replace("ys", "ies")),
            (rf"(?i)\bNo{INNER_STOP}(?= \d)", "number"),
            (r"(?<=\b\d\d?):00\b", " o'clock"),
            (r"(?<=\b\d\d?):0(?=\d\b)", " oh "),
        ]
    elif ordinal_pattern(language) != "(?!)":
        if base_of(language) == "de":
            rules.append((rf"(?<=\b{_BEFORE_AN_N} )(?P<n>\d\d?){INNER_STOP}", lambda found: ordinal(found) + "n"))
        rules.append((rf"\b(?P<n>\d\d?){INNER_STOP}", ordinal))
    return [*rules, (rf"{_YEAR}\b", lambda found: _in_words(int(found[0]), language, "year"))]


def _date(locale: Any, found: Any) -> str:
    dates = _babel("dates")
    with suppress(ValueError):
        day = dates.parse_date(found[0], locale) if found[1] else date.fromisoformat(found[0])
        return dates.format_date(day, "long", locale).replace(". ", f"{INNER_STOP} ")
    return found[0]


def _money(language: str, found: Any) -> str:
    """Of Babel's full name, such as British pounds, a reader says the word that is like the English one."""
    (code, english), amount, scale = _CURRENCIES[found["symbol"]], found["amount"], found["scale"] or ""
    parts = regex.fullmatch(r"(.+)[.,](\d\d)", amount)
    whole, cents = (parts[1], int(parts[2])) if parts and not scale else (amount, 0)
    if whole == "0" and cents and base_of(language) == "en":
        return f"{cents} {'pence' if code == 'GBP' else 'cents'}"
    count = 1_000_000 if scale else int(regex.sub(r"\D", "", whole))
    name = _babel("numbers").get_currency_name(code, count, _locale(language))
    (unit,) = difflib.get_close_matches(english, regex.findall(r"\w+", name), n=1, cutoff=0.4) or [name]
    return f"{whole}{scale} {unit} {cents or ''}".strip()


def _measure(locale: Any, found: Any) -> str:
    count = int(found[1]) if found[1].isdigit() else 2  # which chooses the plural
    return _babel("units").format_unit(count, _UNITS[found[2]], "long", "0", locale).replace(str(count), found[1])


def _in_words(number: Any, language: str, form: str = "cardinal") -> str:
    with suppress(NotImplementedError, OverflowError):  # num2words lacks that language or form
        whole = int(number) if number == int(number) else float(number)
        return require("num2words", "Reading numbers").num2words(whole, lang=base_of(language), to=form)
    return str(number)


def _months(locale: Any) -> str:
    return "|".join(locale.months["format"]["wide"].values())


@cache
def _locale(language: str) -> Any:
    base, _, region = language.partition("-")
    names = (name for name in (f"{base}_{region[:2].upper()}", base) if _babel("localedata").exists(name))
    return next(map(_babel("core").Locale.parse, names), None)


def script_of(language: str) -> str | None:
    """Its usual one, as a code such as Latn or Deva."""
    likely = _babel("core").get_global("likely_subtags").get(base_of(language))
    return likely and likely.split("_")[1]


def _babel(part: str) -> Any:
    return require(f"babel.{part}", "Reading numbers")

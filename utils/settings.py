"""The types of settings, and `Config`, which holds a job's values. configurator.py fills it."""

import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import funcy

from .errors import UserError

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MARKS = " '\"[]{}"  # so that a list or mapping may also be typed as in JSON
_T = TypeVar("_T")
_TYPE_NAMES: dict[Any, str] = {
    list[str]: "a list such as a,b",
    dict[str, str]: "a mapping such as a=b,c=d",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text",
    NoneType: "None",
}


class _Rule(NamedTuple):
    wording: str
    holds: Callable[[Any], bool]


Count = Annotated[int, _Rule("above 0", lambda value: value > 0)]
Whole = Annotated[int, _Rule("that is 0 or more", lambda value: value >= 0)]
Positive = Annotated[float, _Rule("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, _Rule("that is 0 or more", lambda value: value >= 0)]
Share = Annotated[float, _Rule("from 0 to below 1", lambda value: 0 <= value < 1)]
Portion = Annotated[float, _Rule("above 0 and up to 1", lambda value: 0 < value <= 1)]
Chance = Annotated[float, _Rule("from 0 to 1", lambda value: 0 <= value <= 1)]
Verbatim = Annotated[str, _Rule("as it is", lambda value: True)]  # also "none", and text that starts with ~/
Template = Annotated[str, _Rule("that isn't empty", bool)]  # {name} becomes that setting's value


class Config(dict[str, Any]):
    """Every setting's final value, also as an attribute. `given` names those that the user set, in order."""

    given: tuple[str, ...] = ()
    restored: frozenset[str] = frozenset()  # taken from an earlier attempt at the job
    defaults: Mapping[str, Any] = {}
    files: Mapping[str, tuple[str, ...]] = {}  # each config file, and the settings on which it had the last word
    templates: Mapping[str, str] = {}  # before their fields were filled in
    script: Path = Path()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def over(self, stored: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """These settings, where a preloaded model's value comes before a default, and after what the user gave."""
        merged = {**self, **stored, **self.stated(self)}
        return {name: merged[name] for name in names if merged.get(name) is not None}

    def stated(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of these settings to which the user gave a value."""
        return {name: self[name] for name in names if name in self.given and self[name] is not None}

    def call(self, function: Callable[..., _T], *arguments: Any, **options: Any) -> _T:
        """Call a function or class. Each keyword-only parameter that is left gets the setting of its name."""
        parameters = inspect.signature(function).parameters.values()
        settings = {p.name: self[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in self}
        return function(*arguments, **settings | options)

    def only(self, names: Iterable[str]) -> "Config":
        """These settings alone, for a part that needs to know which were given."""
        part = Config(funcy.project(self, names))
        part.given = tuple(name for name in self.given if name in part)
        part.restored, part.defaults = self.restored, self.defaults
        return part

    def give(self, name: str, value: Any) -> None:
        """As if the user had, after all else."""
        self[name] = value
        self.given = (*(other for other in self.given if other != name), name)

    def fill(self, defaults: Mapping[str, Any]) -> None:
        """Put other defaults in place of the script's."""
        self.update({name: value for name, value in defaults.items() if name not in (*self.given, *self.restored)})

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Stop if any of these settings was given, since it would be ignored. One that is switched off isn't."""
        asked = [name for name in names if name in self.given and name not in self.restored and self._is_on(name)]
        if asked:
            raise UserError(f"{', '.join(asked)} would have no effect, because {reason}. Leave it out.")

    def _is_on(self, name: str) -> bool:
        value = self[name]
        return not (value is None or value is False or value == self.defaults.get(name) == 0)


def options_of(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def converted(value: Any, kind: Any, from_flag: bool) -> Any:
    """Give `value` the type `kind`, or raise ValueError. Only a flag's text is parsed."""
    nothing = ("",) if Verbatim in options_of(kind) else ("", "none")
    if NoneType in options_of(kind) and (value is None or (from_flag and value.lower() in nothing)):
        return None
    for option in options_of(kind):
        base, *rules = get_args(option) if get_origin(option) is Annotated else (option,)
        try:
            result = _convert_plain(value, base, from_flag)
        except (ValueError, KeyError):
            continue
        if all(rule.holds(result) for rule in rules):
            return result
    raise ValueError(value)


def _convert_plain(value: Any, kind: Any, from_flag: bool) -> Any:
    if get_origin(kind) is Literal and value in get_args(kind):
        return value
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if get_origin(kind) is list and isinstance(value, str | list | tuple):
        items = [item.strip(_MARKS) for item in value.split(",")] if isinstance(value, str) else list(value)
        return [converted(item, get_args(kind)[0], from_flag) for item in items if item != ""]
    if kind == dict[str, str] and isinstance(value, str | dict):
        entries = (
            [re.split("[:=]", entry, maxsplit=1) for entry in re.split("[,;]", value)]
            if isinstance(value, str)
            else value.items()
        )
        return {str(key).strip(_MARKS): str(item).strip(_MARKS) for key, item in entries}
    if kind is bool and (from_flag or isinstance(value, bool)):
        return BOOLEANS[str(value).lower()]
    if kind in (int, float) and (from_flag or not isinstance(value, bool | str)):
        number = float(str(value))
        if kind is float and math.isfinite(number):
            return number
        if number.is_integer():  # also 1e4; digits are read as they are, since a float would round large ones
            return int(value) if str(value).isdigit() else int(number)
    raise ValueError(value)


def described(kind: Any) -> str:
    def one(option: Any) -> str:
        if get_origin(option) is Literal:
            return "one of " + ", ".join(map(str, get_args(option)))
        if get_origin(option) is Annotated:
            return f"{one(get_args(option)[0])} {get_args(option)[1].wording}"
        return _TYPE_NAMES.get(option) or f"a list with commas, each {one(get_args(option)[0])}"

    return ", or ".join(map(one, options_of(kind)))

"""Read a user's rows as questions: a state, options, and perhaps what the answer should be."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import funcy

from utils.data.prepare.layouts import renamed, text_of
from utils.data.prepare.tables import TABLE_SUFFIXES, Fields, parse_list, read_table, suffix_of
from utils.errors import UserError

QuestionType = Literal["choice", "boolean", "score"]
TYPES: tuple[str, ...] = get_args(QuestionType)
_STATES, _LABELS = ("state", "text", "sentence"), ("label", "category", "class", "intent")
FIELDS = (*_STATES, *_LABELS, "question", "options", "type", "target", "state_key", "split", "id")
_TRUTH = dict.fromkeys(("no", "false", "0"), False) | dict.fromkeys(("yes", "true", "1"), True)
_MAX_OPTIONS = 4096


class Question(NamedTuple):
    state: str
    question: str
    type: str
    names: list[str]  # of the options
    descriptions: list[str]  # empty where an option has only a name
    target: list[float] | None  # adds up to 1


def find_tables(place: str) -> list[Path]:
    path = Path(place)
    files = sorted(path.glob("*")) if path.is_dir() else [path] * path.exists()
    # A plain .json file beside the rows is mostly about them, such as a list of the labels.
    tables = [
        file for file in files if suffix_of(file) in TABLE_SUFFIXES and (file == path or suffix_of(file) != ".json")
    ]
    if not tables:
        raise UserError(f"data_dir={place} holds no rows. Give a JSONL, CSV or Parquet file, or a folder of them.")
    return tables


@dataclass(frozen=True)
class QuestionReader:
    """`question`, `type` and `options` are for rows that have none of their own."""

    question: str
    type: str
    options: list[str] | None
    renames: dict[str, str]
    encoding: str | None = None

    def read(self, tables: Iterable[Path]) -> Iterator[tuple[str, Fields, Question]]:
        for origin, fields in self._rows(tables):
            yield origin, fields, self.parse(origin, fields)

    def with_labels_as_options(self, tables: Iterable[Path]) -> "QuestionReader":
        """A plain table offers every label that it uses."""
        labels: set[str] = set()
        for origin, fields in self._rows(tables) if self.options is None else ():
            if "options" not in fields and self._type(fields) != "boolean":
                try:
                    labels |= _labels_in(fields)
                    if len(labels) > _MAX_OPTIONS:
                        raise UserError(
                            f"the labels pass the limit of {_MAX_OPTIONS:,}. Check which column is the label."
                        )
                except UserError as error:
                    raise UserError(f"{origin}: {error}") from None
        if not labels:
            return self
        is_numeric = all(map(_is_number, labels))
        if self.type == "score" and not is_numeric:
            raise UserError("The labels of score rows aren't numbers. Give their order, as --options=low,middle,high.")
        if twins := funcy.first(same for same in funcy.group_by(str.casefold, sorted(labels)).values() if same[1:]):
            raise UserError(f"The labels {twins} differ only in case. Spell them alike, or list --options.")
        return replace(self, options=sorted(labels, key=float if is_numeric else str))

    def parse(self, origin: str, fields: Fields) -> Question:
        try:
            if (kind := self._type(fields)) not in TYPES:
                raise UserError(f"unknown type '{kind:.40}'. Use one of {', '.join(TYPES)}.")
            if (state := _first(fields, _STATES)) is None and "question" not in fields:
                raise UserError(f"it has no state, but {', '.join(fields)}. Name one with --columns=state=THEIR_NAME.")
            given = fields.get("options", ["no", "yes"] if kind == "boolean" else None)
            names, descriptions = self._shared_options if given is None else _options(given)
            if kind == "boolean" and len(names) != 2:
                raise UserError(f"a boolean row has two options, not {len(names)}. Leave them out for no and yes.")
            question = text_of(fields.get("question", self.question), "question").strip()
            return Question(_state(state), question, kind, names, descriptions, _target(fields, names, kind))
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None

    @cached_property
    def _shared_options(self) -> tuple[list[str], list[str]]:
        return _options(self.options)

    def _type(self, fields: Fields) -> str:
        return str(fields.get("type", self.type)).strip().lower()

    def _rows(self, tables: Iterable[Path]) -> Iterator[tuple[str, Fields]]:
        for origin, fields in funcy.cat(read_table(table, self.encoding, (*FIELDS, *self.renames)) for table in tables):
            try:
                if isinstance(fields, UserError):
                    raise fields
                yield origin, filled(renamed(fields, self.renames))
            except UserError as error:
                raise UserError(f"{origin}: {error}") from None


def filled(fields: Fields) -> Fields:
    """An empty cell is a missing value, but a state may be empty."""
    return {name: x for name, x in fields.items() if x is not None and (str(x).strip() or name in _STATES)}


def _first(fields: Fields, names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _state(value: Any) -> str:
    """JSON reads the same from a JSONL row and from a cell."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = funcy.ignore((ValueError, RecursionError), value)(json.loads)(value)
    is_text = isinstance(value, str | None)
    return text_of(value or "" if is_text else json.dumps(value, ensure_ascii=False, default=str), "state").strip()


def _structured(value: Any) -> Any:
    """A cell holds a list as JSON, as Python prints it, or with | between its items."""
    if not isinstance(value, str):
        return value
    try:
        if value.lstrip().startswith(("[", "{")):
            return parse_list(value.strip())
    except (ValueError, SyntaxError, RecursionError):
        raise UserError(f"{value!r:.40} can't be read as a list. Write it as JSON.") from None
    return value.split("|") if "|" in value else value


def _is_number(value: Any) -> bool:
    try:
        return not isinstance(value, bool) and math.isfinite(float(value))
    except (TypeError, ValueError, OverflowError):
        return False


def _name(value: Any) -> str:
    """pandas writes the whole numbers of a column with gaps as 2.0."""
    name = text_of(str(value).lower() if isinstance(value, bool | float) else value, "an option or label").strip()
    return name.removesuffix(".0") if _is_number(name) else name


def _labels_in(fields: Fields) -> set[str]:
    target, label = _structured(fields.get("target")), _first(fields, _LABELS)
    if target is None:
        return set() if label is None else {_name(label)}
    votes = target if isinstance(target, list | dict) else [target]
    return {_name(vote) for vote in votes if isinstance(target, dict) or not _is_number(vote)}


def _options(given: Any) -> tuple[list[str], list[str]]:
    listed = _structured(given)
    if isinstance(listed, list) and all(isinstance(one, dict) for one in listed):
        pairs = [(_first(one, ("name", "id", "label")), _first(one, ("description", "text"))) for one in listed]
    else:
        pairs = (
            list(listed.items())
            if isinstance(listed, dict)
            else [(one, "") for one in listed]
            if isinstance(listed, list)
            else []
        )
    names = [_name(name) for name, _ in pairs]
    if not 2 <= len(set(names)) == len(names) <= _MAX_OPTIONS or "" in names:
        raise UserError(
            f"it needs from 2 to {_MAX_OPTIONS:,} different options, and has {given!r:.60}. List them in the row as "
            '["a", "b"], or for all rows as --options=a,b.'
        )
    return names, [text_of(text or "", "an option").strip() for _, text in pairs]


def _place(label: Any, names: list[str], kind: str) -> int:
    """By name; or as true or false; or, where the options aren't numbers, by place from 0."""
    name, lowered = _name(label), [name.casefold() for name in names]
    if name in names:
        return names.index(name)
    if lowered.count(name.casefold()) == 1:
        return lowered.index(name.casefold())
    truths = [_TRUTH.get(one) for one in lowered]
    if kind == "boolean" and name.casefold() in _TRUTH and _TRUTH[name.casefold()] in truths:
        return truths.index(_TRUTH[name.casefold()])
    if name in map(str, range(len(names))) and not any(map(_is_number, names)):
        return int(name)
    raise UserError(f"the label {name!r:.40} is not among its options ({', '.join(names):.120}). Correct it.")


def _target(fields: Fields, names: list[str], kind: str) -> list[float] | None:
    label, target = _first(fields, _LABELS), _structured(fields.get("target"))
    if target is None and label is None:
        return None
    if kind == "boolean" and _is_number(target):  # the chance of yes
        target = {"yes": float(target), "no": 1 - float(target)}
    if target is None or isinstance(target, str | bool):
        target = {_name(label if target is None else target): 1}
    if isinstance(target, list) and not any(map(_is_number, target)):  # each rater's vote
        target = funcy.count_reps(map(_name, target))
    if isinstance(target, list) and len(target) == len(names):
        weights = list(enumerate(target))
    elif isinstance(target, dict):
        weights = [(_place(name, names, kind), weight) for name, weight in target.items()]
    else:
        raise UserError(f"its target {target!r:.40} needs a number for each of its {len(names)} options. Correct it.")
    if not all(_is_number(weight) and float(weight) >= 0 for _, weight in weights):
        raise UserError(f"its target {target!r:.60} has a negative value, or one that is no number. Correct it.")
    if not 0 < (total := sum(float(weight) for _, weight in weights)) < math.inf:
        raise UserError("its target has no weight on any option. Correct it, or remove the row.")
    shares = [0.0] * len(names)
    for place, weight in weights:
        shares[place] += float(weight) / total
    return shares

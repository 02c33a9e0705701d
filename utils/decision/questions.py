"""Read a user's rows as questions: a state, options, and perhaps what the answer should be."""

import json
import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import funcy

from ..data.tables import TABLE_SUFFIXES, renamed, sound_rows, suffix_of
from ..errors import UserError, at
from ..text.reading import Fields, parse_list, text_of

QuestionType = Literal["choice", "boolean", "score"]
TYPES: tuple[str, ...] = get_args(QuestionType)
_SPELLINGS = {
    "state": ("state", "text", "sentence"),
    "label": ("label", "category", "class", "intent"),
    "options": ("options", "choices"),
}
FIELDS = (*funcy.cat(_SPELLINGS.values()), "question", "type", "target", "state_key", "split", "id")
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
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path] * path.exists()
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
    sorts_keys: bool = False  # of a JSON state; the first release didn't

    def read(self, tables: Iterable[Path]) -> Iterator[tuple[str, Fields, Question]]:
        for origin, fields in self._rows(tables):
            with at(origin):
                yield origin, fields, self._question(fields)

    def parse(self, origin: str, row: Mapping[str, Any]) -> Question:
        with at(origin):
            if not isinstance(row, Mapping):
                raise UserError(f'{row!r:.40} is no mapping. Give a list of rows, such as [{{"state": "..."}}].')
            return self._question(self._settled(dict(row)))

    def with_labels_as_options(self, tables: Iterable[Path]) -> "QuestionReader":
        """A plain table offers every label that it uses."""
        labels, is_ordered = set[str](), False
        for origin, fields in self._rows(tables) if self.options is None else ():
            if "options" not in fields and self._type(fields) != "boolean":
                with at(origin):
                    labels |= _labels_in(fields)
                    is_ordered |= self._type(fields) == "score"
                    if len(labels) > _MAX_OPTIONS:
                        raise UserError(
                            f"the labels pass the limit of {_MAX_OPTIONS:,}. Check which column is the label."
                        )
        if not labels:
            return self
        is_numeric = all(map(_is_number, labels))
        if is_ordered and not is_numeric:
            raise UserError("The labels of score rows aren't numbers. Give their order, as --options=low,middle,high.")
        if twins := funcy.first(same for same in funcy.group_by(_loosely, sorted(labels)).values() if same[1:]):
            raise UserError(f"The labels {twins} differ only in case or marks. Spell them alike, or list --options.")
        return replace(self, options=sorted(labels, key=float if is_numeric else str))

    def _question(self, fields: Fields) -> Question:
        if (kind := self._type(fields)) not in TYPES:
            raise UserError(f"unknown type '{kind:.40}'. Use one of {', '.join(TYPES)}.")
        if "state" not in fields:  # a question may stand alone, but not beside a text that would go unread
            unread = [name for name, value in fields.items() if name not in FIELDS and " " in str(value).strip()]
            if unread or "question" not in fields:
                raise UserError(
                    f"it has no state, but {', '.join(unread or fields)}. Name one with --columns=state=THEIR_NAME, "
                    "or add an empty 'state'."
                )
        given = fields.get("options", ["no", "yes"] if kind == "boolean" else None)
        names, descriptions = self._shared_options if given is None else _options(given)
        if kind == "boolean" and len(names) != 2:
            raise UserError(f"a boolean row has two options, not {len(names)}. Leave them out for no and yes.")
        question = text_of(fields.get("question", self.question), "question").strip()
        state = _state(fields.get("state"), self.sorts_keys)
        return Question(state, question, kind, names, descriptions, _target(fields, names, kind))

    @cached_property
    def _shared_options(self) -> tuple[list[str], list[str]]:
        return _options(self.options)

    def _type(self, fields: Fields) -> str:
        return str(fields.get("type", self.type)).strip().lower()

    def _rows(self, tables: Iterable[Path]) -> Iterator[tuple[str, Fields]]:
        for origin, fields in funcy.cat(sound_rows(table, self.encoding, (*FIELDS, *self.renames)) for table in tables):
            with at(origin):
                yield origin, self._settled(fields)

    def _settled(self, fields: Fields) -> Fields:
        """With one spelling of each name, and no empty cells. A state may be empty."""
        fields = renamed(fields, self.renames)
        # Beside a label or a target, even an empty one, a category is something else.
        is_settled = {"label": fields.keys() & {"label", "target"}, "options": "options" in fields}
        for ours, spellings in _SPELLINGS.items():
            found = [name for name in spellings if name in self.renames.values()]
            found = found or [name for name in spellings if name in fields and not is_settled.get(ours)]
            found = [name for name in found if _is_filled(fields[name])] or found[:1]
            if len(found) > 1:  # beside a text, `state` may well be Ohio, or "open"
                raise UserError(f"it has both {found[0]} and {found[1]}. Choose one, as --columns={ours}={found[1]}.")
            if found:
                fields[ours] = fields.pop(found[0])
        return {name: x for name, x in fields.items() if _is_filled(x) or (name == "state" and isinstance(x, str))}


def _is_filled(value: Any) -> bool:
    """pandas has NaN for an empty cell."""
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def _first(fields: Fields, names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _state(value: Any, sorts_keys: bool) -> str:
    """JSON reads the same from a JSONL row and from a cell."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = funcy.ignore((ValueError, RecursionError), value)(json.loads)(value)
    if not isinstance(value, str | None):
        value = json.dumps(value, ensure_ascii=False, default=str)
        if sorts_keys:  # only now are all keys strings, and accents written in one way
            value = json.dumps(json.loads(text_of(value, "state")), ensure_ascii=False, sort_keys=True)
    return text_of(value or "", "state").strip()


def _structured(value: Any) -> Any:
    """A cell holds a list as JSON, as Python prints it, or with | between its items."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, tuple) else value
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


def _loosely(label: str) -> str:
    """What two spellings of one label have in common."""
    return unicodedata.normalize("NFKC", label).casefold().replace("_", " ").rstrip(".")


def _labels_in(fields: Fields) -> set[str]:
    target = _structured(fields["target"]) if "target" in fields else fields.get("label")
    if "target" not in fields or not isinstance(target, list | dict):
        return set() if target is None else {_name(target)}
    return {_name(vote) for vote in target if isinstance(target, dict) or not _is_number(vote)}


def _options(given: Any) -> tuple[list[str], list[str]]:
    listed = _structured(given)
    if isinstance(listed, list) and all(isinstance(one, dict) for one in listed):
        pairs = [(_first(one, ("name", "id", "label")), _first(one, ("description", "text"))) for one in listed]
    elif isinstance(listed, dict):
        pairs = list(listed.items())
    else:
        pairs = [(one, "") for one in listed] if isinstance(listed, list) else []
    names = [_name(name) for name, _ in pairs]
    if not 2 <= len(set(names)) == len(names) <= _MAX_OPTIONS or "" in names:
        raise UserError(
            f"it needs from 2 to {_MAX_OPTIONS:,} different options, and has {given!r:.60}. List them in the row as "
            '["a", "b"], or in training, for all rows, as --options=a,b.'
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
    label, target = fields.get("label"), _structured(fields.get("target"))
    if target is None and label is None:
        return None
    if kind == "boolean" and _is_number(target):  # the chance of yes
        target = {"yes": float(target), "no": 1 - float(target)}
    if not isinstance(target, list | dict):
        if label is not None and target is not None and _name(label).casefold() != _name(target).casefold():
            raise UserError(
                f"its label is {label!r:.40}, and its target {target!r:.40}. Remove one, or for the label, add "
                "--columns=target=label."
            )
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

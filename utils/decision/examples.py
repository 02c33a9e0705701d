"""Check every row once, index it, split it, and serve batches with the training rows' options varied."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..data.row_store import Entry, RowStore, open_store
from ..data.selection import tell_of_left_out
from ..errors import UserError, at
from ..prepare.splits import SPLITS, group_of, hold_out_groups, splits_of_files
from ..resuming import progress_bar
from .batch import Collator, DecisionBatch
from .questions import Question, QuestionReader

_PARTS = ("train", "val", "test")
_COLUMNS = ["part", "group", "state", "n_tokens", "n_chunk_tokens", "is_cut"]
_MAX_SHARING = 8  # questions on one long state that go into a batch together


@dataclass(frozen=True)
class Budget:
    max_tokens: int
    max_attn: int
    longest_sequence: int
    n_shared: int = 0  # tokens of the options that stand apart and that every row has

    def fits(self, sizes: np.ndarray) -> bool:
        n_tokens = sizes.sum() + self.n_shared
        return bool(n_tokens <= self.max_tokens and n_tokens * min(sizes.max(), self.longest_sequence) <= self.max_attn)


@dataclass(frozen=True, kw_only=True)
class Variation:
    """Of choice rows. Ordered options never move."""

    seed: int
    shuffle_options: bool
    options_per_row: int | None
    rename_options: float

    def apply(self, question: Question, epoch: int, row: int) -> Question:
        if question.type != "choice":
            return question
        rng, target = np.random.default_rng([self.seed, epoch, row]), np.array(question.target)
        order = rng.permutation(len(target))
        if self.options_per_row:  # every option that the target has weight on stays
            n_others = max(1, self.options_per_row - np.count_nonzero(target))
            order = order[(target[order] > 0) | (np.cumsum(target[order] == 0) <= n_others)]
        order = rng.permutation(order) if self.shuffle_options else np.sort(order)
        names, descriptions = ([listed[i] for i in order] for listed in (question.names, question.descriptions))
        question = question._replace(names=names, descriptions=descriptions, target=target[order].tolist())
        return with_neutral_ids(question) if rng.random() < self.rename_options else question


def with_neutral_ids(question: Question, number: int | None = None) -> Question:
    """An option that has no description is described by its old name."""
    texts = [text or name.replace("_", " ") for name, text in zip(question.names, question.descriptions, strict=True)]
    return question._replace(names=[f"option {number or i + 1}" for i in range(len(texts))], descriptions=texts)


class Questions:
    """An example is a row, or a few rows on one long state, so that its chunks are encoded once for them."""

    def __init__(
        self, store: RowStore, rows: np.ndarray, collator: Collator, budget: Budget, variation: Variation | None = None
    ) -> None:
        self._store, self._collator, self._variation = store, collator, variation
        index, is_long = store.index, store.index["n_chunk_tokens"][rows] > 0
        short, long = rows[~is_long], rows[is_long][np.argsort(index["state"][rows[is_long]], kind="stable")]
        starts, sizes = list[int](), list[int]()
        for i, (state, n_tokens, n_chunk_tokens) in enumerate(index[long][["state", "n_tokens", "n_chunk_tokens"]]):
            is_shared = starts and state == index["state"][long[i - 1]] and i - starts[-1] < _MAX_SHARING
            if not (is_shared and budget.fits(np.array([sizes[-1] + n_tokens]))):
                starts.append(i)
                sizes.append(n_chunk_tokens)
            sizes[-1] += n_tokens
        self.rows = np.concatenate([short, long])
        self._starts = np.concatenate([np.arange(len(short)), len(short) + np.array([*starts, len(long)])])
        self._sizes = np.concatenate([index["n_tokens"][short], np.array(sizes, np.int64)])

    def __len__(self) -> int:
        return len(self._sizes)

    def question(self, row: int) -> Question:
        return Question(**self._store[row])

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return self._sizes[indices]

    def batch(self, indices: Iterable[int], epoch: int = 0) -> DecisionBatch:
        rows = [row for i in indices for row in self.rows[self._starts[i] : self._starts[i + 1]]]
        vary = self._variation.apply if self._variation else lambda question, epoch, row: question
        return self._collator.collate([vary(self.question(row), epoch, row) for row in rows])


def open_questions(
    tables: list[Path],
    reader: QuestionReader,
    collator: Collator,
    processor: Any,
    budget: Budget,
    renames_options: bool,
    cache: Path | None,
    split_by_name: bool,
) -> RowStore:
    """Its notes hold `options`, for rows with none of their own, and `n_shared` for the budget."""
    named = splits_of_files(tables) if split_by_name else {}

    def read(notes: dict[str, Any]) -> Iterator[Entry]:
        full = reader.with_labels_as_options(tables)
        notes |= {"options": full.options, "n_shared": 0}
        rows = ((table, *row) for table in tables for row in full.read([table]))
        for table, origin, fields, question in progress_bar(rows, "checking", "rows"):
            if "split" not in fields and named.get(table, "train") != "train":
                notes.setdefault("held_out", {})[table.name] = named[table]
            with at(origin):
                if question.target is None:
                    raise UserError(
                        f"it has no label or target, but {', '.join(fields)}. Name one with --columns=label=THEIR_NAME."
                    )
                if (split := str(fields.get("split", named.get(table, "train"))).strip().lower()) not in SPLITS:
                    raise UserError(f"unknown split '{split:.40}'. Use one of {', '.join(SPLITS)}.")
                is_renamed = renames_options and question.type == "choice"
                forms = [collator.encode(one) for one in [question, *[with_neutral_ids(question, 4096)] * is_renamed]]
                size, n_chunk_tokens = max(map(collator.size, forms)), sum(map(len, forms[0].chunks))
                if not budget.fits(np.array([size + n_chunk_tokens])):
                    raise UserError(
                        f"its {size + n_chunk_tokens:,} tokens alone pass max_tokens or max_attn. Raise those."
                    )
            if collator.config.options_apart and "options" not in fields and not is_renamed:
                size, with_options = collator.size(forms[0], with_options=False), size
                notes["n_shared"] = max(notes["n_shared"], with_options - size)
            part = _PARTS.index(SPLITS[split])
            state = group_of(question.state or question.question)
            group = group_of(str(fields["state_key"])) if "state_key" in fields else state
            yield Entry(question._asdict(), (part, group, state, size, n_chunk_tokens, forms[0].is_cut))

    depends_on = [asdict(reader), processor, vars(budget), renames_options, *named.values()]
    return open_store(cache, tables, depends_on, _COLUMNS, read)


def split_rows(
    store: RowStore, val_fraction: float, checks_rows: bool, say: Callable[[str], None]
) -> dict[str, np.ndarray]:
    """val is watched in training and fits the calibration. test is only reported. A state stays in one part."""
    parts, groups = store.index["part"].copy(), store.index["group"]

    def move(source: int, destination: int, fraction: float) -> None:
        rows = np.flatnonzero(parts == source)
        parts[rows[hold_out_groups(groups[rows], fraction)]] = destination

    has_test = (parts == 2).any()
    if not (parts == 1).any():
        move(0, 1, val_fraction / (1 + has_test))
    if not has_test:
        move(1, 2, 0.5)
    if checks_rows:
        parts[_unfit_for_training(store.index, parts, say)] = -1
    rows = {name: np.flatnonzero(parts == number) for number, name in enumerate(_PARTS)}
    say("rows: " + ", ".join(f"{len(members):,} {name}" for name, members in rows.items()))
    if files := store.notes.get("held_out"):
        say(f"held out by their names: {', '.join(files)}; split_by_name=False pools them")
    return rows


def _unfit_for_training(index: np.ndarray, parts: np.ndarray, say: Callable[[str], None]) -> np.ndarray:
    is_train = parts == 0
    is_leaked = is_train & np.isin(index["group"], index["group"][~is_train])
    if is_leaked.any():
        say(f"left out {is_leaked.sum():,} training rows whose state is also held out")
    is_cut, is_empty = is_train & (index["is_cut"] > 0), is_train & (index["state"] == group_of(""))
    causes = {"have a state that goes on past max_state_chunks": is_cut, "have no state and no question": is_empty}
    remedy = "Raise max_state_chunks." if is_cut.any() else "Name the state's column with --columns=state=THEIR_NAME."
    counts = +Counter({cause: int(rows.sum()) for cause, rows in causes.items()})
    tell_of_left_out(counts, int(is_train.sum()), "training rows", remedy, say)
    return is_leaked | is_cut | is_empty

"""The first pass: check every row, pair scored candidates and choose the split, before anything is written."""

import hashlib
import json
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import funcy
import numpy as np

from ..audio.recordings import Clip, is_silent, measure
from ..data.conditioning import NONE
from ..errors import UserError
from ..files import Spool
from ..preference.pairing import pair_by_score
from ..resuming import progress_bar
from ..text.reading import field_name
from .records import BadRow, Document, Record, Sampled, Side, Span, Stored
from .report import Report
from .splits import CODES, LEFT_OUT, TEST, TRAIN, UNSTATED, VAL, Placement, first_with_the_same

_MIN_TEXT_FILES = 100  # of fewer, the end of each is held out
_FEW_PROMPTS = 5
_MAX_SECONDS = 3600  # of one row, whose wave is whole in memory
_ROUNDING_SECONDS = 0.1  # by which a stated duration may miss its file's end
_SLOWEST_SPEECH = 3  # characters a second; a title has fewer
_SHORTEST_SENTENCE = 16  # characters


class Survey:
    """Records wait in a temporary file, so that later passes needn't parse the input again, nor hold it."""

    def __init__(self, report: Report, *, group_by: str | None = None, window_seconds: float | None = None) -> None:
        self._report = report
        self._group_by = group_by and field_name(group_by)
        self._window_seconds = window_seconds
        self._measure = lru_cache(1)(measure)  # the spans of one file follow each other
        self._spool = Spool()
        self._kept = array("q")  # their places in the spool
        self._placement = Placement()
        self._contents = array("Q")  # a hash of each record's prompt and sides
        self._text_files: list[int] = []  # their places among the records
        self._files = array("Q")  # a hash of each record's recording
        self._clips = array("Q")  # and of the part of it that the record means
        self.fields: set[str] = set()  # that go into the metas alone
        self.covers: list[int] = []  # their places among the records
        self.first: Record | None = None
        self.datasets: dict[str, int] = {}  # name -> number
        self.sample_rates: Counter[int] = Counter()  # 0 stands for codes
        self.n_characters = 0

    def add(self, name: str, records: Iterable[Record | BadRow]) -> None:
        """Read one input."""
        candidates: dict[int, list[tuple[float, int]]] = {}  # by prompt: score and place in the spool
        has_splits = None
        first_place, untranscribed = len(self._kept), list[int]()
        for record in progress_bar(records, f"checking {name}", "rows"):
            if isinstance(record, BadRow):
                self._report.bad(record)
                continue
            record = replace(record, meta=record.meta | {"dataset": str(record.meta.get("dataset") or name).strip()})
            has_splits = bool(record.split) if has_splits is None else has_splits
            self._require_like_the_first(record, has_splits)
            try:
                self._check_group(record)
                record = self._measured(record) if isinstance(record.sides[0], Clip) else record
                is_mute = _is_mute(record)
            except UserError as error:
                self._report.bad(BadRow(record.origin, str(error)))
                continue
            self.first = self.first or record
            self.fields.update(record.meta)
            if reason := _reason_to_drop(record):
                self._report.drop(reason, record.origin)
            elif is_mute:
                self._report.leave_out(BadRow(record.origin, "its recording is silent"))
            elif record.score is None:
                place = len(self._kept)
                self._keep(record)
                if isinstance(record.sides[0], Clip) and not record.prompt and place < len(self._kept):
                    untranscribed.append(place)
            else:
                key = _hash(json.dumps([record.prompt, record.split, record.meta["dataset"]]))
                candidates.setdefault(key, []).append((record.score, self._spool.add(record)))
        for scored in candidates.values():
            self._pair(scored)

        if len(untranscribed) < len(self._kept) - first_place:
            remedy = (
                "Add it. Recordings that are meant to have none go in an input of their own: --input=a=PATH,b=PATH."
            )
            self._refuse(untranscribed, f"it has no transcript, and other recordings of {name} do. {remedy}")

    def refuse_repeats(self) -> None:
        """One recording can't say two things. Mostly a list's offsets have gone unread."""
        if not self._clips:
            return
        firsts = first_with_the_same(np.array(self._clips)[:, None])[:, 0]
        contents = np.array(self._contents)
        is_at_odds = np.isin(firsts, firsts[contents != contents[firsts]])
        self._refuse(
            np.flatnonzero(is_at_odds).tolist(),
            "its recording has another transcript in another row. If they mean parts of it, give each its offset and "
            "duration in seconds. For several captions of a recording, put each kind in a data set of its own.",
        )

    def check_prompts(self, check: Callable[[str], None]) -> None:
        for place, offset in enumerate(self._kept):
            try:
                check(str(self._spool[offset].prompt))
            except UserError as error:
                self._refuse([place], str(error))

    def choose_splits(self, val_fraction: float, seed: int) -> bool:
        """Give a split to the rows that state none, and say whether there were any."""
        originals, codes = self._originals(), self._placement.codes
        self._drop_copies("test", (TRAIN, VAL, UNSTATED))
        self._drop_copies("val", (TRAIN, UNSTATED))
        if (codes == TEST).any() and not (codes == VAL).any():
            codes[codes == TRAIN] = UNSTATED
        is_unstated = codes == UNSTATED
        had_unstated = bool(is_unstated.any())
        if len(self._text_files) < _MIN_TEXT_FILES and not self._group_by:
            is_unstated[self._text_files] = False  # `records` holds out the end of each
        rows = np.flatnonzero(is_unstated)
        originals = np.where(is_unstated[originals] & (originals != NONE), is_unstated.cumsum()[originals] - 1, NONE)
        are_clips = bool(self.first and self.first.kind.endswith("recordings"))
        self._report.notes += self._placement.hold_out(
            rows, originals[rows], val_fraction, seed, self._group_by, are_clips
        )
        self._val_fraction = val_fraction
        if not self.count("train"):
            why = "; ".join(self._report.drops()) or ("all are held out" if self.first else "it holds none")
            raise UserError(f"The input leaves no row to train on ({why}). Check it.")
        if had_unstated and self.first and self.first.kind == "recordings" and not self._group_by:
            self._name_unheard_prompts()
        return had_unstated

    def count(self, split: str) -> int:
        splits = self._placement.splits
        return splits.count(CODES[split]) + splits.count(UNSTATED) * (split != "test")

    def records(self, split: str) -> Iterator[Record]:
        """In input order."""
        for offset, code in zip(self._kept, self._placement.splits, strict=True):
            if code == CODES[split]:
                yield self._spool[offset]
            elif code == UNSTATED and split != "test":
                record = self._spool[offset]
                (whole,) = record.sides
                assert isinstance(whole, Document)
                cut = max(1, int(whole.stop * (1 - self._val_fraction)))
                part = whole._replace(stop=cut) if split == "train" else whole._replace(start=cut)
                if part.stop > part.start:
                    yield replace(record, sides=(part,))

    def _refuse(self, places: list[int], problem: str) -> None:
        for place in places:
            self._report.bad(BadRow(self._spool[self._kept[place]].origin, problem))
            self._placement.splits[place] = LEFT_OUT

    def _drop_copies(self, split: str, among: tuple[int, ...]) -> None:
        codes, contents = self._placement.codes, np.array(self._contents)
        for place in np.flatnonzero(np.isin(contents, contents[codes == CODES[split]]) & np.isin(codes, among)):
            self._report.drop(f"a copy of a {split} row", self._spool[self._kept[place]].origin)
            codes[place] = LEFT_OUT

    def _name_unheard_prompts(self) -> None:
        """Of a few words that are each said many times, the user may want the model to learn all."""
        prompts = funcy.take(_FEW_PROMPTS, funcy.distinct(str(record.prompt) for record in self.records("val")))
        if all(prompts) and len(prompts) < min(_FEW_PROMPTS, self.count("val") // _FEW_PROMPTS):
            self._report.notes.append(
                f"held out, and so never trained on: every recording of {', '.join(map(repr, prompts))}. To train on "
                "every prompt, add --group_by=file_name or --group_by=speaker"
            )

    def _originals(self) -> np.ndarray:
        """For each record, the place of the one that it is a cover of."""
        originals = np.full(len(self._kept), NONE)
        sets, splits = self._placement.datasets, self._placement.splits
        places = {key: place for place, key in enumerate(zip(self._files, sets, strict=True))} if self.covers else {}
        for place in self.covers:
            cover = self._spool[self._kept[place]]
            originals[place] = original = places.get((_hash(os.path.abspath(cover.cover_of or "")), sets[place]), place)
            if original == place:
                raise UserError(
                    f"{cover.origin}: cover_of is {cover.meta['cover_of']!r:.80}, which no other row of its data set "
                    "has as its file_name. Correct it, or list the original."
                )
            if len({splits[original], splits[place]} - {LEFT_OUT}) > 1:
                raise UserError(f"{cover.origin}: this cover and its original state different splits. Give them one.")
        return originals

    def _require_like_the_first(self, record: Record, has_splits: bool) -> None:
        """Never skipped, since the first row may be the odd one."""
        if self.first and record.kind != self.first.kind:
            kinds = f"holds {record.kind}, but {self.first.origin} holds {self.first.kind}"
            raise UserError(f"{record.origin} {kinds}. Prepare them apart.")
        if bool(record.split) != has_splits and not isinstance(record.sides[0], Stored):
            raise UserError(f"{record.origin}: only some rows have a split. Give every row one, or none.")

    def _check_group(self, record: Record) -> None:
        if self._group_by and self._group_by not in ("prompt", "file_name", *record.meta):
            raise UserError(f"it has no '{self._group_by}' field for group_by. Choose from {', '.join(record.meta)}.")

    def _measured(self, record: Record) -> Record:
        clips = list(map(self._measure, record.sides))  # type: ignore[arg-type]
        if record.span:
            clips = [_within(clip, record.span) for clip in clips]
        for clip in clips:
            if clip.is_codes and self._window_seconds:
                raise UserError("window_seconds can't cut codes. Leave it out: pretraining draws windows of long rows.")
            if min(clip.seconds, self._window_seconds or clip.seconds) > _MAX_SECONDS:
                raise UserError(
                    f"{clip} lasts {clip.seconds:.0f} s, past the limit of {_MAX_SECONDS}. Set window_seconds."
                )
            may_be_said = len(record.prompt) >= max(_SHORTEST_SENTENCE, _SLOWEST_SPEECH * clip.seconds)
            if may_be_said and clip.seconds > (self._window_seconds or clip.seconds):
                raise UserError(
                    "its text is long enough to be a transcript, which no window of it would match. Leave out "
                    "window_seconds, or give each sentence a row of its own, with its offset and duration."
                )
            self.sample_rates[clip.rate] += 1
        return replace(record, sides=tuple(clips))

    def _keep(self, record: Record) -> None:
        if len(record.sides) == 2 and record.sides[0] == record.sides[1]:
            self._report.drop("identical sides", record.origin)
            return
        side, offset, said = record.sides[0], self._spool.add(record), repr((record.prompt, record.sides))
        is_text_file = isinstance(side, Document) and not isinstance(side.text, str)
        if is_text_file:
            self._text_files.append(len(self._kept))
        self.n_characters += side.stop if isinstance(side, Document) and is_text_file else len(said)
        topic = str(record.meta[self._group_by]).strip() if self._group_by in record.meta else record.topic
        if self._group_by == "file_name" and isinstance(side, Clip | Stored):
            topic = str(side if isinstance(side, Clip) else side.path)
        self._files.append(_hash(os.path.abspath(side.path)) if isinstance(side, Clip | Stored) else 0)
        if record.kind == "recordings" and isinstance(side, Clip):
            self._clips.append(_hash(repr((_as_found(side), record.context, record.meta["dataset"]))))
        if record.cover_of:
            self.covers.append(len(self._kept))
        is_linked = len(record.sides) == 2 or isinstance(side, Clip)
        sides = [_hash(repr(_as_found(one))) for one in record.sides]
        self._contents.append(_hash(repr((record.prompt, record.context, sides))))
        dataset = self.datasets.setdefault(record.meta["dataset"], len(self.datasets))
        self._placement.add(record.split, dataset, _hash(topic or f"\0{len(self._kept)}"), sides * is_linked)
        self._kept.append(offset)

    def _pair(self, scored: list[tuple[float, int]]) -> None:
        repeats: dict[str, list[tuple[float, int]]] = funcy.group_by(
            lambda one: repr(self._spool[one[1]].sides), scored
        )
        for _, offset in funcy.cat(same[1:] for same in repeats.values()):
            self._report.drop(
                "a reply that its prompt has already, which gets their mean score", self._spool[offset].origin
            )
        scored = [(sum(score for score, _ in same) / len(same), same[0][1]) for same in repeats.values()]
        left_over = {offset for _, offset in scored}
        for places in pair_by_score(np.array([score for score, _ in scored]), range(len(scored))):
            (high, better), (low, worse) = (scored[i] for i in places)
            left_over -= {better, worse}
            chosen, rejected = self._spool[better], self._spool[worse]
            meta = chosen.meta | {"chosen_score": high, "rejected_score": low}
            self._keep(replace(chosen, sides=rejected.sides + chosen.sides, meta=meta, score=None))
        for offset in sorted(left_over):
            self._report.drop("left over, with no partner of another score for its prompt", self._spool[offset].origin)


def _reason_to_drop(record: Record) -> str | None:
    for side in record.sides:
        if isinstance(side, Clip) and side.stop == side.start:
            return "empty recording"
        if isinstance(side, Document) and not (side.text.strip() if isinstance(side.text, str) else side.stop):
            return "empty document"
    return None


def _is_mute(record: Record) -> bool:
    """A pair's rejected side may well be silent."""
    clip = record.sides[0]
    return record.kind == "recordings" and isinstance(clip, Clip) and not clip.is_codes and is_silent(clip)


def _as_found(side: Side) -> object:
    """The same, however a row spells its path, and whatever prompt it was drawn for."""
    if isinstance(side, Clip):
        return side._replace(path=Path(os.path.abspath(side.path)))
    if isinstance(side, Stored):
        return side.path
    return side.ids if isinstance(side, Sampled) else side


def _within(whole: Clip, span: Span) -> Clip:
    if whole.is_codes:
        raise UserError("an offset or a duration can't cut codes. Remove those fields, or cut the array.")
    start = span.offset or 0.0
    end = whole.seconds if span.duration is None else start + span.duration
    if span.offset is None and end > whole.seconds - _ROUNDING_SECONDS:  # only says how long the file is
        return whole
    if start >= whole.seconds or end > whole.seconds + _ROUNDING_SECONDS:
        raise UserError(
            f"its span is from {start:g} to {end:g} s, and {whole} ends at {whole.seconds:g} s. "
            "Give offset and duration in seconds."
        )
    return whole._replace(start=round(start * whole.rate), stop=min(round(end * whole.rate), whole.stop or 0))


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())

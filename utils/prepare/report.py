"""What preparation tells the user: what it kept and dropped, and why; and what a data folder holds."""

import hashlib
import json
from collections import Counter
from pathlib import Path

import numpy as np

from ..data.batch import RowShape, StoredRow
from ..data.examples import Rows
from ..data.folder import Data, open_data, verify_checksums
from ..data.lengths import default_shape
from ..data.shards import Split
from ..errors import UserError
from ..layouts import layout_of
from .records import BadRow

_N_SHOWN = 2  # examples of each split
_SHOWN_TOKENS = 120  # of a row's start and of its end


class Report:
    def __init__(self, skip_bad_rows: bool) -> None:
        self.skips_bad_rows = skip_bad_rows
        self.dropped: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()  # of kept rows that are worth a word
        self.notes: list[str] = []
        self._first_dropped: dict[str, str] = {}
        self._bad_rows: list[BadRow] = []
        self._first_problem = ""
        self._remarks: Counter[str] = Counter()
        self._first_remarked: dict[str, str] = {}

    def remark(self, text: str, example: object, n: int = 1) -> None:
        """Count what the user should know of. `text` has places for the count `{n}` and for the `{first}` example."""
        if n:
            self._remarks[text] += n
            self._first_remarked.setdefault(text, str(example))

    def take_remarks(self) -> list[str]:
        remarks, self._remarks = self._remarks, Counter()
        return [
            text.replace("{n}", f"{n:,}").replace("{first}", self._first_remarked[text]) for text, n in remarks.items()
        ]

    def drop(self, reason: str, origin: str) -> None:
        self.dropped[reason] += 1
        self._first_dropped.setdefault(reason, origin)

    def bad(self, row: BadRow) -> None:
        if not self.skips_bad_rows:
            raise UserError(f"{row.origin}: {row.problem} (--skip_bad_rows=True goes on without such rows.)")
        self._bad_rows.append(row)
        self._first_problem = self._first_problem or row.problem
        self.drop(f"bad rows, listed in bad_rows.jsonl; the first: {self._first_problem}", row.origin)

    def leave_out(self, row: BadRow) -> None:
        """For what large corpora always hold a few of, so it stops no job."""
        self._bad_rows.append(row)
        self.drop(f"{row.problem}; listed in bad_rows.jsonl", row.origin)

    def save_bad_rows(self, folder: Path) -> None:
        if self._bad_rows:
            (folder / "bad_rows.jsonl").write_text("".join(json.dumps(row._asdict()) + "\n" for row in self._bad_rows))

    def drops(self) -> list[str]:
        return [f"dropped {n:,}: {why} (first at {self._first_dropped[why]})" for why, n in self.dropped.items()]

    def lines(self) -> list[str]:
        kept = [f"kept {n:,} {what}" for what, n in self.counts.items() if n]
        return [*self.drops(), *kept, *self.take_remarks(), *self.notes]


def inspect_folder(path: Path, block_size: int | None) -> list[str]:
    n_files = verify_checksums(path)
    data = open_data(path, "")
    shape = default_shape(data, block_size)
    streams = ", ".join(f"{name} ({size})" for name, size in shape.audio_streams.items())
    lines = [f"{path}: {data.kind}; text vocabulary {shape.text_codebook_size:,}{streams and '; ' + streams}"]
    lines.append(f"checksums: all {n_files} files are as they were prepared")
    group, seen = 2 if data.kind == "pairs" else 1, np.zeros(0, np.uint64)
    for name, split in data.splits.items():
        lengths = split.index["length"]
        unit = "frames" if shape.audio_streams else "tokens"
        lines.append(
            f"\n{name}: {len(split):,} rows{f' ({len(split) // 2:,} pairs)' * (group - 1)}, {lengths.sum():,} {unit}"
        )
        if not len(split):
            continue
        counts = np.bincount(split.index["dataset"], minlength=len(data.datasets))
        lines.append(
            "  data sets: " + ", ".join(f"{set_name} {n:,}" for set_name, n in zip(data.datasets, counts, strict=True))
        )
        marks = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
        lines.append(
            f"  {unit} in a row: " + ", ".join(f"{k} {np.percentile(lengths, q):,.0f}" for k, q in marks.items())
        )
        lines.append(f"  at block_size={shape.block_size}: {_cuts(data, split, shape)}")
        lines += [f"  {line}" for line in (length_bias(lengths) if group == 2 else [])]
        hashes = np.fromiter((_hash(split, i, group) for i in range(0, len(split), group)), np.uint64)
        shared = f"; {np.isin(hashes, seen).sum():,} also in train" if len(seen) else ""
        lines.append(f"  duplicates: {len(hashes) - len(np.unique(hashes)):,}{shared}")
        seen = hashes
        for i in range(min(len(split), _N_SHOWN * group)):
            side = (" rejected", " chosen")[i % 2] if group == 2 else ""
            lines.append(f"  row {i}{side}: {_show(data, split[i], bool(shape.audio_streams))}")
    return [*lines, "\n[[double brackets]] mark what is scored"]


def length_bias(lengths: np.ndarray) -> list[str]:
    longer, shorter = (lengths[1::2] > lengths[::2]).mean(), (lengths[1::2] < lengths[::2]).mean()
    lines = [f"length bias: the chosen side is longer in {longer:.0%} of pairs, and shorter in {shorter:.0%}"]
    if abs(longer - shorter) > 0.4:
        lines.append("warning: length alone predicts the choice, so tuning may only teach length")
    return lines


def _cuts(data: Data, split: Split, shape: RowShape) -> str:
    if data.kind == "corpus":
        return f"{-(-len(split.frames) // shape.block_size):,} windows, and nothing is cut"
    return f"{Rows(split, layout_of(shape, data.processor)).share_cut():.1%} of rows are cut"


def _hash(split: Split, first: int, n_rows: int) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for row in (split[first + i] for i in range(n_rows)):
        digest.update(row.prompt.tobytes() + row.spans.tobytes())
        digest.update(np.ascontiguousarray(row.frames).data if len(row.frames) else b"")
    return int.from_bytes(digest.digest())


def _show(data: Data, row: StoredRow, is_audio: bool) -> str:
    tokenizer = data.processor.tokenizer
    assert tokenizer

    def text(ids: np.ndarray) -> str:
        if len(ids) > 2 * _SHOWN_TOKENS:
            return f"{text(ids[:_SHOWN_TOKENS])} ... {text(ids[-_SHOWN_TOKENS:])}"
        return repr(tokenizer.decode(ids))[1:-1]  # control characters mustn't reach the terminal

    if is_audio:
        start = int(row.spans[0, 0])
        context = f" {start} frames of context" if start else ""
        opening = row.frames[start : start + 8, 0].tolist()
        return f"{text(row.prompt)}{context} [[{len(row.frames) - start} frames: {opening} ...]]"
    parts = np.split(row.frames[:, 0], row.spans.ravel())
    return "".join(f"[[{text(part)}]]" if i % 2 else text(part) for i, part in enumerate(parts))

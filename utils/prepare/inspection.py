"""Describe a data folder, and verify its checksums."""

import hashlib
from pathlib import Path

import numpy as np

from utils.data.examples import Rows
from utils.data.folder import Data, open_data, verify_checksums
from utils.data.lengths import default_layout
from utils.data.row_layout import RowLayout
from utils.data.shards import Split, StoredRow

_N_SHOWN = 2  # examples of each split
_SHOWN_TOKENS = 120  # of a row's start and of its end


def inspect_folder(path: Path, block_size: int | None) -> list[str]:
    n_files = verify_checksums(path)
    data = open_data(path, "")
    layout = default_layout(data, block_size)
    streams = ", ".join(f"{name} ({size})" for name, size in layout.audio_streams.items())
    lines = [f"{path}: {data.kind}; text vocabulary {layout.text_codebook_size:,}{streams and '; ' + streams}"]
    lines.append(f"checksums: all {n_files} files are as they were prepared")
    group, seen = 2 if data.kind == "pairs" else 1, np.zeros(0, np.uint64)
    for name, split in data.splits.items():
        lengths = split.index["length"]
        unit = "frames" if layout.audio_streams else "tokens"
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
        lines.append(f"  at block_size={layout.block_size}: {_cuts(data, split, layout)}")
        lines += [f"  {line}" for line in (length_bias(lengths) if group == 2 else [])]
        hashes = np.fromiter((_hash(split, i, group) for i in range(0, len(split), group)), np.uint64)
        shared = f"; {np.isin(hashes, seen).sum():,} also in train" if len(seen) else ""
        lines.append(f"  duplicates: {len(hashes) - len(np.unique(hashes)):,}{shared}")
        seen = hashes
        for i in range(min(len(split), _N_SHOWN * group)):
            side = (" rejected", " chosen")[i % 2] if group == 2 else ""
            lines.append(f"  row {i}{side}: {_show(data, split[i], bool(layout.audio_streams))}")
    return [*lines, "\n[[double brackets]] mark what is scored"]


def length_bias(lengths: np.ndarray) -> list[str]:
    longer, shorter = (lengths[1::2] > lengths[::2]).mean(), (lengths[1::2] < lengths[::2]).mean()
    lines = [f"length bias: the chosen side is longer in {longer:.0%} of pairs, and shorter in {shorter:.0%}"]
    if abs(longer - shorter) > 0.4:
        lines.append("warning: length alone predicts the choice, so tuning may only teach length")
    return lines


def _cuts(data: Data, split: Split, layout: RowLayout) -> str:
    if data.kind == "corpus":
        return f"{-(-len(split.frames) // layout.block_size):,} windows, and nothing is cut"
    return f"{Rows(split, layout, 0, None).share_cut():.1%} of rows are cut"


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

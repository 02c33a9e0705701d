"""Write surveyed records as a data folder."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..audio.codec import Codec
from ..audio.recordings import Clip, read_recording, write_wav
from ..data.folder import Target, new_data_folder, new_manifest, remove_test_rows, test_target
from ..data.shards import INDEX, SUFFIXES, SplitWriter, file_names, id_dtype
from ..errors import UserError
from ..resuming import progress_bar
from .audio_rows import AudioRows, PreparedRows
from .fitting import SAMPLE_SECONDS
from .records import BadRow, Encoded
from .report import Report, length_bias
from .survey import Survey
from .text_rows import TextRows

_KINDS = {"documents": "corpus", "replies": "rows", "recordings": "rows"}
_N_ROUND_TRIPS = 3
RowMaker = TextRows | AudioRows | PreparedRows  # each encodes records in order, and gives a pair's rows together


def write_data_folder(target: Target, survey: Survey, maker: RowMaker, report: Report) -> list[str]:
    """Return the lines of a report. Test rows get a folder of their own, which no trainer takes."""
    test = test_target(target)
    if survey.count("test"):
        test.check()
    lines, lengths = _write_folder(target, {"train": "train", "val": "val"}, survey, maker, report)
    if survey.count("test"):
        lines += _write_folder(test, {"val": "test"}, survey, maker, report)[0]
        report.notes.append(f"the test rows are kept apart; to measure on them: evaluate.py --data_dir={test.path}")
    else:
        remove_test_rows(test.path)
    used = {"dataset", "cover_of", "chosen_audio", "rejected_audio", *["tags"] * maker.layout.reads_tags}
    if names := sorted(survey.fields - used):
        report.notes.append(f"not trained on, and kept in metas_*.jsonl: {', '.join(names)}")
    return lines + report.lines() + (length_bias(lengths) if _kind_of(survey) == "pairs" else [])


def _write_folder(
    target: Target, sources: dict[str, str], survey: Survey, maker: RowMaker, report: Report
) -> tuple[list[str], np.ndarray]:
    """`sources` has the survey's split for each of the folder's. Return a line on each, and the rows' lengths."""
    processor, streams = maker.layout.processor, maker.layout.stored_streams
    kind = _kind_of(survey)
    is_audio = bool(streams.audio_streams)
    first_scored = 0 if is_audio or maker.layout.tokenizer.bos_id is None else 1
    dtype = id_dtype(max(streams.audio_streams.values(), default=streams.text_codebook_size))
    manifest = new_manifest(kind, dict.fromkeys(survey.datasets, "default"), asdict(streams), dtype)
    unit = "frames" if is_audio else "tokens"
    lines, lengths = [], []
    with new_data_folder(target, manifest) as draft:
        processor.save(draft)
        for split, suffix in SUFFIXES.items():
            records = survey.records(sources[split]) if split in sources else ()
            made = maker.encode(records, split, draft)
            with SplitWriter(draft, split, dtype, manifest["prompt_dtype"]) as writer:
                rows = _sound_rows(made, f"encoding {split}", unit, report)
                covers = _write_split(writer, rows, survey, report, is_audio, first_scored)
            index = np.fromfile(draft / file_names(split)["index"], INDEX)
            rows_of = {name: np.flatnonzero(index["dataset"] == i).tolist() for name, i in survey.datasets.items()}
            info: dict[str, Any] = {name: {"task": "default", "idx_list": rows} for name, rows in rows_of.items()}
            for original, listed in covers.items():
                name = list(survey.datasets)[index["dataset"][original]]
                manifest["datasets"][name] = info[name]["task"] = "covers"
                info[name].setdefault("idx_map", {})[original] = listed
            (draft / f"info_{suffix}.json").write_text(json.dumps(info))
            manifest["rows"][split] = len(index)
            lengths.append(index["length"])
            pairs = f" ({len(index) // 2:,} pairs)" if kind == "pairs" else ""
            by_set = "".join(f"; {name} {len(rows):,}" for name, rows in rows_of.items() if len(info) > 1)
            if split in sources:
                lines.append(f"{sources[split]}: kept {len(index):,} rows{pairs}, {writer.n_frames:,} {unit}{by_set}")
        if "train" in sources and not manifest["rows"]["train"]:
            raise UserError(f"No row is left to train on: {'; '.join(report.lines())}")
        if "train" in sources and processor.codec and survey.sample_rates and 0 not in survey.sample_rates:
            _write_round_trips(draft, survey, processor.codec, report)
        report.save_bad_rows(draft)
    return lines, np.concatenate(lengths)


def _kind_of(survey: Survey) -> str:
    assert survey.first
    return _KINDS.get(survey.first.kind, "pairs")


def _sound_rows(made: Iterable[list[Encoded] | BadRow], label: str, unit: str, report: Report) -> Iterator[Encoded]:
    with progress_bar(None, label, unit, unit_scale=True) as progress:
        for rows in made:
            if isinstance(rows, BadRow):
                report.bad(rows)
                continue
            for row in rows:
                progress.update(len(row.frames))
                for remark, origin in row.remarks:
                    report.remark(remark, origin)
                yield row


def _write_split(
    writer: SplitWriter, rows: Iterable[Encoded], survey: Survey, report: Report, is_audio: bool, first_scored: int
) -> dict[int, list[int]]:
    """Return the rows of each original's covers. A window covers the one that starts at the same time."""
    rows_by_file: dict[tuple[str, float, str], int] = {}
    covers = defaultdict[tuple[str, float, str], list[int]](list)
    for row in rows:
        writer.extend(row.frames)
        if row.meta is None:
            continue
        if survey.covers and row.recording:
            where = (row.meta.get("start_seconds", 0), row.meta["dataset"])
            if not row.meta.get("augmented_copy"):
                rows_by_file[os.path.abspath(row.recording), *where] = writer.n_rows
            if row.cover_of:
                covers[os.path.abspath(row.cover_of), *where].append(writer.n_rows)
        spans = [(first_scored, writer.row_length)] if row.spans is None else row.spans
        writer.end_row(row.meta, row.prompt, spans, survey.datasets[row.meta["dataset"]])
        if is_audio:
            report.counts["rows with an empty prompt"] += int(not row.meta["text"])
        elif row.spans is not None:
            report.counts["rows with an empty prompt"] += int(spans[0][0] <= first_scored)
            report.counts["rows with an empty reply"] += int(spans[-1][1] - spans[-1][0] == 1)
    for rows_of_covers in (covers[key] for key in covers.keys() - rows_by_file.keys()):
        report.counts["rows of covers with no row of the original at their time"] += len(rows_of_covers)
    return {rows_by_file[key]: listed for key, listed in covers.items() if key in rows_by_file}


def _write_round_trips(folder: Path, survey: Survey, codec: Codec, report: Report) -> None:
    step = max(1, survey.count("train") // _N_ROUND_TRIPS)
    for i, record in enumerate(itertools.islice(survey.records("train"), 0, step * _N_ROUND_TRIPS, step)):
        assert isinstance(record.sides[-1], Clip)
        try:
            wave = read_recording(record.sides[-1].windows(SAMPLE_SECONDS)[0], codec.sample_rate)
        except UserError:  # a bad row, which is listed already
            continue
        for name, samples in (("original", wave), ("decoded", codec.decode(codec.encode(wave)))):
            write_wav(folder / f"round_trip_{i}_{name}.wav", samples, codec.sample_rate)
    report.notes.append("to hear what the codec keeps, play round_trip_*_original.wav and round_trip_*_decoded.wav")

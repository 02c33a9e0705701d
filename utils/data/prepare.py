"""Encode a checked input and write it as a data folder."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import funcy
import numpy as np

from utils.audio.codec import Codec
from utils.audio.recordings import read_recording
from utils.data.coding import Coding
from utils.data.folder import new_data_folder
from utils.data.records import Record
from utils.data.shards import SUFFIXES, SplitWriter, id_dtype
from utils.data.table_file import TableFile
from utils.data.tables import TABLE_SUFFIXES
from utils.data.text_file import TextFile, encode_document
from utils.data.tokenizer import Tokenizer
from utils.errors import UserError
from utils.progress_bar import progress_bar

Source = TextFile | TableFile
_MAX_CODEC_CLIPS = 20_000


def find_input(path: Path) -> Path:
    """The file to read: `path`, or the list of recordings in that folder."""
    if path.is_dir():
        lists = [file for file in path.iterdir() if file.name.lower() in ("metadata.csv", "metadata.jsonl")]
        if len(lists) != 1:
            raise UserError(f"{path} needs one metadata.csv, with the columns file_name and text. Or give a file.")
        return lists[0]
    if not path.is_file():
        raise UserError(f"There is no file or folder at {path}. Check --input.")
    return path


def open_source(path: Path, encoding: str | None, val_fraction: float, seed: int) -> Source:
    if path.suffix.lower() in TABLE_SUFFIXES:
        return TableFile(path, encoding, val_fraction, seed)
    return TextFile(path, encoding, val_fraction)


def texts_of(source: Source, splits: tuple[str, ...]) -> Iterator[str]:
    for split in splits:
        if isinstance(source, TextFile):
            yield from source.pieces(split)
        else:
            yield from funcy.cat(record.texts for record in source.records(split))


def training_waves(source: TableFile, sample_rate: int, seed: int) -> Iterator[np.ndarray]:
    """Training recordings in random order, to fit a codec to."""
    rng = np.random.default_rng(seed)
    share = _MAX_CODEC_CLIPS / source.count("train")
    paths = [path for record in source.records("train") if rng.random() < share for path in record.sides]
    for i in progress_bar(rng.permutation(len(paths)), "fitting the codec", "clips"):
        yield read_recording(paths[i], sample_rate)


def write_data_folder(source: Source, name: str, tokenizer: Tokenizer, codec: Codec | None, path: Path) -> list[str]:
    """Write the folder, and return a report of what it holds."""
    prompt_dtype = id_dtype(tokenizer.size)
    sizes = codec.streams if codec else {}
    dtype = id_dtype(max(sizes.values())) if codec else prompt_dtype
    kind = "corpus" if isinstance(source, TextFile) else "pairs" if len(source.first.sides) == 2 else "rows"
    manifest: dict[str, Any] = {
        "kind": kind,
        "rows": {},
        "datasets": [name],
        "streams": {"text_codebook_size": tokenizer.size, **sizes},
        "dtype": dtype,
        "prompt_dtype": prompt_dtype,
    }
    report, tally = [], Counter[str]()
    with new_data_folder(path, manifest) as draft:
        Coding(tokenizer, codec).save(draft)
        for split, suffix in SUFFIXES.items():
            with SplitWriter(draft, split, dtype, prompt_dtype) as writer:
                if isinstance(source, TextFile):
                    _write_document(writer, source.pieces(split), name, tokenizer)
                else:
                    for record in progress_bar(source.records(split), split, "rows", total=source.count(split)):
                        _write_record(writer, record, name, tokenizer, codec, tally)
            manifest["rows"][split] = writer.n_rows
            info = {name: {"task": "default", "idx_list": list(range(writer.n_rows))}}
            (draft / f"info_{suffix}.json").write_text(json.dumps(info))
            pairs = f" ({writer.n_rows // 2:,} pairs)" if kind == "pairs" else ""
            report.append(
                f"{split}: kept {writer.n_rows:,} rows{pairs}, {writer.n_frames:,} {'frames' if codec else 'tokens'}"
            )
    if isinstance(source, TableFile):
        for reason, places in source.dropped.items():
            report.append(f"dropped {len(places):,}: {reason} (first at {places[0]})")
    if tally["empty"]:
        report.append(f"kept {tally['empty']:,} with an empty reply, of which only the end token is scored")
    if kind == "pairs":
        report += _length_bias(tally, n_pairs=sum(manifest["rows"].values()) // 2)
    return report


def _write_document(writer: SplitWriter, pieces: Iterator[str], name: str, tokenizer: Tokenizer) -> None:
    if first := next(pieces, None):
        shown = iter(progress_bar(funcy.concat([first], pieces), "encoding", "pieces"))
        writer.add(encode_document(shown, tokenizer), {"dataset": name}, loss_start=int(tokenizer.bos_id is not None))


def _write_record(
    writer: SplitWriter, record: Record, name: str, tokenizer: Tokenizer, codec: Codec | None, tally: Counter[str]
) -> None:
    meta = {"dataset": name, **record.meta}
    lengths = []
    try:
        prompt = tokenizer.encode_start(record.prompt)
        if codec:
            for path in record.sides:
                codes = codec.encode(read_recording(path, codec.sample_rate))
                lengths.append(writer.add([codes], meta | {"text": record.prompt, "file_name": path.name}, prompt))
        else:
            tally["empty"] += not all(side.strip() for side in record.sides)
            for reply in tokenizer.encode_continuations(list(record.sides)):
                end = [] if reply[-1:] == [tokenizer.end_id] else [tokenizer.end_id]
                lengths.append(writer.add([np.array(prompt + reply + end)], meta, loss_start=len(prompt)))
    except UserError as error:
        raise UserError(f"{record.origin}: {error}") from None
    tally["chosen longer"] += lengths[-1] > lengths[0]
    tally["chosen shorter"] += lengths[-1] < lengths[0]


def _length_bias(tally: Counter[str], n_pairs: int) -> list[str]:
    longer, shorter = tally["chosen longer"] / n_pairs, tally["chosen shorter"] / n_pairs
    lines = [f"length bias: the chosen side is longer in {longer:.0%} of pairs, and shorter in {shorter:.0%}"]
    if abs(longer - shorter) > 0.4:
        lines.append("warning: length alone predicts the choice, so tuning may only teach length")
    return lines

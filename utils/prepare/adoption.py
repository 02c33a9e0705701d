"""Make a data folder of shards that exist already, with no copy: nanoGPT's, or the fixed-width layout."""

import json
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import funcy
import numpy as np

from ..data.batch import Streams
from ..data.folder import Target, new_data_folder, new_manifest
from ..data.processor import Processor
from ..data.shards import INDEX, SUFFIXES, checksum, file_names, map_file
from ..errors import UserError
from ..files import read_json
from ..text.tags import with_tags
from ..text.tokenizer import Tokenizer, char_tokenizer


@dataclass(frozen=True, kw_only=True)
class FixedWidth:
    """How such a folder is laid out. prepare_memmap.py explains the fields."""

    train_filename: str
    train_metas_filename: str
    train_info_filename: str
    val_filename: str
    val_metas_filename: str
    val_info_filename: str
    t_data_memmap: int | None
    prompt_field: str | None
    loss_start_field: str | None
    filler_id: int | None
    pairs: bool


def nanogpt_tokenizer(folder: Path) -> Tokenizer | None:
    """The characters in meta.pkl, if there is one."""

    class PlainValues(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> NoReturn:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")

    if not (folder / "meta.pkl").exists():
        return None
    try:
        with (folder / "meta.pkl").open("rb") as file:
            characters = PlainValues(file).load()["itos"]
        return char_tokenizer([characters[i] for i in range(len(characters))])
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{folder / 'meta.pkl'} gives no list of characters ({error!r}). Name a --tokenizer.") from None


def adopt_nanogpt(folder: Path, target: Target, tokenizer: Tokenizer, workers: int) -> list[str]:
    streams = Streams(text_codebook_size=tokenizer.size)
    manifest = new_manifest("corpus", {folder.resolve().name: "default"}, asdict(streams), "<u2")
    manifest["adopted"] = {}
    with new_data_folder(target, manifest) as draft:
        tokenizer.save(draft)
        for split in SUFFIXES:
            path = folder / f"{split}.bin"
            if path.exists() and path.stat().st_size % 2:
                raise UserError(f"{path} has an odd number of bytes, so it isn't whole uint16 ids. Copy it again.")
            ids = map_file(path, "<u2") if path.exists() else np.zeros(0, "<u2")

            def check(start: int, stop: int, ids: np.ndarray = ids, path: Path = path) -> None:
                if (highest := ids[start // 2 : stop // 2].max()) >= tokenizer.size:
                    raise UserError(
                        f"{path} holds the id {highest}, and the tokenizer has {tokenizer.size}. Name its --tokenizer."
                    )

            index = np.zeros(min(1, len(ids)), INDEX)
            index["length"] = len(ids)
            _pass_over_shard(draft, split, manifest, path, check, workers)
            _write_index(draft, split, manifest, index, np.zeros(len(index), np.int64))
            (draft / file_names(split)["prompts"]).touch()
    return [f"{split}: {n} row" for split, n in manifest["rows"].items()]


def adopt_fixed_width(
    folder: Path,
    target: Target,
    layout: FixedWidth,
    streams: Streams,
    processor: Processor,
    tokenizer_file: Path | None,
    frame_rate: float | None,
    workers: int,
) -> list[str]:
    """`tokenizer_file` is used where it lies; without one, the tokenizer of `processor` is stored."""
    manifest: dict[str, Any] = new_manifest("pairs" if layout.pairs else "rows", {}, asdict(streams), "<u2") | {
        "adopted": {},
        "frame_rate": frame_rate,
        "fixed_width": asdict(layout),
        "sources": {},  # the user's files that the index was made from
    }
    lines, sizes = [], (streams.semantic_codebook_size, streams.coarse_codebook_size)
    with new_data_folder(target, manifest) as draft:
        Processor(None if tokenizer_file else processor.tokenizer, processor.codec).save(draft)
        if tokenizer_file:
            manifest["tokenizer"] = _reference(tokenizer_file, draft)
            manifest["fixed_width"]["tokenizer_filename"] = tokenizer_file.name
        for split in SUFFIXES:
            data, metas, info = (
                folder / getattr(layout, f"{split}{part}_filename") for part in ("", "_metas", "_info")
            )
            assert processor.tokenizer
            is_absent = split == "val" and not data.exists() and not metas.exists()
            index, loss_starts, names = _read_metas(
                None if is_absent else metas, layout, processor.tokenizer, draft, split, manifest["prompt_dtype"]
            )
            rows = _map_rows(data, metas, len(index), len(streams.audio_streams), layout.t_data_memmap)
            if len(rows):
                manifest["fixed_width"]["t_data_memmap"] = rows.shape[1]
            index["start"] = np.arange(len(index)) * rows.shape[1]
            measure = funcy.partial(_measure_rows, rows, index["length"], streams, layout.filler_id, data)
            _pass_over_shard(draft, split, manifest, data, measure, workers)
            if (is_past := loss_starts > index["length"]).any():
                row = is_past.argmax()
                raise UserError(f"{metas}, row {row}: {layout.loss_start_field} is past the row's end. Correct it.")
            index["dataset"] = _number_datasets(info, names, layout.pairs, folder.resolve().name, manifest["datasets"])
            _write_index(draft, split, manifest, index, loss_starts)
            for source in (path for path in (metas, info, tokenizer_file) if path and path.exists()):
                manifest["sources"][_reference(source, draft)] = {
                    "size": source.stat().st_size,
                    "checksum": checksum(source),
                }
            pairs = f" ({len(index) // 2:,} pairs)" if layout.pairs else ""
            lines.append(f"{split}: {len(index):,} rows{pairs}, {index['length'].sum():,} frames")
            n_full = (index["length"] == rows.shape[1]).sum()
            lines.append(f"  read as {rows.shape}, with codebooks of {sizes}; {n_full:,} rows have no filler")
    return [*lines, f"data sets: {', '.join(manifest['datasets'])}"]


def _reference(path: Path, draft: Path) -> str:
    """A bare name if adopted in place, so that the folder can move."""
    return path.name if path.parent.resolve() == draft.parent.resolve() else os.path.abspath(path)


def _pass_over_shard(
    draft: Path, split: str, manifest: dict[str, Any], data: Path, visit: Callable[[int, int], None], workers: int
) -> None:
    if data.exists():
        record = {"size": data.stat().st_size, "checksum": checksum(data, workers, visit)}
        manifest["adopted"][split] = {"path": _reference(data, draft), **record}
    else:
        (draft / file_names(split)["data"]).touch()


def _write_index(draft: Path, split: str, manifest: dict[str, Any], index: np.ndarray, loss_starts: np.ndarray) -> None:
    index["number"] = index["span_start"] = np.arange(len(index))
    index["n_spans"] = 1
    index.tofile(draft / file_names(split)["index"])
    np.column_stack([loss_starts, index["length"]]).astype("<i8").tofile(draft / file_names(split)["spans"])
    manifest["rows"][split] = len(index)


def _metas(path: Path | None, layout: FixedWidth) -> Iterator[tuple[str, int, str | None]]:
    """Each row's prompt, loss start and data set."""
    if path is None:
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                meta = dict(json.loads(line))
            except (ValueError, TypeError) as error:
                raise UserError(f"{path}, line {number}: not a JSON object ({error}). Correct it.") from None
            field = layout.prompt_field or ("text" if "text" in meta else "prompt")
            tags = None if layout.prompt_field else meta.get("tags")
            if not (field in meta or tags) or not isinstance(meta.get(field), str | None):
                raise UserError(
                    f"{path}, line {number} has no text in '{field}'. Set prompt_field to one of {', '.join(meta)}."
                )
            loss_start = meta.get(layout.loss_start_field) if layout.loss_start_field else 0
            if not isinstance(loss_start, int) or loss_start < 0:
                raise UserError(
                    f"{path}, line {number} has no count of frames in '{layout.loss_start_field}'. Use 0 for none."
                )
            try:
                prompt = with_tags(meta.get(field) or "", tags)
            except UserError as error:
                raise UserError(f"{path}, line {number}: {error}") from None
            yield prompt, loss_start, meta.get("dataset")


def _read_metas(
    path: Path | None, layout: FixedWidth, tokenizer: Tokenizer, draft: Path, split: str, dtype: str
) -> tuple[np.ndarray, np.ndarray, list[str | None]]:
    """Write the prompts' ids, and return an index with their places, the loss starts, and the rows' data sets."""
    lengths, loss_starts, names = [], [], []
    with (draft / file_names(split)["prompts"]).open("wb") as file:
        for chunk in funcy.chunks(1024, _metas(path, layout)):
            prompts = tokenizer.encode_starts([prompt for prompt, _, _ in chunk])
            for ids, (_, loss_start, name) in zip(prompts, chunk, strict=True):
                file.write(np.array(ids, dtype).tobytes())
                lengths.append(len(ids))
                loss_starts.append(loss_start)
                names.append(name and sys.intern(str(name)))
    if layout.pairs and len(lengths) % 2:
        raise UserError(f"{path} has {len(lengths)} rows, and pairs need an even number. Check pairs=True.")
    index = np.zeros(len(lengths), INDEX)
    index["prompt_length"] = lengths
    index["prompt_start"] = np.cumsum(index["prompt_length"]) - index["prompt_length"]
    return index, np.array(loss_starts, np.int64), names


def _map_rows(data: Path, metas: Path, n_rows: int, n_streams: int, width: int | None) -> np.ndarray:
    size = data.stat().st_size if n_rows or data.exists() else 0
    width = width or size // max(1, 2 * n_rows * n_streams)
    if size != 2 * n_rows * width * n_streams or (n_rows and not width):
        raise UserError(
            f"{data} has {size:,} bytes, which isn't {n_rows:,} rows (in {metas.name}) x {width} frames x {n_streams} "
            "streams x 2. Check t_data_memmap, semantic_n_codebooks and data_coarse_n_codebooks."
        )
    return (map_file(data, "<u2") if size else np.zeros(0, "<u2")).reshape(n_rows, width, n_streams)


def _measure_rows(
    rows: np.ndarray, lengths: np.ndarray, streams: Streams, filler_id: int | None, path: Path, start: int, stop: int
) -> None:
    """Fill in the lengths of the rows that begin in bytes [start, stop)."""
    first, last = (-(-offset // rows[0].nbytes) for offset in (start, stop))
    block, sizes = rows[first:last], np.array(list(streams.audio_streams.values()))
    is_real = block[:, :, 0] < sizes[0] if filler_id is None else block[:, :, 0] != filler_id
    lengths[first:last] = is_real.sum(axis=1)
    is_inside = np.arange(rows.shape[1]) < lengths[first:last, None]
    is_code = (block < sizes) & (block != filler_id if filler_id is not None else True)
    is_wrong = np.where(is_inside, ~is_real | (block >= sizes).any(axis=2), is_code.any(axis=2))
    if is_wrong.any():
        row, frame = np.argwhere(is_wrong)[0]
        raise UserError(
            f"{path}, row {first + row}: frame {frame} of {lengths[first + row]} is {block[row, frame].tolist()}, "
            f"for codebooks of {sizes.tolist()}. Check the codebook sizes, the streams and filler_id."
        )


def _number_datasets(
    info: Path, names: list[str | None], pairs: bool, default: str, tasks: dict[str, str]
) -> list[int]:
    """Each row's data set: from the info file, or else its meta. `tasks` gains the sets that are new."""
    listed = read_json(info) if info.exists() else {}
    is_listed = np.zeros(len(names), bool)
    for name, entry in listed.items():
        try:
            families = entry.get("idx_map", {})
            own_rows = entry.get("idx_list", ()) if "idx_map" in entry else entry["idx_list"]
            for row in {*own_rows, *map(int, families), *funcy.cat(families.values())}:
                if not 0 <= row < len(names):
                    raise UserError(f"{info}: '{name}' lists row {row}, and there are {len(names):,}. Correct it.")
                names[row] = sys.intern(f"{names[row]}+{name}") if is_listed[row] else name  # in both sets
                is_listed[row] = True
        except (AttributeError, KeyError, IndexError, TypeError, ValueError):
            raise UserError(f"{info}: '{name}' needs an idx_list or idx_map of row numbers. Correct it.") from None
    own = [name or default for name in names]
    if pairs:  # sides that are listed apart are still one set
        own = [a if a == b else f"{a}+{b}" for a, b in funcy.partition(2, own) for _ in range(2)]
    for name in dict.fromkeys(own):
        tasks.setdefault(name, listed.get(name.rpartition("+")[2], {}).get("task", "default"))
    numbers = {name: i for i, name in enumerate(tasks)}
    return [numbers[name] for name in own]

"""Data that stands in for a data folder: one node's share of it on that node's own disk, or random rows."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..files import fingerprint, require_space
from .batch import RowShape, StoredRow, Streams
from .conditioning import NONE, families, read_originals
from .folder import Data, Target, hash_shards, is_data_folder, new_data_folder, new_manifest
from .processor import Processor
from .shards import INDEX, SUFFIXES, Split, SplitWriter

_PIECE = 1 << 22  # frames copied at a time


def stage_share(data: Data, local_dir: Path, node: int, n_nodes: int, reuse: bool) -> tuple[Path, str]:
    """Write the share as a data folder of its own, and return its path and fingerprint."""
    originals = read_originals(data, "train")
    family = families(originals) if data.kind == "rows" and (originals != NONE).any() else None
    content = data.fingerprint if family is None else fingerprint([data.fingerprint, family.tobytes().hex()])
    path = local_dir / f"data-{content}-node{node}of{n_nodes}"
    local_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(local_dir / f".{path.name}.lock"):  # several runs may start together on one node
        if reuse and is_data_folder(path, whole=True):
            print(f"node {node}: reusing {path}", flush=True)
            return path, hash_shards(path)
        n_bytes = sum(
            row.frames.nbytes + row.prompt.nbytes + row.spans.nbytes + INDEX.itemsize
            for split in SUFFIXES
            for row, _ in _share(data, split, node, n_nodes, family)
        )
        require_space(local_dir, n_bytes, "local_data_shard_dir")
        manifest = new_manifest(data.kind, data.datasets, data.streams, data.splits["train"].frames.dtype.str)
        with new_data_folder(Target(path), manifest) as draft:
            data.processor.save(draft)
            for split in SUFFIXES:
                with SplitWriter(draft, split, manifest["dtype"], manifest["prompt_dtype"]) as writer:
                    for row, dataset in _share(data, split, node, n_nodes, family):
                        for start in range(0, len(row.frames), _PIECE):
                            writer.extend(row.frames[start : start + _PIECE])
                        writer.end_row({}, row.prompt, row.spans, dataset, row.number)
                manifest["rows"][split] = writer.n_rows
        n_rows = manifest["rows"]["train"]
        print(f"node {node}: copied {n_rows:,} training rows, {n_bytes / 1e6:,.1f} MB, to {path}", flush=True)
        return path, hash_shards(path)


def _share(
    data: Data, split_name: str, node: int, n_nodes: int, family: np.ndarray | None
) -> Iterator[tuple[StoredRow, int]]:
    """Rows, with their data set, dealt to the nodes in turn: pairs and families whole, and validation to all."""
    split = data.splits[split_name]
    if split_name == "val":
        node, n_nodes, family = 0, 1, None
    group = 2 if data.kind == "pairs" else 1
    counts = np.bincount(split.index["dataset"]) // group
    turns = (group * (np.cumsum(counts) - counts)).tolist()  # for each data set, going on from the one before
    turn_of_family: dict[int, int] = {}
    for i in range(len(split)):
        length, dataset = int(split.index["length"][i]), int(split.index["dataset"][i])
        if family is None or family[i] == i:  # a family's label is its first row
            turn, turns[dataset] = turns[dataset] // group, turns[dataset] + 1
        if family is not None:
            turn = turn_of_family.setdefault(family[i], turn)
        if data.kind == "corpus" and length * n_nodes * 100 > len(split.frames):  # too long to go to one node
            start, stop = length * node // n_nodes, length * (node + 1) // n_nodes
            if stop > start:
                row, first = split[i], max(0, start - 1)  # one token of context comes along
                spans = np.clip(row.spans, start, stop) - first
                yield row._replace(frames=row.frames[first:stop], spans=spans), dataset
        elif turn % n_nodes == node:
            yield split[i], dataset


def dummy_data(shape: RowShape, n_rows: int, paired: bool, path: Path) -> Data:
    """Rows of full length, in memory, for timing the loop and for planning without the data.

    Row i is a view that starts i steps into one random array, so any number of rows costs little.
    """
    rng = np.random.default_rng(0)
    is_audio = bool(shape.audio_streams)
    length = shape.max_frames - 1 if is_audio else shape.block_size + 1
    sizes = list(shape.audio_streams.values()) or [shape.text_codebook_size]
    frames = rng.integers(sizes, size=(length + n_rows, len(sizes)))
    prompts = rng.integers(shape.text_codebook_size, size=shape.t_text + n_rows)
    index = np.zeros(n_rows, INDEX)
    index["number"] = index["start"] = np.arange(n_rows)
    index["prompt_start"] = np.arange(n_rows) // (2 if paired else 1)
    index["length"], index["prompt_length"], index["n_spans"] = length, shape.t_text, 1
    spans = np.array([[0 if is_audio else 1, length]])
    splits = {name: Split(name, index[:n], frames, prompts, spans) for name, n in (("train", n_rows), ("val", 0))}
    streams = {field.name: getattr(shape, field.name) for field in fields(Streams)}
    return Data(
        path,
        "pairs" if paired else "rows",
        streams,
        Processor(),
        splits,
        fingerprint(["dummy", n_rows, streams]),
        {"dummy": "default"},
    )

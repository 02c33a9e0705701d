"""Copy one node's share of a data folder to that node's own disk."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from utils.data.folder import Data, Target, hash_shards, is_data_folder, new_data_folder
from utils.data.links import NONE, families, read_originals
from utils.data.shards import INDEX, SUFFIXES, SplitWriter, StoredRow
from utils.files import fingerprint, require_space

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
        dtype, prompt_dtype = data.splits["train"].frames.dtype.str, data.splits["train"].prompts.dtype.str
        rows: dict[str, int] = {}
        manifest = {
            "kind": data.kind,
            "rows": rows,
            "datasets": data.datasets,
            "streams": data.streams,
            "dtype": dtype,
            "prompt_dtype": prompt_dtype,
        }
        with new_data_folder(Target(path), manifest) as draft:
            data.processor.save(draft)
            for split in SUFFIXES:
                with SplitWriter(draft, split, dtype, prompt_dtype) as writer:
                    for row, dataset in _share(data, split, node, n_nodes, family):
                        for start in range(0, len(row.frames), _PIECE):
                            writer.extend(row.frames[start : start + _PIECE])
                        writer.end_row({}, row.prompt, row.spans, dataset, row.number)
                rows[split] = writer.n_rows
        print(f"node {node}: copied {rows['train']:,} training rows, {n_bytes / 1e6:,.1f} MB, to {path}", flush=True)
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

"""Prepare a data folder and read it back."""

import numpy as np

from tests.helpers import run, write_jsonl
from utils.data.folder import hash_shards, open_data


def prepare(source, out_dir, **settings):
    run("prepare_memmap.py", input=source, out_dir=out_dir, overwrite=True, **settings)
    return open_data(out_dir, hash_shards(out_dir))


def prepare_rows(tmp_path, rows, name="out", **settings):
    return prepare(write_jsonl(tmp_path / f"{name}.jsonl", rows), tmp_path / name, **{"val_fraction": 0} | settings)


def rows_of(data, split="train"):
    return [data.splits[split][i] for i in range(len(data.splits[split]))]


def texts_of(data, split="train"):
    """For each row, its context and scored stretches in turn, with $ for the end token."""
    tokenizer = data.processor.tokenizer
    pieces = [np.split(row.frames[:, 0], row.spans.ravel()[:-1]) for row in rows_of(data, split)]
    return [[tokenizer.decode(piece).replace(tokenizer.settings["eos_token"], "$") for piece in row] for row in pieces]

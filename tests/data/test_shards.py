import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import refused, run
from tests.rows import bare_layout
from utils.data import folder
from utils.data.batch import RowShape
from utils.data.conditioning import Conditioning
from utils.data.examples import Rows, Windows
from utils.data.shards import INDEX, Split, SplitWriter, file_names, id_dtype
from utils.errors import UserError


def write_and_open(path, documents, dtype="<u2", loss_start=0):
    with SplitWriter(path, "train", dtype, dtype) as writer:
        for document in documents:
            writer.extend(np.array(document))
            writer.end_row({}, (), [(loss_start, len(document))])
    return open_split(path, dtype)


def open_split(path, dtype="<u2"):
    return Split.open("train", {part: path / name for part, name in file_names("train").items()}, 1, dtype, dtype)


def test_ids_are_never_wrapped(tmp_path):
    assert (id_dtype(65_536), id_dtype(65_537)) == ("<u2", "<u4")
    assert write_and_open(tmp_path, [[65_535]])[0].frames.item() == 65_535
    assert write_and_open(tmp_path, [[65_536]], "<u4")[0].frames.item() == 65_536
    for bad in (65_536, -1):
        with pytest.raises(UserError, match=f"{bad} don't fit uint16"):
            write_and_open(tmp_path, [[bad]])


@pytest.mark.parametrize("has_bos", [False, True])
@pytest.mark.parametrize("epoch", [0, 1, 2])
def test_windows_make_each_token_a_target_once_with_the_right_context(tmp_path, has_bos, epoch):
    documents = [list(range(start, stop)) for start, stop in ((100, 131), (200, 202), (300, 319))]
    split = write_and_open(tmp_path, documents, loss_start=int(has_bos))
    windows = Windows(split, bare_layout(RowShape(text_codebook_size=999, block_size=8)), seed=5)
    batch = windows.batch(range(len(windows)), epoch)
    positions, ids, _ = batch.targets["text"]
    assert sorted(ids.tolist()) == [token for document in documents for token in document[has_bos:]]
    assert batch.tokens[positions, 0].tolist() == [token - 1 if token % 100 else 0 for token in ids.tolist()]
    assert max(segment.trunk for segment in batch.segments) == 8


def test_a_long_recording_gives_seeded_windows_in_pretraining_and_its_start_otherwise(tmp_path):
    split = write_and_open(tmp_path, [range(90), range(3)])
    shape = RowShape(text_codebook_size=9, semantic_n_codebooks=1, semantic_codebook_size=99, block_size=8, t_audio=8)
    layout = bare_layout(shape)

    def first_code(seed, epoch):
        return (
            Rows(split, layout, conditioning=seed and Conditioning(split, layout, seed))
            .batch([0], epoch)
            .targets["semantic_0"][1, 0]
            .item()
        )

    assert {first_code(None, epoch) for epoch in range(5)} == {0}
    assert len({first_code(1, epoch) for epoch in range(5)}) > 2
    assert first_code(1, 3) == first_code(1, 3)
    rows = Rows(split, layout, conditioning=Conditioning(split, layout, 1))
    assert (rows.share_cut(), rows.largest_batch(1).numbers) == (0.5, [0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_private_memory_stays_flat_through_a_1_gb_shard(tmp_path):
    def private_mb():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024

    write_and_open(tmp_path, [[1]])
    n_rows, length = 1 << 12, 1 << 17
    os.truncate(tmp_path / "data_tr.bin", 2 * n_rows * length)
    index = np.zeros(n_rows, INDEX)
    index["start"], index["length"], index["n_spans"] = np.arange(n_rows) * length, length, 1
    index.tofile(tmp_path / "index_tr.bin")
    np.array([0, length]).tofile(tmp_path / "index_tr_spans.bin")
    before = private_mb()
    split = open_split(tmp_path)
    windows = Windows(split, bare_layout(RowShape(text_codebook_size=9, block_size=2048)))
    assert sum(windows.batch([i]).n_targets for i in range(0, len(windows), 64)) == n_rows * 2048
    assert split.frames.max() == 1  # touches every page
    assert private_mb() - before < 50


def test_shards_are_hashed_again_only_when_size_or_time_changes(text, tmp_path, monkeypatch):
    copy = shutil.copytree(text / "pairs", tmp_path / "pairs")
    hashed, checksum = [], folder.checksum
    monkeypatch.setattr(folder, "checksum", lambda path: hashed.append(path.name) or checksum(path))
    first = folder.hash_shards(copy)
    os.utime(copy / "data_tr.bin", (1, 1))
    assert folder.hash_shards(copy) == folder.hash_shards(copy) == first
    assert hashed == ["data_tr.bin"]


def test_a_damaged_data_folder_is_refused_by_name(pretrain, tmp_path):
    pretrain["data_dir"] = copy = shutil.copytree(pretrain["data_dir"], tmp_path / "copy")
    shard = (copy / "data_tr.bin").read_bytes()
    (copy / "data_tr.bin").write_bytes(shard[:-2])
    assert "data_tr.bin is missing or isn't" in refused("train_pretrain.py", **pretrain)
    (copy / "data_tr.bin").write_bytes(b"\xff" * len(shard))
    assert "data_tr.bin is damaged" in refused("train_pretrain.py", **pretrain)
    (copy / "data_tr.bin").write_bytes(shard)
    run("train_pretrain.py", **pretrain)
    manifest = copy / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 99'))
    assert "format 99" in refused("train_pretrain.py", **pretrain)

"""Kills, ranks, copies, and a prepared folder as the input of another."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.audio.networks import tiny_codec
from tests.data.reading import prepare, rows_of
from tests.helpers import finish, read_jsonl, refused, run, snapshot, spawn, spawn_ranks, tone, wait_until, write_jsonl
from tests.prepare.corpora import as_bytes
from utils.audio.recordings import Clip
from utils.data.conditioning import read_originals
from utils.prepare import audio_rows
from utils.prepare.records import Change, Take
from utils.resuming import read_lines


def content_of(folder):
    return {path.name: content for path, content in snapshot(Path(folder)).items() if path.name != ".stamps.json"}


def test_the_bytes_depend_on_neither_ranks_nor_kills():
    tiny_codec("Mimi", "codec")
    rows = [{"file_name": tone(Path(f"{i}.wav"), 100 + 9 * i, 5 + i / 7), "text": str(i)} for i in range(40)]
    prepare(write_jsonl(Path("one.jsonl"), rows[:1]), Path("like"), codec="codec", coarse_n_codebooks=1)
    settings = {"input": write_jsonl(Path("m.jsonl"), rows), "like": "like", "workers": 1}
    run("prepare_memmap.py", out_dir="whole", **settings | {"workers": 2})

    killed = spawn("prepare_memmap.py", out_dir="out", **settings)
    wait_until(lambda: any(read_lines(Path("out/.encoded/train.jsonl"))))
    killed.kill()
    finish(killed, -9)  # which returns only once its worker has gone too
    assert not Path("out/manifest.json").exists()
    outputs = list(map(finish, spawn_ranks("prepare_memmap.py", [0, 1], out_dir="out", **settings)))
    assert "went on from an earlier run" in outputs[0] and "wrote" not in outputs[1]
    assert content_of("out") == content_of("whole") and not Path("out/.encoded").exists()


def test_work_outlasts_a_bad_row_and_a_changed_recording_is_encoded_again(audio, monkeypatch):
    monkeypatch.setattr(audio_rows, "_BATCH_TAKES", 1)
    rows = [{"file_name": tone(Path(f"{i}.flac"), 200 + 90 * i, 2), "text": str(i)} for i in range(4)]
    settings = {"input": write_jsonl(Path("m.jsonl"), rows), "like": audio / "clips", "val_fraction": 0}
    Path("3.flac").write_bytes(Path("3.flac").read_bytes()[:-2000])
    assert "3.flac can't be decoded" in refused("prepare_memmap.py", out_dir="out", **settings)
    tone(Path("3.flac"), 900, 2)
    tone(Path("0.flac"), 700, 2)
    assert "had encoded 2 rows" in run("prepare_memmap.py", out_dir="out", **settings)
    run("prepare_memmap.py", out_dir="whole", **settings)
    assert content_of("out") == content_of("whole")


def test_a_copy_has_its_speed_level_and_delay():
    time = np.arange(8000) / 8000
    Path("a.wav").write_bytes(as_bytes(0.1 * np.sin(2 * np.pi * 400 * time)))
    wave = Take(Clip(Path("a.wav")), Change(1.25, 6.02, 0.02)).read(8000)
    assert len(wave) == pytest.approx(6400 + 160, abs=2) and not wave[:160].any()
    assert np.abs(np.fft.rfft(wave, 8000)).argmax() == 500 and np.abs(wave[500:-500]).max() == pytest.approx(
        0.2, abs=0.01
    )


def test_copies_are_of_training_clips_only_and_follow_the_seed(audio):
    plain, *copied = (
        prepare(audio, Path(f"out{i}"), like=audio / "clips", **settings)
        for i, settings in enumerate([{}, *({"augment_copies": 2, "augment_speed": 0.3, "seed": s} for s in (1, 1, 2))])
    )
    assert copied[0].fingerprint == copied[1].fingerprint != copied[2].fingerprint
    assert np.array_equal(copied[0].splits["val"].frames, plain.splits["val"].frames)
    lengths = copied[0].splits["train"].index["length"].reshape(-1, 3)
    assert lengths[:, 0].tolist() == plain.splits["train"].index["length"].tolist()
    assert (lengths[:, 1] > lengths[:, 0] + 1).any() and (lengths[:, 1] < lengths[:, 0]).any()


def stored(data, splits=("train", "val")):
    """Each row's text, codes and spans."""
    decode = data.processor.tokenizer.decode
    return [(decode(r.prompt), r.frames.tolist(), r.spans.tolist()) for split in splits for r in rows_of(data, split)]


@pytest.mark.parametrize("name", ["clips", "pairs"])
def test_a_prepared_folder_gets_another_tokenizer_without_its_recordings(audio, name):
    source = Path(shutil.copytree(audio / name, "source"))
    same, chars = prepare(source, Path("same")), prepare(source, Path("chars"), tokenizer="char")
    assert content_of(source).items() >= {k: v for k, v in content_of("same").items() if k != "manifest.json"}.items()
    assert stored(chars) == stored(same) and chars.streams["text_codebook_size"] < 30
    assert chars.processor.codec.fingerprint == same.processor.codec.fingerprint


def test_a_new_split_parts_no_windows_or_covers_and_holds_out_no_copies(songs):
    old = prepare(songs, Path("old"), like=songs / "data", window_seconds=0.3, augment_copies=1)
    new = prepare("old", Path("new"), val_fraction=0.4, seed=3, group_by="file_name")
    metas = {
        split: read_jsonl(new.path / f"metas_{suffix}.jsonl") for split, suffix in (("train", "tr"), ("val", "val"))
    }
    train, val = ({meta["file_name"] for meta in listed} for listed in metas.values())
    assert (len(train), len(val), train & val) == (18, 12, set())
    assert not any("augmented_copy" in meta for meta in metas["val"])
    assert all(row in stored(old) for row in stored(new))
    for split, listed in metas.items():
        links = [(meta, listed[row]) for meta, row in zip(listed, read_originals(new, split), strict=True) if row >= 0]
        assert links and all(cover["cover_of"] == original["file_name"] for cover, original in links)


def test_what_a_prepared_folder_cannot_change_is_refused(audio, songs, text):
    settings = {"input": audio / "clips", "out_dir": "out"}
    assert "another codec" in refused("prepare_memmap.py", **settings, like=songs / "data")
    assert "coarse_n_codebooks" in refused("prepare_memmap.py", **settings, coarse_n_codebooks=1)
    assert "window_seconds" in refused("prepare_memmap.py", **settings, window_seconds=1)
    assert "--out_dir" in refused("prepare_memmap.py", input=audio / "clips")
    assert "from its source" in refused("prepare_memmap.py", input=text / "pairs", out_dir="out")

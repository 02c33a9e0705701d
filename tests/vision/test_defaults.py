"""The vision trainer's rows stay whole, and its test rows stay out."""

from pathlib import Path

import pytest

from tests.helpers import metrics, refused, run, write_jsonl
from tests.vision.pictures import photo
from utils.files import read_json


def photos(numbers, **fields):
    return [{"file_name": photo(Path(f"{i}.png"), "red", seed=i), "question": "Hue?", **fields} for i in numbers]


def test_pairs_that_would_have_equal_sides_are_left_out_and_many_stop_the_run(vlm):
    short = photos(range(24), chosen="red", rejected="grey")
    long = photos([24], chosen="so " * 30 + "red", rejected="so " * 30 + "grey")
    vlm |= {"dpo": True, "block_size": 48, "max_iters": 1}
    assert "left out 1 of 25 pairs" in run(
        "train_vlm.py", **vlm | {"data_dir": write_jsonl(Path("a.jsonl"), short + long)}
    )
    message = refused(
        "train_vlm.py", **vlm | {"data_dir": write_jsonl(Path("b.jsonl"), short[:3] + long), "out_dir": "b"}
    )
    assert "equal sides" in message and "block_size" in message


@pytest.mark.parametrize("by_name", [False, True])
def test_test_rows_change_nothing(vlm, by_name):
    for name, answer in (("a", "red"), ("b", "a deep green")):
        Path(name).mkdir()
        train, test = (
            [row | {"file_name": f"../{row['file_name']}"} for row in rows]
            for rows in (photos(range(12), answer="red"), photos(range(12, 16), answer=answer))
        )
        if by_name:
            write_jsonl(Path(name, "rows.jsonl"), train)
            write_jsonl(Path(name, "test.jsonl"), test)
        else:
            write_jsonl(
                Path(name, "rows.jsonl"),
                [r | {"split": "train"} for r in train] + [r | {"split": "test"} for r in test],
            )
        run("train_vlm.py", **vlm | {"data_dir": f"{name}/*.jsonl", "out_dir": f"run_{name}", "val_fraction": 0.2})
    assert metrics(Path("run_a")) == metrics(Path("run_b")) and "val/loss" in metrics(Path("run_a"))[-1]


def test_a_new_model_tracks_if_it_sees_video(vlm):
    stills = write_jsonl(Path("a.jsonl"), photos(range(4), answer="red"))
    for name, data_dir, tracks in (("videos", vlm["data_dir"], True), ("stills", stills, False)):
        run("train_vlm.py", **vlm | {"data_dir": data_dir, "out_dir": name, "max_iters": 1})
        assert read_json(Path(name, "model/nanopref.json"))["settings"]["tracking"] == tracks

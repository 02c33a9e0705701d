"""Schedules, packing, sentence windows, validation by epoch, early stopping, later stages and the other logs."""

import csv
import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import metrics, model_bytes, read_jsonl, refused, run, summary, write_jsonl
from tests.rows import bare_layout
from utils.data.batch import RowShape
from utils.data.folder import open_data
from utils.data.selection import examples_of
from utils.layouts import layout_of
from utils.train.order import PackedOrder


@pytest.fixture
def corpus(pretrain, text):
    return pretrain | {"data_dir": text / "corpus", "max_iters": None}


@pytest.mark.parametrize(
    ("settings", "thousandths"),
    [
        ({"lr_schedule": "cosine", "warmup_iters": 2}, [1, 2, 3, 1.5 + 1.5 / 2**0.5, 1.5, 1.5 - 1.5 / 2**0.5]),
        ({"lr_schedule": "linear", "warmup_iters": 5, "warmup_ratio": 0.3}, [1, 2, 3, 2.25, 1.5, 0.75]),
        ({"lr_schedule": "constant", "warmup_iters": 1}, [1.5, 3, 3, 3, 3, 3]),
        ({"lr_schedule": "wsd", "warmup_iters": 1, "stable_iters": 2}, [1.5, 3, 3, 3, 2, 1]),
    ],
)
def test_schedules_give_rates_worked_by_hand(pretrain, settings, thousandths):
    run("train_pretrain.py", **pretrain, **settings, learning_rate=3e-3, min_lr=0)
    assert [1000 * row["lr"] for row in metrics(pretrain["out_dir"])[:6]] == pytest.approx(thousandths)


def test_by_default_a_twentieth_of_the_run_warms_up(pretrain):
    run("train_pretrain.py", **pretrain | {"max_iters": 40}, learning_rate=3e-3)
    assert [1000 * row["lr"] for row in metrics(pretrain["out_dir"])[:3]] == pytest.approx([1, 2, 3])


def test_settings_that_would_be_ignored_are_refused(corpus):
    for name, value in {"stable_iters": 3, "early_stopping_min_delta": 0.1, "prefix_crop_min_tokens": 3}.items():
        assert name in refused("train_pretrain.py", **corpus, **{name: value})


def test_a_packed_step_takes_the_next_rows_for_as_long_as_they_fit(audio, monkeypatch):
    monkeypatch.setattr("utils.train.order._SCAN", 7)
    data = open_data(audio / "clips", "")
    layout = bare_layout(RowShape(**data.streams, block_size=48, t_text=8, t_audio=40))
    rows = examples_of(data, "train", layout, paired=False)
    order = PackedOrder(rows, 50, seed=1, longest=int)
    for epoch in range(3):
        steps = [order.examples(step)[1] for step in range(order.first_step(epoch), order.first_step(epoch + 1))]
        assert sorted(np.concatenate(steps)) == list(range(29))
        assert all(rows.batch(step).n_positions <= 50 for step in steps)
        assert all(rows.batch([*steps[i], steps[i + 1][0]]).n_positions > 50 for i in range(len(steps) - 1))


def test_packing_trains_on_the_same_targets_in_fewer_steps(pretrain, tmp_path):
    pretrain |= {"max_iters": None, "epochs": 2}
    run("train_pretrain.py", **pretrain)
    run("train_pretrain.py", **pretrain | {"out_dir": "packed", "pack": True})
    loose, packed = summary(pretrain["out_dir"]), summary(tmp_path / "packed")
    assert packed["n_tokens"] == loose["n_tokens"] and packed["epochs"] == 2 and packed["iter"] < loose["iter"] / 2


@pytest.mark.parametrize("by_line", [False, True])
def test_each_token_is_a_target_or_cropped_once_in_an_epoch(corpus, text, by_line):
    data = open_data(text / "corpus", "")
    ids, windows = (
        data.splits["train"].frames[:, 0],
        examples_of(data, "train", layout_of(RowShape(**data.streams, block_size=24), data.processor), False),
    )
    windows = replace(
        windows, seed=1, ends_a_line=np.array(data.processor.tokenizer.ends_a_line()) if by_line else None
    )
    whole = [windows.batch([i], epoch=1).targets["text"][1].tolist() for i in range(len(windows))]
    assert Counter(i for window in whole for i in window) == Counter(ids.tolist())
    if by_line:
        assert all(window[-1] in (10, 256) or (10 not in window and len(window) == 24) for window in whole)
        assert all(10 not in whole[i + 1][: 24 - len(whole[i])] for i in range(len(whole) - 1))
    windows = replace(windows, crop_probability=0.5, crop_min_tokens=5)
    cropped = [windows.batch([i], epoch=1) for i in range(len(windows))]
    for batch, window in zip(cropped, whole, strict=True):
        assert sorted(batch.targets["text"][1].tolist()) == sorted(window[batch.n_cropped :])
        assert batch.n_targets >= min(5, len(window))
    assert 0.3 < np.mean([batch.n_cropped > 0 for batch in cropped]) < 0.7

    run("train_pretrain.py", **corpus, epochs=3, sentence_windows=by_line, prefix_crop_probability=0.5)
    counts = summary(corpus["out_dir"])
    assert counts["n_tokens"] + counts["n_cropped_tokens"] == 3 * len(ids) > counts["n_tokens"]


def test_an_overfitting_run_stops_early_and_best_is_its_best_epoch(corpus, text, tmp_path):
    tasks = [
        {"context": "the", "candidates": ["qq", " cat", " zzz", " dog"][: 2 + i % 3], "answer": i % 2} for i in range(7)
    ]
    corpus |= {
        "epochs": 200,
        "learning_rate": 0.02,
        "d_head": 32,
        "eval_iters": 1,
        "log_interval": 50,
        "warmup_iters": 0,
    }
    corpus |= {
        "early_stopping_patience": 3,
        "early_stopping_min_delta": 0.01,
        "eval_tasks": write_jsonl(tmp_path / "t.jsonl", tasks),
    }
    run("train_pretrain.py", **corpus)
    ended, rows = summary(corpus["out_dir"]), [row for row in metrics(corpus["out_dir"]) if "full_val/loss" in row]
    losses, gain = [row["full_val/loss"] for row in rows], 0
    for epoch, loss in enumerate(losses):
        gain = epoch if loss < losses[gain] - 0.01 else gain
    assert ended["status"] == "early_stopped" and ended["epochs"] == len(losses) == gain + 1 + 3
    assert ended["best_iter"] == rows[np.argmin(losses)]["iter"] < ended["iter"]
    for prefix, name in (("", "model"), ("best/", "best")):
        places = {"checkpoint": corpus["out_dir"] / name, "data_dir": text / "corpus", "eval_tasks": "t.jsonl"}
        measured = json.loads(run("evaluate.py", **places))
        for figure in ("loss", "perplexity", "bits_per_character"):
            assert ended[f"{prefix}full_val/{figure}"] == pytest.approx(measured["data"][figure], rel=1e-5)
        assert ended[f"{prefix}eval_tasks/t.jsonl/mean_reciprocal_rank"] == pytest.approx(
            measured["t.jsonl"]["mean_reciprocal_rank"]
        )
    assert ended["best/full_val/perplexity"] == pytest.approx(math.exp(min(losses)))
    before = model_bytes(corpus["out_dir"])
    assert "is complete" in run("train_pretrain.py", **corpus) and model_bytes(corpus["out_dir"]) == before


def test_each_later_stage_has_its_own_order_and_records_its_start(corpus, tmp_path):
    corpus |= {"max_iters": 3, "learning_rate": 0}  # the model stays, so the losses tell which rows were read
    run("train_pretrain.py", **corpus | {"out_dir": "s0"})
    for stage in (1, 2):
        start = {"preload_checkpoint": f"s{stage - 1}", "preload_optimizer": stage == 2}
        run("train_pretrain.py", **corpus | start | {"out_dir": f"s{stage}"})
    run("export.py", checkpoint="s2", out_dir="s2.pt")
    run("train_pretrain.py", **corpus | {"preload_checkpoint": "s2.pt", "out_dir": "s3"})
    assert len({metrics(tmp_path / f"s{stage}")[0]["train/loss"] for stage in range(4)}) == 4
    run_id = json.loads((tmp_path / "s1" / "config.json").read_text())["run"]["id"]
    expected = {"checkpoint": "s1", "run_id": run_id, "with_optimizer": True, "stage": 2}
    assert summary(tmp_path / "s2")["started_from"].items() >= expected.items()


def test_tensorboard_csv_and_progress_hold_the_record_once_across_a_resume(pretrain):
    folder = pretrain["out_dir"]
    pretrain |= {"csv_log": True, "tensorboard_log": True, "save_interval": 2, "keep_checkpoints": 9}
    run("train_pretrain.py", **pretrain)
    for step in (4, 6):  # as if it had died after logging these steps, and before saving them
        (folder / "checkpoints" / f"iter_{step:08d}" / "state.json").unlink()
    assert "from step 2" in run("train_pretrain.py", **pretrain | {"max_iters": 10})
    record = read_jsonl(folder / "metrics.jsonl")
    with (folder / "metrics.csv").open(newline="") as file:
        assert [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)] == record
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(range(10))
    assert [event.value for event in events] == pytest.approx([row["train/loss"] for row in record[:10]])
    progress = json.loads((folder / "progress.json").read_text())
    assert (progress["status"], progress["iter"], progress["metrics"]["val/loss"]) == (
        "complete",
        10,
        record[-1]["val/loss"],
    )

"""What befalls a job that runs for days: signals at any time, a starting model that moves on, and a full disk."""

import json
import os
import resource
import shutil
import signal

import pytest

from tests.helpers import (
    ROOT,
    TINY,
    assert_same_run,
    finish,
    metrics,
    model_bytes,
    refused,
    run,
    spawn_ranks,
    summary,
    wait_until,
)
from utils.resuming import differences, migrated

SLOW_AT_THE_END = """
import os, pathlib, runpy, time
from utils.gpt import report
from utils.train.validation import Validation

def wait(seconds):
    pathlib.Path("waiting").touch()
    for _ in range(10 * seconds):  # Python notices a signal that comes just before a sleep only after it
        time.sleep(0.1)

def full(validation, measure, subset, real=Validation.full):
    return real(validation, lambda batch: wait(1) or measure(batch), {})

if os.environ["SLOW"] == "report":
    report.write_report = lambda *_, **__: wait(200)
else:
    Validation.full = full
runpy.run_module("train_pretrain", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("slow", "max_iters", "n_ranks"), [("validation", 3, 1), ("validation", 20, 2), ("report", 3, 2)]
)
def test_a_signal_is_heeded_in_validation_and_in_the_report(pretrain, tmp_path, slow, max_iters, n_ranks):
    """An epoch has 15 steps, so the long run is stopped at its end, and the short ones after their last step."""
    pretrain |= {"max_iters": max_iters, "batch_size": 2, "full_validation": True}
    run("train_pretrain.py", **pretrain | {"out_dir": tmp_path / "unbroken"})
    (tmp_path / "slow.py").write_text(SLOW_AT_THE_END)
    split = pretrain | {"batch_size": 2 // n_ranks}
    ranks = spawn_ranks(tmp_path / "slow.py", [0] * n_ranks, env={"SLOW": slow}, report=slow == "report", **split)
    wait_until((tmp_path / "waiting").exists)
    step = min(max_iters, 15)
    checkpoint = pretrain["out_dir"] / "checkpoints" / f"iter_{step:08d}"
    assert checkpoint.exists() == (step == max_iters)  # the last one doesn't wait for the validation
    for process in ranks:
        process.send_signal(signal.SIGTERM)
    for process in ranks:
        finish(process, 128 + signal.SIGTERM)
    assert summary(pretrain["out_dir"])["status"] == "interrupted" and checkpoint.exists()
    assert any("full_val/loss" in row for row in metrics(pretrain["out_dir"])) == (slow == "report")
    assert f"resuming from step {step}" in run("train_pretrain.py", **pretrain)
    assert_same_run(pretrain["out_dir"], tmp_path / "unbroken")
    assert summary(pretrain["out_dir"])["best_iter"] == summary(tmp_path / "unbroken")["best_iter"]


@pytest.mark.parametrize("fate", ["extended", "deleted", "moved", "a deleted .pt"])
@pytest.mark.parametrize("frozen", [{}, {"freeze": "embeddings"}], ids=["all trained", "some frozen"])
def test_a_run_outlives_its_starting_model(dpo, text, tmp_path, fate, frozen):
    start = shutil.copytree(text / "run", tmp_path / "start")
    if fate == "a deleted .pt":
        run("export.py", checkpoint=start, out_dir=(start := tmp_path / "start.pt"))
    dpo |= frozen | {"preload_checkpoint": start, "max_iters": 6, "lr_decay_iters": 6}
    run("train_dpo.py", **dpo | {"out_dir": tmp_path / "unbroken"})
    run("train_dpo.py", **dpo | {"max_iters": 3})
    if fate == "extended":
        run("train_pretrain.py", data_dir=text / "corpus", out_dir=start, max_iters=22, dropout=0.1, **TINY)
    elif fate == "moved":
        dpo["preload_checkpoint"] = start.rename(tmp_path / "elsewhere")
    else:
        start.unlink() if start.is_file() else shutil.rmtree(start)
    output = run("train_dpo.py", **dpo)
    assert "resuming from step 3" in output and ("its own copy" in output) == (fate != "moved")
    assert model_bytes(dpo["out_dir"]) == model_bytes(tmp_path / "unbroken")
    assert (
        summary(dpo["out_dir"])["started_from"]["weights"] == summary(tmp_path / "unbroken")["started_from"]["weights"]
    )
    assert "is complete" in run("train_dpo.py", **dpo)


def test_the_runs_own_copy_takes_no_space_and_another_model_in_its_place_is_refused(dpo, text, tmp_path):
    dpo["preload_checkpoint"] = start = shutil.copytree(text / "run", tmp_path / "start")
    run("train_dpo.py", **dpo)
    assert (dpo["out_dir"] / "preloaded" / "model.safetensors").samefile(start / "model" / "model.safetensors")
    run("train_pretrain.py", data_dir=text / "corpus", out_dir=start, max_iters=1, overwrite=True, **TINY)
    assert "starting weights" in refused("train_dpo.py", **dpo | {"max_iters": 9})


def test_a_run_goes_on_with_the_hub_revision_that_it_started_from(dpo, text, tmp_path, monkeypatch):
    """In the hub client's own cache, offline."""
    repository, first, second = tmp_path / "hub" / "models--someone--tiny", "a" * 40, "b" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(model, revision):
        shutil.copytree(model, repository / "snapshots" / revision)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(revision)

    publish(text / "run" / "model", first)
    dpo |= {"preload_checkpoint": "someone/tiny"}
    run("train_dpo.py", **dpo)
    publish(dpo["out_dir"] / "model", second)
    assert "resuming from step 3" in run("train_dpo.py", **dpo | {"max_iters": 4})
    assert summary(dpo["out_dir"])["started_from"]["revision"] == first
    run("train_dpo.py", **dpo, overwrite=True)
    assert summary(dpo["out_dir"])["started_from"]["revision"] == second


@pytest.mark.parametrize("out_dir", ["model.pt", "exported"])
def test_a_file_that_does_not_fit_gets_the_short_message_and_leaves_nothing(text, tmp_path, out_dir):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        message = refused("export.py", checkpoint=text / "run", out_dir=out_dir)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{out_dir}: File too large" in message and not os.listdir(tmp_path)


def test_wandb_must_start_for_a_new_run_and_need_not_for_one_that_goes_on(pretrain, tmp_path):
    (tmp_path / "file").touch()
    broken = {"wandb_log": True, "wandb_dir": tmp_path / "file" / "wandb"}
    assert "wandb login" in refused("train_pretrain.py", **pretrain, **broken)
    run("train_pretrain.py", **pretrain)
    assert "warning: wandb didn't start" in run("train_pretrain.py", **pretrain | {"max_iters": 8}, **broken)
    assert summary(pretrain["out_dir"])["iter"] == 8


@pytest.mark.parametrize("change", ["missing", "unknown"])
def test_what_cannot_be_compared_is_refused(pretrain, change):
    run("train_pretrain.py", **pretrain)
    path = pretrain["out_dir"] / "config.json"
    config = json.loads(path.read_text())
    stored = config["run"]["identity"]
    stored.pop("data") if change == "missing" else stored.update(from_a_later_release=1)
    path.write_text(json.dumps(config))
    assert "can't be compared" in refused("train_pretrain.py", **pretrain | {"max_iters": 9})


def test_every_key_that_the_first_release_stored_is_still_compared():
    for name in ("dpo", "samples"):
        config = json.loads((ROOT / "tests" / "released" / "v1" / name / "config.json").read_text())
        stored = config["run"]["identity"] if name == "dpo" else config["sampling"]
        now = migrated(stored)
        assert len(now) == len(stored) and not differences(stored, now)
        assert all(key.isidentifier() for key in now)
        assert all(differences(stored | {key: "changed"}, now) for key in stored)

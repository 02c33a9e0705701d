"""Earlier work stays usable, and no failure passes for a success, nor a stop for a failure."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import (
    ROOT,
    finish,
    metrics,
    model_bytes,
    read_jsonl,
    refused,
    run,
    snapshot,
    spawn,
    spawn_ranks,
    summary,
    wait_until,
    write_jsonl,
)
from tests.train.test_long_jobs import SLOW_AT_THE_END
from utils import hub


def test_a_run_goes_on_with_its_own_settings_unless_the_command_gives_others(pretrain):
    own = pretrain | {"learning_rate": 0.02, "lr_decay_iters": 6, "warmup_iters": 2, "seed": 5}
    run("train_pretrain.py", **own | {"out_dir": "unbroken"})
    run("train_pretrain.py", **own | {"max_iters": 3})
    assert "seed was 5, now 6" in refused("train_pretrain.py", out_dir=own["out_dir"], max_iters=6, seed=6)
    run("train_pretrain.py", out_dir=own["out_dir"], max_iters=6)
    assert model_bytes(own["out_dir"]) == model_bytes(Path("unbroken"))


def test_an_edited_shipped_config_strands_no_run_and_another_config_is_still_refused(pretrain, monkeypatch):
    Path("clone/config").mkdir(parents=True)
    script = Path(shutil.copy(ROOT / "train_pretrain.py", "clone")).resolve()
    monkeypatch.setattr("utils.train.folder.__file__", "clone/utils/train/folder.py")
    Path("clone/config/shipped.txt").write_text("shipped.py other.py")
    for name in ("shipped", "other", "mine"):
        Path(f"clone/config/{name}.py").write_text("learning_rate = 0.02\n")
    run(script, "config/shipped.py", **pretrain)
    run(script, "config/mine.py", **pretrain | {"out_dir": "mine"})
    for name in ("shipped", "other", "mine"):
        Path(f"clone/config/{name}.py").write_text("learning_rate = 0.5\nweight_decay = 0.3\n")
    output = run(script, "config/shipped.py", **pretrain | {"max_iters": 7})
    assert "keeps its own learning_rate=0.02, weight_decay=0.1" in output and "resuming from step 6" in output
    assert "learning_rate was 0.02" in refused(script, "config/other.py", **pretrain | {"max_iters": 8})
    assert "learning_rate was 0.02" in refused(script, "config/mine.py", **pretrain | {"out_dir": "mine"})


def test_every_shipped_config_is_listed():
    assert (ROOT / "config/shipped.txt").read_text().split() == sorted(path.name for path in ROOT.glob("config/*.py"))


@pytest.mark.parametrize("trial", ["dummy_data", "debug_val_only"])
def test_a_real_run_does_not_go_on_from_a_trial(pretrain, trial):
    run("train_pretrain.py", **pretrain | {trial: True, "max_iters": 1})
    assert f"{trial} was True" in refused("train_pretrain.py", **pretrain)


def test_data_that_the_user_has_put_in_a_folder_named_test_stays():
    rows = [{"prompt": f"{i}", "completion": "x"} for i in range(4)]
    run("prepare_memmap.py", input=write_jsonl(Path("mine.jsonl"), rows), out_dir="data/test")
    before = snapshot(Path("data/test"))
    run("prepare_memmap.py", input=write_jsonl(Path("train.jsonl"), rows), out_dir="data")
    write_jsonl(Path("train.jsonl"), [row | {"split": "train" if i else "test"} for i, row in enumerate(rows)])
    assert "data/test holds other data" in refused("prepare_memmap.py", input="train.jsonl", out_dir="data")
    assert snapshot(Path("data/test")) == before


def test_more_steps_never_train_at_a_rate_of_zero(pretrain):
    run("train_pretrain.py", **pretrain, min_lr=0)
    before = model_bytes(pretrain["out_dir"])
    run("train_pretrain.py", **pretrain | {"max_iters": 9}, min_lr=0)
    assert (
        all(row["lr"] > 0 for row in metrics(pretrain["out_dir"])[:-1]) and model_bytes(pretrain["out_dir"]) != before
    )
    assert "--lr_decay_iters=6" in refused(
        "train_pretrain.py", **pretrain | {"out_dir": "b"}, min_lr=0, lr_decay_iters=3
    )


def test_a_stopped_extension_leaves_no_model_from_the_earlier_end(pretrain):
    run("train_pretrain.py", **pretrain)
    process = spawn("train_pretrain.py", **pretrain | {"max_iters": 100_000})
    wait_until(lambda: b'"iter": 8' in (pretrain["out_dir"] / "metrics.jsonl").read_bytes())
    process.send_signal(signal.SIGTERM)
    finish(process, 143)
    assert not (pretrain["out_dir"] / "model").exists()
    assert "hasn't finished" in refused("sample.py", checkpoint=pretrain["out_dir"])


@pytest.mark.parametrize("knows_its_input", [True, False])
def test_another_input_replaces_a_data_folder_only_when_asked_and_leaves_nothing_stale(text, dpo, knows_its_input):
    run("prepare_memmap.py", input=text / "pairs.jsonl", out_dir="data")
    run("train_dpo.py", **dpo | {"data_dir": "data", "cache_dir": None})
    if not knows_its_input:
        Path("data/.stamps.json").unlink()
    other, before = write_jsonl(Path("pairs.jsonl"), read_jsonl(text / "pairs.jsonl")[1:]), snapshot(Path("data"))
    assert "--overwrite=True" in refused("prepare_memmap.py", input=other, out_dir="data")
    assert snapshot(Path("data")) == before
    run("prepare_memmap.py", input=other, out_dir="data", overwrite=True)
    assert not list(Path("data").glob("*cached_loss*"))


def test_the_demo_keeps_the_data_that_its_runs_were_trained_on(audio):
    run("prepare_memmap.py", input=f"melodies={audio}/metadata.csv", out_dir="data/demo", codebook_size=4)
    run("prepare_memmap.py", input=f"melodies={audio}/p.jsonl", out_dir="data/demo/pairs", like="data/demo")
    before = snapshot(Path("data"))
    run("prepare_memmap.py")
    assert snapshot(Path("data")) == before


def test_samples_that_are_made_again_leave_no_clips_or_pairs_of_the_old_ones(audio):
    Path("judge.py").write_text("def score(sample):\n    return int(sample['id'][-1])\n")
    sampling = {"checkpoint": audio / "run", "prompt": "cat", "max_new_tokens": 3}
    run("sample.py", **sampling, num_samples=3)
    run("rank.py", reward="judge.py:score")
    run("sample.py", **sampling, overwrite=True)
    assert {file.name for file in Path("out/samples").glob("[!.]*")} == {
        "config.json",
        "samples.jsonl",
        "00000_000.wav",
    }
    Path("out/samples/votes.jsonl").touch()
    assert "holds votes" in refused("sample.py", **sampling, overwrite=True)
    run("evaluate.py", **sampling, baseline=audio / "run", num_samples=2, reward="judge.py:score", out_dir="judged")
    run("evaluate.py", **sampling, reward="judge.py:score", out_dir="judged")
    assert list(Path("judged").rglob("*.wav")) == [Path("judged/checkpoint/00000_000.wav")]


def test_a_damaged_shard_stops_the_run(pretrain):
    data = Path(shutil.copytree(pretrain["data_dir"], "data"))
    with (data / "data_tr.bin").open("r+b") as file:
        file.write(bytes(64))
    assert "data_tr.bin is damaged" in refused("train_pretrain.py", **pretrain | {"data_dir": data})


@pytest.fixture
def online(text):
    Path("prompts.txt").write_text("a\nb\nc\nd\n")
    places = {
        "preload_checkpoint": text / "run",
        "prompts": "prompts.txt",
        "reward": "judge.py:score",
        "out_dir": "run",
    }
    return places | {"num_samples": 2, "batch_size": 2, "max_new_tokens": 3, "max_iters": 4, "val_fraction": 0}


HANGS = """
import os, pathlib, time
calls = []

def score(sample):
    calls.append(sample)
    if len(calls) > 4 and os.environ.get("RANK", "0") == os.environ.get("HANGS"):
        pathlib.Path("waiting").touch()
        time.sleep(30)
        os._exit(9)
    return sum(sample["ids"])
"""


@pytest.mark.parametrize("n_ranks", [1, 2])
def test_a_reward_that_hangs_does_not_hold_up_a_stop(online, n_ranks):
    Path("judge.py").write_text(HANGS)
    ranks = spawn_ranks("train_grpo.py", [0] * n_ranks, env={"HANGS": str(n_ranks - 1)}, **online)
    wait_until(Path("waiting").exists)
    for process in ranks:
        process.send_signal(signal.SIGTERM)
    for process in ranks:
        finish(process, 143)
    assert "resuming from step 2" in run("train_grpo.py", **online)


def test_a_reward_that_exits_has_failed(online):
    Path("judge.py").write_text("import sys\ndef score(sample):\n    sys.exit(0)\n")
    assert "judge.py, line 3: SystemExit" in refused("train_grpo.py", **online)
    assert summary(Path("run"))["status"] == "failed"


def test_a_rank_that_loses_a_stopped_one_in_the_report_has_stopped_too(pretrain):
    """The second rank's own signal may come late. Here it never does."""
    waits_for_the_first = SLOW_AT_THE_END.replace(
        "lambda *_, **__: wait(200)", "lambda run, *a, **k: run.ranks.on_main(lambda: wait(200))"
    )
    Path("slow.py").write_text(waits_for_the_first)
    ranks = spawn_ranks(Path("slow.py").resolve(), [0, 0], env={"SLOW": "report"}, report=True, **pretrain)
    wait_until(Path("waiting").exists)
    ranks[0].send_signal(signal.SIGTERM)
    assert not any("failed" in finish(process, 143) for process in ranks)


def test_a_signal_just_before_the_report_is_not_lost(pretrain):
    just_after_the_last_check = """
import os, runpy
from utils.train.run import Run

def stop_if_asked(run, real=Run.stop_if_asked):
    real(run)
    os.kill(os.getpid(), 15)

Run.stop_if_asked = stop_if_asked
runpy.run_module("train_pretrain", run_name="__main__")
"""
    Path("late.py").write_text(just_after_the_last_check)
    finish(spawn(Path("late.py").resolve(), **pretrain), 143)


def test_of_two_exports_to_one_folder_the_second_is_refused(text):
    slow = """
import pathlib, runpy, time
from utils import model_files

def save(*arguments, real=model_files.save_tensors):
    pathlib.Path("waiting").touch()
    time.sleep(2)
    real(*arguments)

model_files.save_tensors = save
runpy.run_module("export", run_name="__main__")
"""
    Path("slow.py").write_text(slow)
    first = spawn(Path("slow.py").resolve(), checkpoint=text / "run")
    wait_until(Path("waiting").exists)
    assert "earlier export" in refused("export.py", checkpoint=text / "run", dtype="float16")
    finish(first)
    assert json.loads(Path("out/exported/config.json").read_text())["dtype"] == "float32"


def test_a_huge_prompt_is_refused_before_it_is_tokenized(text):
    Path("prompts.txt").write_text("a" * 1_000_001)
    assert "the limit is 1,000,000" in refused("sample.py", checkpoint=text / "run", prompts="prompts.txt")


@pytest.mark.parametrize("name", ["otu/pretrain", "outs/x", "runs/first", "models/mine", "wrok/llama", "a/model.pt"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, monkeypatch):
    Path("work/llama").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.exit("it was sent"))
    assert not hub.is_hub_id(name) and "holds no model" in refused("sample.py", checkpoint=name)
    assert all(map(hub.is_hub_id, ["kyutai/mimi", "sesame/csm-1b", "Qwen/Qwen2.5-0.5B", "meta-llama/Llama-3.2-1B"]))


def test_the_hub_gets_no_telemetry():
    program = "import sample; from huggingface_hub import constants; print(constants.HF_HUB_DISABLE_TELEMETRY)"
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment).split() == [b"True"]


def test_each_default_judge_is_asked_for_by_its_commit(monkeypatch):
    from utils.rewards.judges import parse_rewards

    asked = []
    monkeypatch.setattr(hub, "revisions", {})
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision, **__: asked.append(revision) or ".")
    for spec in parse_rewards(["wer", "asr", "quality"]).values():
        hub.download(spec.model, [], "reward")
    assert [len(revision or "") for revision in asked] == [40] * 3


def test_settings_mean_what_was_typed(text, online):
    Path("voice.py").write_text("align = True\naugment_copies = 2\n")
    run("prepare_memmap.py", "voice.py", input=text / "corpus.txt", align=False, augment_copies=0)
    run("sample.py", checkpoint=text / "run", prompt="none", max_new_tokens=1)
    assert read_jsonl(Path("out/samples/samples.jsonl"))[0]["prompt"] == "none"
    Path("speaker_check.py").write_text("def score(sample):\n    return 0\n")
    prompts = write_jsonl(Path("prompts.jsonl"), [{"prompt": "a", "file_name": "elsewhere.wav"}])
    assert "done" in run("train_grpo.py", **online | {"reward": "speaker_check.py:score", "prompts": prompts})

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.kill_test import kill_and_resume
from tests.helpers import (
    CONDITIONING,
    ROOT,
    TINY,
    arguments,
    command,
    finish,
    launch,
    metrics,
    model_bytes,
    n_logged,
    refused,
    run,
    spawn,
    spawn_ranks,
    summary,
    wait_until,
    weights,
)
from utils.train.checkpoints import Progress


def saved(folder):
    return sorted(name.removeprefix("iter_").lstrip("0") or "0" for name in os.listdir(folder / "checkpoints"))


def test_kills_at_random_moments_end_in_the_unbroken_run(dpo, tmp_path):
    dpo |= {"max_iters": 60, "save_interval": 3, "eval_interval": 7, "eval_loss_batch_size": 2}
    flags = arguments([], {name: dpo[name] for name in dpo if name not in ("out_dir", "cache_dir")} | {"report": False})
    kills = kill_and_resume("train_dpo.py", flags, tmp_path, n_kills=6, seed=0, n_ranks=1)
    assert len(kills) == 6
    assert model_bytes(tmp_path / "killed") == model_bytes(tmp_path / "unbroken")
    assert metrics(tmp_path / "killed") == metrics(tmp_path / "unbroken")


def test_kills_change_nothing_with_packing_and_every_context(songs, tmp_path):
    settings = TINY | CONDITIONING | {"data_dir": songs / "data", "batch_size": 2, "max_iters": 60, "save_interval": 3}
    flags = arguments([], settings | {"dropout": 0.1, "log_interval": 1, "report": False})
    kill_and_resume("train_pretrain.py", flags, tmp_path, n_kills=3, seed=0, n_ranks=1)
    assert model_bytes(tmp_path / "killed") == model_bytes(tmp_path / "unbroken")
    assert metrics(tmp_path / "killed") == metrics(tmp_path / "unbroken")
    assert summary(tmp_path / "killed") == summary(tmp_path / "unbroken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_finishes_the_step_saves_and_exits(pretrain, tmp_path, number):
    pretrain |= {"max_iters": 150}
    process = spawn("train_pretrain.py", **pretrain)
    wait_until(lambda: n_logged(pretrain["out_dir"]) > 2)
    process.send_signal(signal.SIGSTOP)
    assert "Another run is writing" in refused("train_pretrain.py", **pretrain, overwrite=True)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    if number == signal.SIGTERM:  # Slurm sends it twice
        time.sleep(0.01)
        process.send_signal(number)
    process.wait()
    assert process.returncode in (128 + number, -signal.SIGTERM)
    assert summary(pretrain["out_dir"])["status"] == "interrupted"
    assert saved(pretrain["out_dir"]) == [str(n_logged(pretrain["out_dir"]))]
    run("train_pretrain.py", **pretrain)
    run("train_pretrain.py", **pretrain | {"out_dir": tmp_path / "unbroken"})
    assert model_bytes(pretrain["out_dir"]) == model_bytes(tmp_path / "unbroken")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_preemption_saves_even_though_it_also_ends_wandbs_helper(pretrain):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    process = spawn("train_pretrain.py", env=env, fresh=True, **pretrain | {"max_iters": 100_000, "wandb_log": True})
    wait_until(lambda: n_logged(pretrain["out_dir"]) > 2)
    children = [
        pid for path in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in path.read_text().split()
    ]
    assert children
    for pid in (*map(int, children), process.pid):
        os.kill(pid, signal.SIGTERM)
    finish(process, 128 + signal.SIGTERM)
    assert saved(pretrain["out_dir"]) == [str(summary(pretrain["out_dir"])["iter"])]


def test_a_signal_to_one_rank_stops_all_at_the_same_step(pretrain):
    ranks = spawn_ranks("train_pretrain.py", nodes=[0, 0], **pretrain | {"max_iters": 100_000, "fsdp": True})
    wait_until(lambda: n_logged(pretrain["out_dir"]) > 2)
    ranks[1].send_signal(signal.SIGUSR1)
    for process in ranks:
        finish(process, 128 + signal.SIGUSR1)
    assert saved(pretrain["out_dir"]) == [str(summary(pretrain["out_dir"])["iter"])]


def test_a_second_ctrl_c_exits_at_once(pretrain):
    process = spawn("train_pretrain.py", **pretrain, gradient_accumulation_steps=100_000, eval_interval=0)
    wait_until((pretrain["out_dir"] / "metrics.jsonl").exists)
    process.send_signal(signal.SIGINT)
    assert any("Ctrl-C again" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert not (pretrain["out_dir"] / "checkpoints").exists()


def test_checkpoints_rotate_and_permanent_ones_stay(pretrain, tmp_path):
    run("train_pretrain.py", **pretrain | {"max_iters": 9}, save_interval=2, step_save_iters=3, keep_checkpoints=2)
    assert saved(pretrain["out_dir"]) == ["3", "6", "8", "9"]
    run("train_pretrain.py", **pretrain | {"out_dir": tmp_path / "timed"}, save_minutes=1e-9, keep_checkpoints=3)
    assert saved(tmp_path / "timed") == ["4", "5", "6"]


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "state.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(pretrain, tmp_path, file):
    pretrain |= {"save_interval": 2, "lr_decay_iters": 6}
    run("train_pretrain.py", **pretrain | {"out_dir": tmp_path / "unbroken"})
    run("train_pretrain.py", **pretrain | {"max_iters": 4})
    path = pretrain["out_dir"] / "checkpoints" / "iter_00000004" / file
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    output = run("train_pretrain.py", **pretrain)
    assert "iter_00000004 is damaged" in output and "resuming from step 2" in output
    assert model_bytes(pretrain["out_dir"]) == model_bytes(tmp_path / "unbroken")
    assert metrics(pretrain["out_dir"]) == metrics(tmp_path / "unbroken")


def limited(limit, amount, **settings):
    def set_limit():
        resource.setrlimit(limit, (amount, amount))

    return subprocess.run(
        command("train_pretrain.py", **settings), capture_output=True, text=True, preexec_fn=set_limit
    )


def test_a_write_that_fails_keeps_the_last_good_checkpoint(pretrain):
    run("train_pretrain.py", **pretrain | {"max_iters": 2, "keep_checkpoints": 1})
    result = limited(resource.RLIMIT_FSIZE, 100_000, **pretrain, keep_checkpoints=1, save_interval=1)
    assert result.returncode == 2 and "Can't write the checkpoint" in result.stderr and "Traceback" not in result.stderr
    assert saved(pretrain["out_dir"]) == ["2"]
    assert summary(pretrain["out_dir"])["status"] == "failed"
    assert "resuming from step 2" in run("train_pretrain.py", **pretrain)


def test_a_lack_of_memory_shows_at_start_up_and_names_the_settings(pretrain):
    huge = {"dummy_data": True, "block_size": 4096, "batch_size": 16, "d_mlp": 65_536}
    result = limited(resource.RLIMIT_DATA, 4 << 30, **pretrain | huge)
    assert result.returncode == 2 and "Lower batch_size" in result.stderr and "grad_checkpointing" in result.stderr
    assert not (pretrain["out_dir"] / "metrics.jsonl").exists()


def test_a_step_that_is_not_finite_is_never_applied(pretrain, audio):
    message = refused("train_pretrain.py", **pretrain, preload_checkpoint=audio / "run", z_loss_scale=1e38)
    assert "No step was finite" in message
    torch.testing.assert_close(weights(pretrain["out_dir"]), weights(audio / "run"), atol=0, rtol=0)
    endless = {"max_iters": 99, "preload_checkpoint": audio / "run", "z_loss_scale": 1e38}
    assert "in a row weren't finite" in refused("train_pretrain.py", **pretrain | endless)


def test_a_spike_is_a_fast_average_above_the_best_slow_one_after_the_grace_period():
    def spikes(step, loss):
        return Progress(iter=step, fast_loss=1.0, slow_loss=1.0, best_slow_loss=1.0).is_spike(
            loss, 1.8, warmup_iters=50
        )

    assert (spikes(350, 9.1), spikes(350, 8.9), spikes(349, 99)) == (True, False, False)  # 0.9 + 0.1 x 9 = 1.8


@pytest.fixture
def spiking(tmp_path):
    """In order, steps 330 to 333 read noise after a text that is easy to learn."""
    noise = "".join(map(chr, np.random.default_rng(0).integers(65, 120, 4 * 16)))
    (tmp_path / "t.txt").write_text("abcd" * 4 * 330 + noise + "abcd" * 4 * 100)
    run("prepare_memmap.py", input=tmp_path / "t.txt", out_dir=tmp_path / "d", val_fraction=0)
    settings = {"data_dir": tmp_path / "d", "block_size": 16, "batch_size": 1, "shuffle_data": False, "max_iters": 350}
    settings["warmup_iters"] = 0
    return (
        TINY
        | settings
        | {"learning_rate": 0.02, "min_lr": 0.02, "spike_factor": 1.8, "save_interval": 50, "log_interval": 1}
    )


def test_a_spike_rolls_back_skips_the_stretch_and_halves_the_rate(spiking, tmp_path):
    output = run("train_pretrain.py", **spiking, out_dir=tmp_path / "a", max_rollbacks=5)
    rollbacks, rows = summary(tmp_path / "a")["rollbacks"], metrics(tmp_path / "a")
    assert "Rolled back to step 300" in output and all(end == 300 for _, end in rollbacks)
    assert [row["iter"] for row in rows] == list(range(350))
    assert (rows[299]["lr"], rows[300]["lr"]) == (0.02, 0.02 / 2 ** len(rollbacks))
    assert max(row["train/loss"] for row in rows[300:]) < 1

    # The averages are checkpointed, and a checkpoint that wasn't scheduled by step isn't rolled back to.
    run("train_pretrain.py", **spiking | {"max_iters": 320}, out_dir=tmp_path / "b")
    assert "after 0 rollbacks" in refused("train_pretrain.py", **spiking, out_dir=tmp_path / "b", max_rollbacks=0)
    run("train_pretrain.py", **spiking, out_dir=tmp_path / "b", max_rollbacks=5)
    assert model_bytes(tmp_path / "b") == model_bytes(tmp_path / "a")


def test_the_control_group_and_its_threads_end_before_python_does(tmp_path):
    """A thread that outlives it aborts the process now and then, after a run that went well."""
    (tmp_path / "leave.py").write_text(
        "from utils.train.ranks import join_ranks\n"
        "with join_ranks(device='cpu', master_addr=None, master_port=None, join_timeout_seconds=60) as ranks:\n"
        "    assert ranks.control is not None\n"
        "assert ranks.control is None\n"
    )
    launch(tmp_path / "leave.py", ranks=2, fresh=True, env={"PYTHONPATH": str(ROOT)})


def test_many_gathers_of_sharded_weights_at_once_leave_the_heap_whole(tmp_path):
    """With gloo's usual two workers, malloc aborts about every other run of this."""
    (tmp_path / "gather.py").write_text(
        "import torch\n"
        "from utils.train.ranks import join_ranks\n"
        "ops = torch.ops._c10d_functional\n"
        "with join_ranks(device='cpu', master_addr=None, master_port=None, join_timeout_seconds=60) as ranks:\n"
        "    own, name = torch.tensor([ranks.rank]), torch.distributed.group.WORLD.group_name\n"
        "    for _ in range(150):\n"
        "        gathers = [ops.all_gather_into_tensor(own, 2, name) for _ in range(64)]\n"
        "        assert all(ops.wait_tensor(one).tolist() == [0, 1] for one in gathers)\n"
    )
    launch(tmp_path / "gather.py", ranks=2, fresh=True, env={"PYTHONPATH": str(ROOT)})

"""Run by `make test-slurm`, beside a real cluster of two nodes."""

import os
import re
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT, arguments, assert_same_run, free_port, metrics, model_bytes, n_logged, run, wait_until

pytestmark = pytest.mark.slurm


def slurm(*command, **env):
    env = os.environ | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"} | env
    result = subprocess.run(list(map(str, command)), cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def submit(job_file, settings, log, options=("--nodes=2", "--ntasks-per-node=1"), **env):
    flags = arguments([], settings)
    return slurm("sbatch", "--parsable", f"--output={log}", *options, f"config/slurm/{job_file}", *flags, **env).strip()


def field(job, name):
    return re.findall(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))


def wait_for_end(job, log):
    wait_until(lambda: set(field(job, "JobState")) <= {"COMPLETED", "FAILED"}, seconds=300)
    assert set(field(job, "JobState")) == {"COMPLETED"}, [*field(job, "Reason"), *log.read_text().splitlines()[-20:]]


@pytest.mark.parametrize(
    ("trainer", "cause"), [("pretrain", "time limit"), ("dpo", "time limit"), ("dpo", "requeue"), ("dpo", "preemption")]
)
def test_a_job_finishes_across_a_requeue_with_the_uninterrupted_result(request, tmp_path, trainer, cause):
    settings = request.getfixturevalue(trainer) | {"max_iters": 300, "overwrite": True}
    folder, log = settings["out_dir"], tmp_path / "log"
    wait_for_end(submit(f"{trainer}.sbatch", settings | {"out_dir": tmp_path / "unbroken"}, log), log)

    job = submit(f"{trainer}.sbatch", settings, log)
    wait_until(lambda: n_logged(folder) > 3)
    if cause == "time limit":
        slurm("scancel", "--batch", "--signal=USR1", job)
    elif cause == "requeue":
        slurm("scontrol", "requeue", job)
    else:  # the run saves and exits well within its grace time
        slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", f"--output={tmp_path}/urgent", "--wrap=true")
    wait_until(lambda: field(job, "JobState") in (["PENDING"], ["FAILED"], ["PREEMPTED"]))
    assert field(job, "JobState") == ["PENDING"], log.read_text()
    time.sleep(2)  # Slurm refuses a launch within the second in which it revoked the job's credential
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for_end(job, log)
    assert field(job, "Restarts") == ["1"]
    stopped_at = re.search(r"Interrupted at step (\d+)", log.read_text())[1]
    assert f"resuming from step {stopped_at}" in log.read_text()
    assert model_bytes(folder) == model_bytes(tmp_path / "unbroken")
    assert metrics(folder) == metrics(tmp_path / "unbroken")


def test_a_job_array_sweeps_beta_over_one_cache(dpo, tmp_path):
    job = submit(
        "dpo_sweep.sbatch",
        dpo | {"out_dir": tmp_path / "beta{dpo_beta}"},
        tmp_path / "log%a",
        ["--array=0-1"],
        BETAS="1 5",
    )
    wait_for_end(job, tmp_path / "log0")
    assert [metrics(tmp_path / name)[0]["train/loss"] for name in ("beta1.0", "beta5.0")] == pytest.approx([0.25, 0.01])
    assert "".join(path.read_text() for path in tmp_path.glob("log*")).count("scoring the reference") == 1


@pytest.mark.parametrize("launcher", ["srun", "srun torchrun", "batch script alone"])
def test_every_way_to_launch_gives_the_same_run(pretrain, tmp_path, launcher):
    run("train_pretrain.py", **pretrain | {"out_dir": tmp_path / "plain"})
    hybrid = arguments(
        ["train_pretrain.py"], pretrain | {"batch_size": 1, "fsdp": True, "sharding_strategy": "hybrid_shard"}
    )
    if launcher == "srun":
        slurm("srun", "--nodes=2", "--ntasks-per-node=2", sys.executable, *hybrid)
    elif launcher == "srun torchrun":
        torchrun = f'exec "$0" -m torch.distributed.run --nnodes=2 --nproc_per_node=2 --master_port={free_port()}'
        slurm("srun", "--nodes=2", "bash", "-c", f'{torchrun} --node_rank=$SLURM_NODEID "$@"', sys.executable, *hybrid)
    else:
        alone = " ".join([sys.executable, *arguments(["train_pretrain.py"], pretrain)])
        slurm("sbatch", "--wait", "--ntasks=4", f"--output={tmp_path / 'log'}", f"--wrap={alone}")
    assert_same_run(pretrain["out_dir"], tmp_path / "plain")


def test_a_cancelled_job_saves_and_is_not_requeued(pretrain, tmp_path):
    job = submit("pretrain.sbatch", pretrain | {"max_iters": 100_000}, tmp_path / "log", ["--ntasks=1"])
    wait_until(lambda: n_logged(pretrain["out_dir"]) > 3)
    slurm("scancel", job)
    wait_until(lambda: field(job, "JobState") == ["CANCELLED"])
    assert (
        "Interrupted at step" in (tmp_path / "log").read_text() and "requeueing" not in (tmp_path / "log").read_text()
    )


def test_with_gpus_per_task_a_job_files_tasks_still_see_all_of_the_nodes_gpus(tmp_path):
    python, options = tmp_path / "python", ["--nodelist=n1", "--ntasks=2", "--gpus-per-task=1"]
    python.write_text('#!/bin/sh\necho "sees $CUDA_VISIBLE_DEVICES"\n')
    python.chmod(0o755)
    assert sorted(re.findall(r"sees (\S+)", slurm("srun", *options, python))) == ["0", "1"]
    wait_for_end(submit("dpo.sbatch", {}, tmp_path / "log", options, PYTHON=str(python)), tmp_path / "log")
    assert re.findall(r"sees (\S+)", (tmp_path / "log").read_text()) == ["0,1", "0,1"]


def test_under_a_bare_srun_a_dead_rank_ends_those_that_would_wait_for_it():
    """They sleep, as ranks do that wait inside NCCL. Rank 2 learns of it only through rank 0."""
    program = (
        "import os, time\n"
        "from utils.train.ranks import join_ranks\n"
        "with join_ranks(device='cpu', master_addr=None, master_port=None, join_timeout_seconds=120) as ranks:\n"
        "    ranks.gather(None)\n"
        "    os.kill(os.getpid(), 9) if ranks.rank == 1 else time.sleep(600)\n"
    )
    command = ["srun", "--nodes=2", "--ntasks=3", sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode and sorted(re.findall(r"rank (\d) of 3 stops", done.stderr)) == ["0", "2"]

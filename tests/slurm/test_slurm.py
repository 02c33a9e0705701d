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
    ("trainer", "cause"), [("pretrain", "time limit"), ("dpo", "time limit"), ("dpo", "preemption")]
)
def test_a_job_finishes_across_a_requeue_with_the_uninterrupted_result(request, tmp_path, trainer, cause):
    settings = request.getfixturevalue(trainer) | {"max_iters": 300, "overwrite": True}
    folder, log = settings["out_dir"], tmp_path / "log"
    wait_for_end(submit(f"{trainer}.sbatch", settings | {"out_dir": tmp_path / "unbroken"}, log), log)

    job = submit(f"{trainer}.sbatch", settings, log)
    wait_until(lambda: n_logged(folder) > 3)
    if cause == "time limit":
        slurm("scancel", "--batch", "--signal=USR1", job)
    else:
        slurm("scontrol", "requeue", job)  # sends TERM, as preemption does
    wait_until(lambda: field(job, "JobState") == ["PENDING"])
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

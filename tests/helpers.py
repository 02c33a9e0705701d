"""Run the scripts as users do, and read what they leave."""

import contextlib
import io
import json
import os
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch

from tests.forking import Forked

ROOT = Path(__file__).resolve().parents[1]
TINY = {"n_layer": 2, "n_head": 2, "n_kv_head": 1, "d_head": 8, "block_size": 48}
DEVICE = os.environ.get("NANOPREF_TEST_DEVICE", "cpu")  # of the files named test_on_device.py
FRAME = 320  # samples, at 8 kHz
VOICE = {"tokenizer": "char", "align": True, "parallel_codebooks": True, "coarse_n_codebooks": 2, "codebook_size": 16}
CONDITIONING = {"allow_artist": 0.4, "allow_cover": 0.5, "infill_augment": 0.4, "dropout_semantic": 0.2}
CONDITIONING |= {"text_dropout": 0.2, "pack": True, "lr_schedule": "wsd", "warmup_ratio": 0.2}
CONDITIONING |= {"early_stopping_patience": 100, "csv_log": True, "tensorboard_log": True}


def arguments(configs, settings):
    return [*map(str, configs), *(f"--{name}={value}" for name, value in settings.items())]


def _quick(script, settings):
    """A report takes longer than most tests' runs."""
    return {"report": False} | settings if str(script).startswith("train_") else settings


def _call(script, configs, settings):
    settings = _quick(script, settings)
    out, err, status = io.StringIO(), io.StringIO(), 0
    path = str(ROOT / script)
    with (
        mock.patch.object(sys, "argv", [path, *arguments(configs, settings)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


def run(script, *configs, **settings):
    """Run a script in this process, which saves importing torch again. Return its output."""
    status, out, err = _call(script, configs, settings)
    assert status == 0, out + err
    return out


def refused(script, *configs, **settings):
    """The message with which a script exits 2."""
    status, out, err = _call(script, configs, settings)
    assert status == 2, out + err
    assert "Traceback" not in err
    return err


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(script, *configs, ranks=None, **settings):
    torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", f"--master_port={free_port()}"]
    return [
        sys.executable,
        *(torchrun if ranks else []),
        str(ROOT / script),
        *arguments(configs, _quick(script, settings)),
    ]


def spawn(script, *configs, env=None, fresh=False, **settings):
    """A `fresh` process is started as a user would start it, under torchrun if `ranks` is given. Others are forked."""
    line, environment = command(script, *configs, **settings), os.environ | (env or {})
    if fresh or settings.get("ranks"):
        return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)
    return Forked(line[1:], environment)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def launch(script, *configs, ranks=None, fresh=False, **settings):
    """Run a script in real processes, and return what they print."""
    if fresh or not ranks:
        return finish(spawn(script, *configs, ranks=ranks, fresh=fresh, **settings))
    processes = spawn_ranks(script, [0] * ranks, configs=configs, **settings)
    output = "".join(process.communicate(timeout=240)[0] for process in processes)
    assert [process.returncode for process in processes] == [0] * ranks, output
    return output


def spawn_ranks(script, nodes, size=None, env=None, configs=(), **settings):
    """One process for each entry of `nodes`, with the variables that a launcher sets."""
    shared = {"WORLD_SIZE": str(size or len(nodes)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= env or {}
    return [
        spawn(script, *configs, env=shared | {"RANK": str(rank), "GROUP_RANK": str(node)}, **settings)
        for rank, node in enumerate(nodes)
    ]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.005)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def n_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def metrics(folder):
    """Without the figures that depend on the clock or the machine."""
    timed = ("tokens_per_second", "flops_per_second", "data_wait_share", "peak_memory")
    return [{k: v for k, v in row.items() if not k.startswith(timed)} for row in read_jsonl(folder / "metrics.jsonl")]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def weights(folder):
    return safetensors.torch.load_file(folder / "model" / "model.safetensors")


def model_bytes(folder):
    return (folder / "model" / "model.safetensors").read_bytes()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_run(folder, expected, tolerance=1e-5):
    rows, expected_rows = metrics(folder), metrics(expected)
    assert len(rows) == len(expected_rows)
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row.keys() == expected_row.keys()
        for name in (name for name in row if not name.endswith("perplexity")):  # the loss again, with more noise
            assert row[name] == pytest.approx(expected_row[name], abs=tolerance, rel=tolerance), name
    assert summary(folder)["n_tokens"] == summary(expected)["n_tokens"]
    # Adam turns rounding noise in a gradient near zero into a step of up to the learning rate.
    torch.testing.assert_close(weights(folder), weights(expected), atol=20 * tolerance, rtol=0)


def assert_trains_as_on_the_cpu(script, *configs, figures=("train/loss", "val/loss", "grad_norm"), **settings):
    """Closely in float32, and roughly in bfloat16. Return the folder of the last of these runs."""
    ways = [("cpu", "float32", 0), (DEVICE, "float32", 2e-3), (DEVICE, "bfloat16", 0.1)]
    for number, (device, dtype, tolerance) in enumerate(ways):
        folder = Path(f"run_{number}")
        run(script, *configs, **settings | {"device": device, "dtype": dtype, "out_dir": folder})
        ours, expected = (
            [row[name] for row in metrics(one) for name in figures if name in row] for one in (folder, Path("run_0"))
        )
        assert expected and ours == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    return folder


def assert_samples_as_on_the_cpu(**settings):
    """The same draws in float32. In bfloat16 they soon part, so there only their number is the same."""
    drawn = []
    for number, (device, dtype) in enumerate([("cpu", "float32"), (DEVICE, "float32"), (DEVICE, "bfloat16")]):
        run("sample.py", **settings, device=device, dtype=dtype, out_dir=f"samples_{number}")
        rows = read_jsonl(f"samples_{number}/samples.jsonl")
        drawn.append([[row.get(name) for name in ("text", "ids", "codes")] for row in rows])
    assert any(drawn[0][0]) and drawn[1] == drawn[0] and len(drawn[2]) == len(drawn[0])


def tone(path, pitch, seconds, rate=8000):
    time = np.arange(int(seconds * rate)) / rate
    soundfile.write(path, 0.5 * np.sin(2 * np.pi * pitch * time * (1 + time)), rate)
    return path.name


def random_word(rng):
    return "".join("abcd"[i] for i in np.cumsum(rng.integers(1, 4, rng.integers(3, 7))) % 4)


def letters_wave(word, rng):
    """A language whose letters are tones of uneven length. Also the frame at which each starts, and the last ends."""
    lengths = rng.integers(2, 7, len(word) + 2)
    pitches = np.repeat([0, *(500 * ("abcd".find(letter) + 1) for letter in word), 0], lengths * FRAME)
    wave = 0.5 * np.sin(2 * np.pi * pitches.cumsum() / (25 * FRAME)) * (pitches > 0)
    return (wave + rng.normal(0, 0.003, len(wave))).astype(np.float32), lengths.cumsum()[:-1]

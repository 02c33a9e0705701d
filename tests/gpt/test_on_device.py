"""What `make test-gpu` checks. It needs no network and no data, and in `make test` it runs on the CPU."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from bench.audio_steps import CPU_SIZE, build, random_rows
from tests import plain
from tests.helpers import metrics, read_jsonl, run, summary, weights, write_jsonl
from tests.rows import row_of
from utils.data.batch import pack
from utils.train.ranks import pick_device

DEVICE = os.environ.get("NANOPREF_TEST_DEVICE", "cpu")
SIZES = {"n_layer": 2, "n_kv_head": 2, "n_embd": 64, "d_mlp": 128, "coarse_n_codebooks": 2}
SIZES |= {"text_codebook_size": 99, "semantic_codebook_size": 50, "coarse_codebook_size": 30}
CONFIG = replace(
    CPU_SIZE, **SIZES, t_text=40, t_audio=120, block_size=160, attention_sliding_window_size=50, global_every_n_layers=2
)
WAYS = [("eager", "float32"), ("eager", "bfloat16")] + [("compiled", "bfloat16")] * (DEVICE == "cuda")


@pytest.mark.parametrize(("way", "dtype"), WAYS)
def test_losses_and_gradients_are_the_plain_models(way, dtype):
    device = pick_device(DEVICE)
    model, rows = build(CONFIG, way, device, dtype), random_rows(CONFIG, 4, True, np.random.default_rng(0))
    batch = pack([row_of(CONFIG, row) for row in rows], CONFIG, group_size=2).to(device)
    losses = model(batch)
    losses.sum().backward()

    start = {name: parameter.detach().cpu().requires_grad_() for name, parameter in model.parameters.items()}
    streams = (plain.audio_losses(start, CONFIG, row.prompt.tolist(), row.frames) for row in rows)
    expected = torch.stack([torch.stack([torch.stack(stream).sum() for stream in row]) for row in streams])
    expected.sum().backward()
    tolerance = 1e-4 if dtype == "float32" else 2e-2
    torch.testing.assert_close(losses.float().cpu(), expected, rtol=tolerance / 10, atol=0)
    for name, parameter in model.parameters.items():
        assert (parameter.grad.cpu() - start[name].grad).norm() < tolerance * start[name].grad.norm(), name

    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(batch).sum().backward()
            model(pack([], CONFIG, group_size=2).pinned().to(device)).sum().backward()  # an idle rank's
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_the_scripts_pretrain_tune_resume_and_sample(tmp_path):
    """On codes, so that no audio library is needed."""
    rng = np.random.default_rng(0)
    for i in range(16):
        np.save(f"{i}.npy", np.full((rng.integers(5, 20), 3), i % 4))
    clips = [{"file_name": f"{i}.npy", "text": "abcd"[i % 4]} for i in range(16)]
    pairs = [{"prompt": "abcd"[i % 4], "chosen_audio": f"{i}.npy", "rejected_audio": f"{i + 1}.npy"} for i in range(15)]
    clips, pairs = (
        [row | {"split": "train" if i < 12 else "val"} for i, row in enumerate(rows)] for rows in (clips, pairs)
    )
    sizes = {"semantic_codebook_size": 8, "coarse_codebook_size": 8}
    run("prepare_memmap.py", input=write_jsonl(tmp_path / "clips.jsonl", clips), out_dir="clips", **sizes)
    run("prepare_memmap.py", input=write_jsonl(tmp_path / "pairs.jsonl", pairs), out_dir="pairs", **sizes)

    shared = {"device": DEVICE, "compile": "auto", "batch_size": 8, "log_interval": 1}
    shape = {"n_layer": 2, "n_head": 4, "n_kv_head": 2, "d_head": 16, "block_size": 64, "learning_rate": 0.01}
    output = run("train_pretrain.py", **shared, **shape, data_dir="clips", out_dir="pre", max_iters=40)
    assert "compiler doesn't work" not in output
    assert summary(tmp_path / "pre")["val/loss"] < metrics(tmp_path / "pre")[0]["val/loss"] / 3

    dpo = shared | {"data_dir": "pairs", "preload_checkpoint": "pre", "lr_decay_iters": 8, "learning_rate": 1e-4}
    dpo |= {"loss_type": "sigmoid"}
    run("train_dpo.py", **dpo, out_dir="unbroken", max_iters=8)
    run("train_dpo.py", **dpo, out_dir="dpo", max_iters=3)
    assert "resuming from step 3" in run("train_dpo.py", **dpo, out_dir="dpo", max_iters=8)
    rows = metrics(tmp_path / "dpo")
    assert rows[0]["train/loss"] == pytest.approx(np.log(2), abs=0.03) and rows[-1]["val/loss"] < rows[0]["val/loss"]
    noise = 0 if DEVICE == "cpu" else 2e-3  # a GPU's sums don't repeat to the bit
    torch.testing.assert_close(weights(tmp_path / "dpo"), weights(tmp_path / "unbroken"), atol=noise, rtol=0)

    run("sample.py", checkpoint="dpo", prompt="c", temperature=0, max_new_tokens=4, device=DEVICE, out_dir="samples")
    assert read_jsonl(tmp_path / "samples" / "samples.jsonl")[0]["codes"] == [[2, 2, 2]] * 4

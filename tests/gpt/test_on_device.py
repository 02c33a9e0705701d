"""What `make test-gpu` checks of GPTs and codecs. In `make test`, it runs on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bench.audio_steps import CPU_SIZE, build, random_rows
from tests import plain
from tests.audio.networks import tiny_codec
from tests.helpers import (
    DEVICE,
    TINY,
    assert_samples_as_on_the_cpu,
    assert_trains_as_on_the_cpu,
    metrics,
    read_jsonl,
    run,
    summary,
    weights,
    write_jsonl,
)
from tests.layouts.test_csm import csm  # noqa: F401
from tests.layouts.test_flattened import orpheus  # noqa: F401
from tests.rows import row_of
from utils.audio.neural_codecs import NeuralCodec
from utils.data.batch import pack
from utils.train import hardware
from utils.train.ranks import pick_device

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


@pytest.mark.parametrize(
    "options",
    [{"optimizer": "muon"}, {"depth_n_layer": 1}, {"attention_sliding_window_size": 5}, {"grad_checkpointing": True}],
    ids=str,
)
def test_pretraining(pretrain, options):
    folder = assert_trains_as_on_the_cpu("train_pretrain.py", **pretrain | options)
    assert_samples_as_on_the_cpu(checkpoint=folder, prompt="cat", num_samples=5, batch_size=3, guidance_scale=1.5)


@pytest.mark.parametrize("options", [{}, {"lora_r": 2}], ids=str)
def test_dpo_and_its_report(dpo, options):
    folder = assert_trains_as_on_the_cpu("train_dpo.py", **dpo | options, loss_type="sigmoid", report=True)
    assert (folder / "report.html").exists()
    assert_samples_as_on_the_cpu(checkpoint=folder, prompt="the", num_samples=3, top_p=0.9, repetition_penalty=1.2)


@pytest.mark.parametrize("options", [{"kl_beta": 0.1}, {"objective": "ipo", "lora_r": 2}], ids=str)
def test_grpo(text, tmp_path, options):
    (tmp_path / "judge.py").write_text("def low(sample): return -sum(sample['ids']) / 1000")
    settings = {"preload_checkpoint": text / "run", "prompts": text / "pairs.jsonl", "reward": "judge.py:low"}
    settings |= {"max_iters": 3, "batch_size": 16, "num_samples": 4, "max_new_tokens": 8, "log_interval": 1}
    assert_trains_as_on_the_cpu("train_grpo.py", **settings | options, figures=["train/entropy"])
    rewards = [[row["train/reward"] for row in metrics(tmp_path / f"run_{i}")[:3]] for i in (0, 1)]
    assert rewards[1] == pytest.approx(rewards[0])


def test_an_aligned_voice(voice):
    places = {"data_dir": voice / "data", "preload_checkpoint": voice / "run"}
    assert_trains_as_on_the_cpu("train_pretrain.py", **places, max_iters=2, dropout=0.0, learning_rate=1e-4)
    assert_samples_as_on_the_cpu(checkpoint=voice / "run", prompt="abca", num_samples=3)


def test_csm(csm):  # noqa: F811
    assert_trains_as_on_the_cpu("train_pretrain.py", data_dir=csm / "data", preload_checkpoint=csm / "csm", max_iters=2)
    assert_samples_as_on_the_cpu(checkpoint=csm / "csm", prompt="Hi", num_samples=2, max_new_tokens=4)


def test_a_flattened_model(orpheus):  # noqa: F811
    assert_samples_as_on_the_cpu(checkpoint=orpheus / "run", prompt="a", temperature=0, max_new_tokens=20)


def test_a_depth_decoder_takes_more_frames_than_a_kernel_takes_sequences():
    depth = {"n_layer": 1, "n_head": 1, "n_kv_head": 1, "d_head": 8, "n_embd": 8, "d_mlp": 8}
    config = replace(CONFIG, **TINY | {"block_size": 160, "n_embd": 8, "d_mlp": 8}, depth_decoder=depth)
    config = replace(config, semantic_shift_factor=0, coarse_shift_factor=0, attention_sliding_window_size=None)
    (row,) = random_rows(config, 1, False, np.random.default_rng(0))
    for dtype in ("float32", "bfloat16") if DEVICE == "cuda" else ("float32",):
        model = build(config, "eager", pick_device(DEVICE), dtype)
        batch = pack([row_of(config, row)] * (70_000 // len(row.frames)), config).to(model.ranks.device)
        losses = model(batch)
        losses.sum().backward()
        torch.testing.assert_close(losses[-1], losses[0], rtol=1e-3, atol=0)


@pytest.mark.parametrize("family", ["Mimi", "Encodec", "Dac"])
def test_a_codec_gives_the_cpus_codes_and_sound_also_where_training_has_set_tf32(family, tmp_path):
    tiny_codec(family, tmp_path / "codec")
    codec = NeuralCodec.fetch(str(tmp_path / "codec"), {"model_type": family.lower()}, 2)
    wave = np.random.default_rng(0).normal(0, 0.3, 120_000).astype(np.float32)
    codes = codec.encode(wave)
    sound = codec.decode(codes)
    codec.move_to(pick_device(DEVICE))
    hardware.tune(codec.device, "bfloat16")
    assert np.array_equal(codec.encode(wave), codes)
    np.testing.assert_allclose(codec.decode(codes), sound, atol=1e-4 * np.abs(sound).max())

import json
import math
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from tests import plain
from tests.helpers import (
    ROOT,
    TINY,
    assert_same_run,
    launch,
    metrics,
    model_bytes,
    read_jsonl,
    refused,
    run,
    snapshot,
    summary,
    weights,
)
from utils.data.folder import open_data
from utils.errors import UserError
from utils.gpt.storage import open_model
from utils.train.checkpoints import Progress, load_newest, write_checkpoint
from utils.train.hardware import peak_flops
from utils.train.order import BatchSampler, Order
from utils.train.ranks import Ranks


def test_the_run_folder_has_what_the_design_lists(pretrain):
    output = run("train_pretrain.py", **pretrain | {"max_iters": None, "epochs": 2, "debug_gradients": True})
    folder = pretrain["out_dir"]
    rows = read_jsonl(folder / "metrics.jsonl")
    assert [row["iter"] for row in rows] == list(range(2 * math.ceil(29 / 4) + 1))
    assert rows[0].keys() >= {"train/loss", "val/loss_coarse_1", "lr", "tokens_per_second", "peak_memory_gb"}
    assert "mfu" not in rows[0] and " left" in output
    by_layer = [value for name, value in rows[0].items() if name.startswith("grad_norm/")]
    assert "grad_norm/layers.1" in rows[0] and math.hypot(*by_layer) == pytest.approx(rows[0]["grad_norm"], rel=1e-5)
    lengths = open_data(pretrain["data_dir"], "").splits["train"].index["length"]
    assert summary(folder)["status"] == "complete"
    assert summary(folder)["n_tokens"] == 2 * 3 * (lengths + 1).sum()  # epochs x streams x (frames + end)
    assert summary(folder)["n_params"] == sum(weight.numel() for weight in weights(folder).values())
    assert json.loads((folder / "environment.json").read_text())["torch"] == torch.__version__
    for name in ("model", "best"):
        assert set(os.listdir(folder / name)) >= {"model.safetensors", "config.json", "tokenizer.json", "codec.json"}


def test_validation_loss_is_the_plain_models_and_eval_only_changes_nothing(audio, pretrain, tmp_path):
    config, split = open_model(audio / "run" / "model").config, open_data(audio / "clips", "").splits["val"]
    rows = [
        plain.audio_losses(weights(audio / "run"), config, split[i].prompt.tolist(), split[i].frames) for i in range(8)
    ]
    by_stream = [np.mean([loss for row in rows for loss in row[s]]) for s in range(3)]
    run("train_pretrain.py", **pretrain, preload_checkpoint=audio / "run", eval_only=True)
    (logged,) = metrics(pretrain["out_dir"])
    assert logged["val/loss_coarse_0"] == pytest.approx(by_stream[1], abs=1e-5)
    assert logged["val/loss"] == pytest.approx(np.dot(by_stream, [4, 1, 0.5]) / 5.5, abs=1e-5)
    assert not (pretrain["out_dir"] / "model").exists()

    run("train_pretrain.py", **pretrain)
    before = snapshot(pretrain["out_dir"])
    printed = json.loads(run("train_pretrain.py", **pretrain, eval_only=True).splitlines()[-1])
    assert printed == metrics(pretrain["out_dir"])[-1]
    assert snapshot(pretrain["out_dir"]) == before


def test_8_uneven_rows_give_the_plain_models_weighted_gradient_however_they_are_split(audio, pretrain, tmp_path):
    config, split = open_model(audio / "run" / "model").config, open_data(audio / "clips", "").splits["val"]
    start = {name: weight.clone().requires_grad_() for name, weight in weights(audio / "run").items()}
    rows = [plain.audio_losses(start, config, split[i].prompt.tolist(), split[i].frames) for i in range(8)]
    by_stream = [torch.stack([loss for row in rows for loss in row[s]]).mean() for s in range(3)]
    ((4 * by_stream[0] + by_stream[1] + 0.5 * by_stream[2]) / 5.5).backward()
    expected = torch.nn.utils.get_total_norm([weight.grad for weight in start.values()]).item()
    pretrain |= {"preload_checkpoint": audio / "run", "dropout": 0, "debug_val_only": True, "max_iters": 1}
    for batch_size in (8, 2):
        splitting = {"batch_size": batch_size, "gradient_accumulation_steps": 8 // batch_size}
        run("train_pretrain.py", **pretrain | splitting | {"out_dir": tmp_path / str(batch_size)})
        assert metrics(tmp_path / str(batch_size))[0]["grad_norm"] == pytest.approx(expected, rel=1e-4)


def test_eval_only_needs_a_model_and_never_clears_a_crashed_run(pretrain):
    assert "finds no run" in refused("train_pretrain.py", **pretrain, eval_only=True)
    run("train_pretrain.py", **pretrain)
    for name in ("model", "checkpoints"):
        shutil.rmtree(pretrain["out_dir"] / name)
    before = snapshot(pretrain["out_dir"])
    assert "--preload_checkpoint" in refused("train_pretrain.py", **pretrain, eval_only=True)
    assert "seed was" in refused("train_pretrain.py", **pretrain, seed=1)
    assert snapshot(pretrain["out_dir"]) == before
    run("train_pretrain.py", **pretrain)


def test_the_schedule_warms_up_then_follows_a_cosine(pretrain):
    run(
        "train_pretrain.py",
        **pretrain | {"max_iters": 9},
        warmup_iters=3,
        lr_decay_iters=7,
        learning_rate=0.01,
        min_lr=0.002,
    )
    expected = [0.0025, 0.005, 0.0075, 0.01, 0.0088284, 0.006, 0.0031716, 0.002, 0.002]
    assert [row["lr"] for row in metrics(pretrain["out_dir"])[:-1]] == pytest.approx(expected, abs=1e-7)


def test_best_is_the_model_with_the_lowest_validation_loss(pretrain, tmp_path):
    (tmp_path / "t.txt").write_text("ab" * 450 + "a" * 100)  # the end, held out, breaks the pattern
    run("prepare_memmap.py", input=tmp_path / "t.txt", out_dir=tmp_path / "d")
    pretrain |= {"data_dir": tmp_path / "d"}
    run("train_pretrain.py", **pretrain | {"max_iters": 100, "eval_interval": 4, "learning_rate": 0.01, "min_lr": 0.01})
    losses = [row["val/loss"] for row in metrics(pretrain["out_dir"]) if "val/loss" in row]
    assert min(losses) < losses[-1] - 0.1
    best = {"preload_checkpoint": pretrain["out_dir"] / "best", "out_dir": tmp_path / "again", "eval_only": True}
    run("train_pretrain.py", **pretrain | best)
    assert metrics(tmp_path / "again")[0]["val/loss"] == pytest.approx(min(losses))


def test_each_row_is_dealt_once_in_an_epoch_however_the_batch_is_split():
    order = Order(n_examples=29, per_step=12, steps_per_epoch=3, seed=1)
    for size, n_micro_steps in ((1, 1), (3, 2), (4, 3)):
        deals = [BatchSampler(rank, size, 12 // size // n_micro_steps) for rank in range(size)]
        hands = [
            sampler.micro_batches(rows, rows % 7, n_micro_steps)
            for _, rows in map(order.examples, (3, 4, 5))
            for sampler in deals
        ]
        assert all(len(hand) == n_micro_steps and max(map(len, hand)) <= deals[0].per_batch for hand in hands)
        assert sorted(np.concatenate([batch for hand in hands for batch in hand])) == list(range(29))


@pytest.mark.parametrize("shuffle_data", [True, False])
def test_each_epoch_has_a_new_order_unless_shuffling_is_off(pretrain, shuffle_data):
    pretrain |= {"batch_size": 10, "learning_rate": 0}  # the model stays, so the losses tell which rows were read
    run("train_pretrain.py", **pretrain, shuffle_data=shuffle_data)
    losses = [row["train/loss"] for row in metrics(pretrain["out_dir"])[:6]]
    assert (losses[:3] != losses[3:]) == shuffle_data


def test_20_steps_equal_7_plus_13_across_an_epochs_end(pretrain, tmp_path):
    pretrain |= {
        "batch_size": 2,
        "gradient_accumulation_steps": 3,
        "dropout": 0.2,
        "lr_decay_iters": 20,
        "max_iters": 20,
    }
    run("train_pretrain.py", **pretrain | {"out_dir": tmp_path / "unbroken"})
    run("train_pretrain.py", **pretrain | {"max_iters": 7})
    assert "resuming from step 7" in run(
        "train_pretrain.py", **pretrain | {"lr_decay_iters": None}
    )  # the saved schedule
    assert metrics(pretrain["out_dir"]) == metrics(tmp_path / "unbroken")
    assert model_bytes(pretrain["out_dir"]) == model_bytes(tmp_path / "unbroken")


def test_a_finished_run_is_left_alone_and_changed_settings_are_refused_by_name(pretrain, audio):
    run("train_pretrain.py", **pretrain)
    before = snapshot(pretrain["out_dir"])
    same_batch = {"batch_size": 2, "gradient_accumulation_steps": 2, "log_interval": 5}
    assert "is complete" in run("train_pretrain.py", **pretrain | same_batch)
    changes = {"learning_rate": 1, "batch_size": 3, "seed": 1, "n_layer": 1, "max_iters": 2, "lr_decay_iters": 3}
    for name, value in (changes | {"data_dir": audio / "pairs", "resume": False}).items():
        message = refused("train_pretrain.py", **pretrain | {name: value})
        assert name in message and "new out_dir" in message and "--overwrite=True" in message
    assert "multiple of" in refused("train_pretrain.py", **pretrain | {"n_kv_head": 3, "overwrite": True})
    assert snapshot(pretrain["out_dir"]) == before
    (pretrain["out_dir"] / "notes.txt").write_text("mine")
    run("train_pretrain.py", **pretrain | {"max_iters": 2, "overwrite": True})
    assert len(metrics(pretrain["out_dir"])) == 3
    assert os.listdir(pretrain["out_dir"] / "checkpoints") == ["iter_00000002"]
    assert (pretrain["out_dir"] / "notes.txt").exists()


def test_a_folder_that_is_not_ours_is_never_overwritten(pretrain, audio):
    (pretrain["out_dir"] / "model").mkdir(parents=True)
    assert "is in the way" in refused("train_pretrain.py", **pretrain, overwrite=True)
    own_start = {"out_dir": audio / "run", "preload_checkpoint": audio / "run", "overwrite": True}
    assert "starts from" in refused("train_pretrain.py", **pretrain | own_start)


def test_preload_optimizer_continues_the_earlier_run(audio, pretrain, tmp_path):
    whole_set = {"batch_size": 29, "min_lr": 1e-3, "shuffle_data": False}  # so that every step is alike
    run("train_pretrain.py", **pretrain | whole_set | {"out_dir": tmp_path / "unbroken"})
    run("train_pretrain.py", **pretrain | whole_set | {"out_dir": tmp_path / "first", "max_iters": 3})
    for keeps in (True, False):
        second = {
            "preload_checkpoint": tmp_path / "first",
            "preload_optimizer": keeps,
            "max_iters": 3,
            "overwrite": True,
        }
        run("train_pretrain.py", **pretrain | whole_set | second)
        assert (model_bytes(pretrain["out_dir"]) == model_bytes(tmp_path / "unbroken")) == keeps


def test_a_missing_key_is_an_error_unless_preload_strict_is_off(audio, pretrain, tmp_path):
    model, tensors = shutil.copytree(audio / "run" / "model", tmp_path / "m"), weights(audio / "run")
    tensors["stray"] = tensors.pop("norm.weight")
    safetensors.torch.save_file(tensors, model / "model.safetensors")
    assert "norm.weight, stray" in refused("train_pretrain.py", **pretrain, preload_checkpoint=model)
    output = run(
        "train_pretrain.py", **pretrain | {"n_layer": 3, "max_iters": 0}, preload_checkpoint=model, preload_strict=False
    )
    assert "skipped from the preloaded model: stray" in output and "layers.2.mlp.up_proj.weight" in output
    assert torch.equal(weights(pretrain["out_dir"])["heads.coarse_0.weight"], tensors["heads.coarse_0.weight"])
    os.truncate(model / "model.safetensors", 5000)
    assert "damaged" in refused("train_pretrain.py", **pretrain, preload_checkpoint=model)


def test_a_key_that_a_checkpoint_lacks_is_an_error(tmp_path):
    ranks = Ranks(torch.device("cpu"))
    write_checkpoint(tmp_path, {"model": {"kept": torch.ones(2)}}, Progress(), permanent=False, ranks=ranks)
    with pytest.raises(UserError, match=r"doesn't fit this model.*model\.absent"):
        load_newest(tmp_path, [0], {"model": {"kept": torch.zeros(2), "absent": torch.zeros(2)}}, ranks, set_aside=True)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"dtype": "bfloat16"}, 0.05), ({"dtype": "float16"}, 0.005), ({"grad_checkpointing": True}, 0)],
)
def test_precision_and_recomputation_keep_the_run(pretrain, tmp_path, settings, tolerance):
    run("train_pretrain.py", **pretrain | {"out_dir": tmp_path / "plain"}, dropout=0.1)
    run("train_pretrain.py", **pretrain | settings, dropout=0.1)
    assert_same_run(pretrain["out_dir"], tmp_path / "plain", tolerance)


@pytest.mark.parametrize("script", ["pretrain", "dpo"])
def test_full_size_configs_pass_a_dry_run_with_no_files(script, tmp_path):
    output = run(f"train_{script}.py", f"config/{script}_music.py", dry_run=True)
    blocks = 24 * (2 * 1024 * (1024 + 256) + 3 * 1024 * 2752 + 2 * 1024) + 1024
    assert f"{blocks + 1024 * (60_032 + 2 * (4032 + 12 * 2112)):,} parameters" in output
    positions = 8 * 4288 if script == "pretrain" else 4 * (2 * 4288 - 1153)
    assert f"tokens ({positions}, 14)" in output and "steps" in output and "memory estimate" in output
    assert not os.listdir(tmp_path)


def test_every_shipped_config_holds_only_known_settings():
    scripts = {kind: f"train_{kind}.py" for kind in ("dpo", "grpo", "vlm", "decision")} | {"evaluate": "evaluate.py"}
    scripts |= {"prepare": "prepare_memmap.py", "voice": "make_voice.py", "compare": "compare.py"}
    for path in ROOT.glob("config/*.py"):
        script = scripts.get(path.name.split("_")[0], "train_pretrain.py")
        assert "--nothing: unknown" in refused(script, path, nothing="x"), path  # flags are read last


def test_debugging_data_replaces_the_training_rows(pretrain, dpo, tmp_path):
    run("train_pretrain.py", **pretrain | {"batch_size": 8, "debug_val_only": True})
    first = metrics(pretrain["out_dir"])[0]
    assert first["train/loss"] == pytest.approx(first["val/loss"])
    nowhere = {"data_dir": tmp_path / "none", "out_dir": tmp_path / "dummy", "dummy_data": True}
    run("train_pretrain.py", **pretrain | nowhere, text_codebook_size=100)
    assert summary(tmp_path / "dummy")["n_tokens"] == 6 * 4 * TINY["block_size"]
    run("train_dpo.py", **dpo | {"dummy_data": True, "cache_dir": None})
    assert metrics(dpo["out_dir"])[0]["train/loss"] == pytest.approx(0.01)


def test_an_unknown_accelerator_has_no_mfu():
    assert peak_flops("NVIDIA H100 80GB HBM3", "bfloat16") == 989e12
    assert peak_flops("NVIDIA A100-SXM4-80GB", "bfloat16") == 312e12
    assert [peak_flops(name, "bfloat16") for name in ("NVIDIA RTX A1000", "Acme X", "cpu (x86_64)")] == [None] * 3


def wandb_records(path):
    """The client's offline file is a LevelDB log after 7 bytes: blocks of 32 KiB, of checksum, length, kind, data."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = path.read_bytes(), 7, b""
    while at < len(content):
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32_768 if -at % 32_768 < 7 else 0
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(record)
            record = b""


def test_wandb_gets_every_row_and_a_resumed_run_keeps_its_id(dpo):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for max_iters in (2, 4):
        launch(
            "train_dpo.py", env=env, fresh=True, **dpo | {"max_iters": max_iters}, wandb_log=True, wandb_run_name="007"
        )
    runs, losses = set(), {}
    for path in sorted(dpo["out_dir"].glob("wandb/offline-run-*/*.wandb")):
        for record in wandb_records(path):
            if record.HasField("run"):
                runs.add((record.run.run_id, record.run.display_name))
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            losses |= {row["iter"]: row["train/loss"]} if "train/loss" in row else {}
    assert [name for _, name in runs] == ["007"]
    assert losses == {row["iter"]: row["train/loss"] for row in metrics(dpo["out_dir"])[:-1]}


@pytest.mark.parametrize(
    ("has_bfloat16", "dtype", "advice"),
    [
        (True, "auto", "--dtype=bfloat16"),
        (True, "float32", None),
        (False, "auto", None),
        (False, "bfloat16", "=float32"),
    ],
)
def test_start_up_says_when_another_precision_would_be_faster(monkeypatch, pretrain, has_bfloat16, dtype, advice):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    output = run("train_pretrain.py", **pretrain, dtype=dtype, device="cpu", dry_run=True)
    assert advice in output if advice else "this CPU" not in output
    assert f"{'bfloat16' if dtype == 'bfloat16' else 'float32'} on cpu" in output

"""The same global batch gives the same run, in real processes."""

import json

import pytest

from tests.helpers import (
    CONDITIONING,
    TINY,
    assert_same_run,
    finish,
    launch,
    metrics,
    model_bytes,
    n_logged,
    refused,
    run,
    spawn_ranks,
    summary,
    wait_until,
    write_jsonl,
)
from utils.data.folder import open_data
from utils.data.stand_ins import stage_share

LAYOUTS = {
    "accumulation": {"gradient_accumulation_steps": 4},
    "ddp2": {"ranks": 2, "fresh": True, "gradient_accumulation_steps": 2},
    "ddp3": {"ranks": 3},
    "fsdp2": {"ranks": 2, "fsdp": True, "gradient_accumulation_steps": 3, "grad_checkpointing": True},
    "hybrid": {"ranks": 4, "fsdp": True, "sharding_strategy": "hybrid_shard", "shard_group_size": 2},
}


@pytest.fixture(params=["train_pretrain.py", "train_dpo.py"])
def job(request, audio, text):
    """The last step of an epoch is short, and in DPO some pairs are clipped."""
    common = {"max_iters": 8, "lr_decay_iters": 8, "log_interval": 1, "eval_interval": 3, "learning_rate": 1e-3}
    if request.param == "train_pretrain.py":
        return request.param, common | TINY | {"data_dir": audio / "clips"}, 12
    objective = {"sft_loss_scale": 0.1, "loss_clip_threshold": 5.3}
    return request.param, common | objective | {"data_dir": text / "pairs", "preload_checkpoint": text / "run"}, 24


def train(job, folder, **layout):
    script, settings, global_batch = job
    batch_size = global_batch // layout.get("ranks", 1) // layout.get("gradient_accumulation_steps", 1)
    cache = {"cache_dir": folder / "cache"} if "dpo" in script else {}
    return (launch if "ranks" in layout else run)(
        script, **settings | cache | layout, batch_size=batch_size, out_dir=folder
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_metrics_and_weights(job, tmp_path, layout):
    train(job, tmp_path / "one")
    train(job, tmp_path / "split", **LAYOUTS[layout])
    assert_same_run(tmp_path / "split", tmp_path / "one")


def test_a_ddp_rank_with_nothing_to_score_leaves_the_step_as_it_is(dpo, tmp_path):
    run("train_dpo.py", **dpo | {"batch_size": 44, "out_dir": tmp_path / "one"})
    launch("train_dpo.py", **dpo | {"batch_size": 22}, ranks=2)  # of 23 pairs, the second step has one
    assert_same_run(dpo["out_dir"], tmp_path / "one")
    assert summary(dpo["out_dir"])["n_skipped_steps"] == 0


@pytest.mark.parametrize("layout", ["accumulation", "ddp3", "fsdp2"])
def test_layouts_agree_with_packing_and_every_context(songs, tmp_path, layout):
    settings = TINY | CONDITIONING | {"data_dir": songs / "data", "epochs": 3.5, "log_interval": 1}
    job = ("train_pretrain.py", settings, 12)
    train(job, tmp_path / "one")
    train(job, tmp_path / "split", **LAYOUTS[layout])
    assert_same_run(tmp_path / "split", tmp_path / "one")


def test_layouts_agree_on_cropped_sentences_benchmarks_and_an_early_stop(text, tmp_path):
    tasks = [{"context": "the", "candidates": ["qq", " cat", " dog"], "answer": i % 3} for i in range(5)]
    settings = TINY | {"data_dir": text / "corpus", "epochs": 9, "eval_tasks": write_jsonl(tmp_path / "t.jsonl", tasks)}
    settings |= {"sentence_windows": True, "prefix_crop_probability": 0.5, "pack": True, "eval_iters": 1}
    job = ("train_pretrain.py", settings | {"early_stopping_patience": 1, "early_stopping_min_delta": 9}, 6)
    train(job, tmp_path / "one")
    train(job, tmp_path / "split", **LAYOUTS["fsdp2"])
    assert_same_run(tmp_path / "split", tmp_path / "one")
    assert summary(tmp_path / "split")["status"] == "early_stopped"


def test_nodes_pack_their_own_shares_and_read_each_target_once(songs, pretrain, tmp_path):
    pretrain |= {"data_dir": songs / "data", "max_iters": None, "epochs": 2, "batch_size": 1, "block_size": 96}
    run("train_pretrain.py", **pretrain | {"out_dir": tmp_path / "plain"})
    pretrain |= {"allow_artist": True, "allow_cover": True, "pack": True, "local_data_shard_dir": tmp_path / "local"}
    list(map(finish, spawn_ranks("train_pretrain.py", nodes=[0, 1], **pretrain)))
    assert summary(pretrain["out_dir"])["n_tokens"] == summary(tmp_path / "plain")["n_tokens"]


def test_a_run_saved_under_fsdp_goes_on_under_ddp_and_in_one_process(job, tmp_path):
    train(job, tmp_path / "one")
    train(job, tmp_path / "moved", ranks=2, fsdp=True, sharding_strategy="shard_grad_op", max_iters=2)
    assert "resuming from step 2" in train(job, tmp_path / "moved", ranks=3, max_iters=5)
    assert "resuming from step 5" in train(job, tmp_path / "moved")
    assert_same_run(tmp_path / "moved", tmp_path / "one")


def test_resuming_under_ddp_on_three_ranks_is_exact_even_with_dropout(pretrain, tmp_path):
    pretrain |= {"ranks": 3, "dropout": 0.1, "lr_decay_iters": 6, "n_embd": 256}
    launch("train_pretrain.py", **pretrain | {"out_dir": tmp_path / "unbroken"})
    launch("train_pretrain.py", **pretrain | {"max_iters": 3})
    launch("train_pretrain.py", **pretrain)
    assert model_bytes(pretrain["out_dir"]) == model_bytes(tmp_path / "unbroken")


def test_a_run_saved_compiled_under_ddp_goes_on_plain(dpo, tmp_path):
    dpo |= {"max_iters": 5, "lr_decay_iters": 5}
    run("train_dpo.py", **dpo | {"out_dir": tmp_path / "plain"})
    launch("train_dpo.py", **dpo | {"batch_size": 4, "max_iters": 3}, ranks=2, compile=True, grad_checkpointing=True)
    run("train_dpo.py", **dpo)
    assert_same_run(dpo["out_dir"], tmp_path / "plain")


def test_fsdp_in_bfloat16_with_shards_that_do_not_divide_stays_near_float32(dpo, tmp_path):
    dpo |= {"batch_size": 12}
    run("train_dpo.py", **dpo | {"out_dir": tmp_path / "plain"})
    launch("train_dpo.py", **dpo | {"batch_size": 4}, ranks=3, fsdp=True, dtype="bfloat16", grad_checkpointing=True)
    losses, expected = ([row.get("train/loss", 0) for row in metrics(f)] for f in (dpo["out_dir"], tmp_path / "plain"))
    assert losses == pytest.approx(expected, abs=5e-4)


def test_a_rank_that_never_joins_gives_a_timeout_with_rank_size_and_address(pretrain):
    (alone,) = spawn_ranks("train_pretrain.py", nodes=[0], size=2, **pretrain, join_timeout_seconds=2)
    output = finish(alone, status=2)
    assert "rank 0 of 2 timed out" in output and "127.0.0.1:" in output and "Traceback" not in output


def test_a_dead_rank_takes_the_others_down(pretrain):
    first, second = spawn_ranks("train_pretrain.py", nodes=[0, 0], **pretrain | {"max_iters": 100_000})
    wait_until(lambda: n_logged(pretrain["out_dir"]) > 2)
    second.kill()
    output = finish(first, status=1)
    finish(second, status=-9)
    assert "another rank failed" in output and "Traceback" not in output
    assert summary(pretrain["out_dir"])["status"] == "failed"


def test_each_node_trains_on_its_own_share_and_the_cache_still_holds(dpo, text, tmp_path):
    local = tmp_path / "local"
    local.mkdir()
    (local / "mine.txt").write_text("mine")
    dpo |= {"local_data_shard_dir": local, "local_cache_dir": local, "max_iters": None, "epochs": 1, "batch_size": 4}
    dpo |= {"learning_rate": 0}

    def on_two_nodes(**settings):
        return "".join(map(finish, spawn_ranks("train_dpo.py", nodes=[0, 1], **dpo | settings)))

    assert on_two_nodes().count(f"copied {text / 'run' / 'model'}") == 1
    whole = open_data(text / "pairs", "").splits["train"]
    shares = [open_data(path, "").splits for path in sorted(local.glob("data-*"))]
    assert [(len(share["train"]), len(share["val"])) for share in shares] == [(24, 14), (22, 14)]
    rows = [share["train"][i] for share in shares for i in range(len(share["train"]))]
    assert sorted(row.number for row in rows) == list(range(46))
    assert all((row.frames == whole[row.number].frames).all() for row in rows)
    assert all(a.number % 2 == 0 and b.number == a.number + 1 for a, b in zip(rows[::2], rows[1::2], strict=True))
    assert summary(dpo["out_dir"])["n_tokens"] == (whole.spans[:, 1] - whole.spans[:, 0]).sum()
    assert all(abs(row["train/reward_margin"]) < 1e-5 for row in metrics(dpo["out_dir"])[:-1])

    assert on_two_nodes(epochs=2, allow_data_shard_reuse=True).count(f"reusing {local}") == 2
    assert "number of nodes" in refused("train_dpo.py", **dpo | {"batch_size": 8, "epochs": 3})
    assert (local / "mine.txt").read_text() == "mine"


def test_a_staged_corpus_is_shared_out_token_by_token(text, tmp_path):
    data, targets = open_data(text / "corpus", "x"), []
    for node in range(3):
        row = open_data(*stage_share(data, tmp_path, node, 3, reuse=False)).splits["train"][0]
        targets += row.frames[slice(*row.spans[0]), 0].tolist()
    assert targets == data.splits["train"].frames[:, 0].tolist()
    assert json.loads(next(tmp_path.glob("*node0*/manifest.json")).read_text())["rows"] == {"train": 1, "val": 1}

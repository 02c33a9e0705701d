import json
import math
import shutil
import signal

import numpy as np
import pytest
import safetensors.torch

from tests import plain
from tests.helpers import (
    finish,
    launch,
    metrics,
    model_bytes,
    read_jsonl,
    refused,
    run,
    spawn,
    wait_until,
    weights,
    write_jsonl,
)
from utils.data.folder import open_data
from utils.gpt.storage import open_model

NOTING_SCORED_ROWS = """
import runpy
from utils.preference import reference

def load_reference(run, pairs, streams, model, *rest, load=reference.load_reference):
    def noting(batch):
        with open(f"scored_{run.ranks.rank}.txt", "a") as file:
            file.writelines(f"{batch.split}/{number}\\n" for number in batch.numbers)
        return model(batch)

    return load(run, pairs, streams, noting, *rest)

reference.load_reference = load_reference
runpy.run_module("train_dpo", run_name="__main__")
"""


def caches(dpo):
    return sorted(dpo["cache_dir"].glob("reference_*_cached_loss.json"))


def test_the_cache_is_json_with_each_rows_plain_loss_on_a_line(dpo, text):
    run("train_dpo.py", **dpo)
    (path,) = caches(dpo)
    cache, config = json.loads(path.read_text()), open_model(text / "run" / "model").config
    assert cache["format"] == 1
    assert sum('{"text": ' in line for line in path.read_text().splitlines()) == 60
    for name, split in open_data(text / "pairs", "").splits.items():
        assert list(cache[name]) == [str(i) for i in range(len(split))]
        for i in (0, 5, len(split) - 1):
            (losses,) = plain.text_losses(
                weights(text / "run"), config, split[i].frames[:, 0].tolist(), split[i].spans[0, 0]
            )
            assert cache[name][str(i)]["text"] == pytest.approx(np.mean(losses), abs=1e-5)


def test_a_sweep_reuses_the_cache_and_starts_at_margin_zero(dpo, audio, tmp_path):
    dpo |= {"data_dir": audio / "pairs", "preload_checkpoint": audio / "run", "max_iters": 1}
    run("train_dpo.py", **dpo)
    sweep = {"dpo_beta": 1, "loss_type": "sigmoid", "logp_reduction": "sum", "learning_rate": 0.1, "batch_size": 2}
    for name, value in (sweep | {"last_codebook_weight": 0.1, "semantic_codebook_weight": 1, "seed": 1}).items():
        assert "reusing the reference cache" in run("train_dpo.py", **dpo | {name: value, "out_dir": tmp_path / name})
        assert abs(metrics(tmp_path / name)[0]["train/reward_margin"]) < 1e-4
    assert len(caches(dpo)) == 1


@pytest.mark.parametrize("change", ["token", "weight", "row order", "rope_theta", "length limit", "dtype"])
def test_the_cache_is_recomputed_when_what_it_depends_on_changes(dpo, text, tmp_path, change):
    data, model = (
        shutil.copytree(text / "pairs", tmp_path / "d"),
        shutil.copytree(text / "run" / "model", tmp_path / "m"),
    )
    dpo |= {"data_dir": data, "preload_checkpoint": model, "max_iters": 1}
    run("train_dpo.py", **dpo)
    if change == "token":
        first, *others = read_jsonl(text / "pairs.jsonl")
        rows = [first | {"chosen": first["chosen"][:-1] + "#"}, *others]
    elif change == "weight":
        tensors = weights(text / "run")
        tensors["norm.weight"] = tensors["norm.weight"].clone()
        tensors["norm.weight"][0] += 1e-3
        safetensors.torch.save_file(tensors, model / "model.safetensors", {"format": "pt"})
    elif change == "row order":
        rows = read_jsonl(text / "pairs.jsonl")[::-1]
    elif change == "rope_theta":
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"rope_theta": 50.0}))
    else:
        dpo |= {"block_size": 12, "long_rows": "force"} if change == "length limit" else {"dtype": "bfloat16"}
    if change in ("token", "row order"):
        run("prepare_memmap.py", input=write_jsonl(tmp_path / "r.jsonl", rows), out_dir=data, overwrite=True)
    assert "other settings" in refused("train_dpo.py", **dpo)
    assert "scoring the reference" in run("train_dpo.py", **dpo, overwrite=True)
    assert len(caches(dpo)) == 2
    assert metrics(dpo["out_dir"])[0]["train/loss"] == pytest.approx(0.01, abs=1e-3 if change == "dtype" else 1e-5)


def test_the_seed_counts_when_it_fills_a_weight_that_the_preloaded_model_lacks(dpo, text, tmp_path):
    model, tensors = shutil.copytree(text / "run" / "model", tmp_path / "m"), weights(text / "run")
    del tensors["layers.0.mlp.up_proj.weight"]
    safetensors.torch.save_file(tensors, model / "model.safetensors")
    dpo |= {"preload_checkpoint": model, "preload_strict": False, "max_iters": 1}
    for seed in (1, 2):
        assert "scoring the reference" in run("train_dpo.py", **dpo | {"seed": seed, "out_dir": tmp_path / str(seed)})


def test_each_row_is_scored_once_when_neither_batch_nor_ranks_divide_the_rows(dpo, tmp_path):
    (tmp_path / "noting.py").write_text(NOTING_SCORED_ROWS)
    dpo |= {"eval_loss_batch_size": 10, "max_iters": 0, "report": False}
    launch(tmp_path / "noting.py", ranks=2, **dpo)
    first, second = ((tmp_path / f"scored_{rank}.txt").read_text().split() for rank in (0, 1))
    expected = [f"{split}/{number}" for split, n in (("train", 46), ("val", 14)) for number in range(n)]
    assert first and second and sorted(first + second) == sorted(expected)


def test_a_deleted_cache_is_rebuilt_from_the_original_model_on_resume(dpo, tmp_path):
    dpo |= {"max_iters": 14, "lr_decay_iters": 14}
    run("train_dpo.py", **dpo | {"out_dir": tmp_path / "unbroken"})
    original = caches(dpo)[0].read_bytes()
    run("train_dpo.py", **dpo | {"max_iters": 10})
    shutil.rmtree(dpo["cache_dir"])
    run("train_dpo.py", **dpo)
    assert caches(dpo)[0].read_bytes() == original
    assert metrics(dpo["out_dir"]) == metrics(tmp_path / "unbroken")
    assert model_bytes(dpo["out_dir"]) == model_bytes(tmp_path / "unbroken")


def test_the_json_is_the_record_and_a_wrong_one_stops_the_run(dpo, tmp_path):
    run("train_dpo.py", **dpo)
    (path,) = caches(dpo)
    original = path.read_text()
    path.with_suffix(".bin").unlink()
    assert "reusing" in run("train_dpo.py", **dpo | {"out_dir": tmp_path / "a"})
    assert metrics(tmp_path / "a") == metrics(dpo["out_dir"])
    path.write_text(original[: len(original) // 2])
    assert "is damaged" in run("train_dpo.py", **dpo | {"out_dir": tmp_path / "b"})
    assert path.read_text() == original
    cache = json.loads(original)
    path.write_text(json.dumps(cache | {"train": {row: {"text": 1.0} for row in cache["train"]}}))
    assert "doesn't reproduce" in refused("train_dpo.py", **dpo | {"out_dir": tmp_path / "c"})
    assert not (tmp_path / "c" / "model").exists()


@pytest.fixture
def slow_dpo(dpo, text, tmp_path):
    """Enough rows that the reference pass can be caught at work."""
    rows = write_jsonl(tmp_path / "many.jsonl", read_jsonl(text / "pairs.jsonl") * 37)
    run("prepare_memmap.py", input=rows, out_dir=tmp_path / "many")
    return dpo | {"data_dir": tmp_path / "many", "eval_loss_batch_size": 4, "loss_type": "sigmoid"}


def start_scoring(settings):
    process = spawn("train_dpo.py", **settings)
    wait_until(lambda: any(path.stat().st_size for path in settings["cache_dir"].glob(".*.unfinished")))
    return process


def test_a_killed_reference_pass_goes_on_and_gives_the_same_cache(slow_dpo, tmp_path):
    process = start_scoring(slow_dpo)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert not caches(slow_dpo)
    with next(slow_dpo["cache_dir"].glob(".*.unfinished")).open("ab") as partial:
        partial.write(b"torn")
    assert "done before" in run("train_dpo.py", **slow_dpo)  # so the dead run's locks are free
    unbroken = slow_dpo | {"cache_dir": tmp_path / "unbroken", "out_dir": tmp_path / "other"}
    run("train_dpo.py", **unbroken)
    assert json.loads(caches(slow_dpo)[0].read_text()) == json.loads(caches(unbroken)[0].read_text())


def test_one_run_scores_while_another_waits(slow_dpo, tmp_path):
    first = start_scoring(slow_dpo)
    first.send_signal(signal.SIGSTOP)
    try:
        second = spawn("train_dpo.py", **slow_dpo | {"out_dir": tmp_path / "second", "dpo_beta": 1})
        assert any("waiting" in line for line in second.stdout)
    finally:
        first.send_signal(signal.SIGCONT)
    assert "scoring the reference" in finish(first)
    assert "reusing" in finish(second)
    assert metrics(tmp_path / "second")[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)

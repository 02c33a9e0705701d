import argparse
import json
import os
import pickle
import shlex
import shutil
from collections import Counter

import numpy as np
import pytest
import tokenizers

from tests.data.reading import prepare, rows_of
from tests.helpers import TINY, metrics, read_jsonl, refused, run, snapshot, summary, write_jsonl
from tests.rows import bare_layout
from utils.data import shards
from utils.data.batch import RowShape
from utils.data.examples import Rows
from utils.data.folder import open_data
from utils.data.selection import select

SIZES = {"data_coarse_n_codebooks": 3, "semantic_codebook_size": 40, "coarse_codebook_size": 20}
USERS_CONFIG = """
text_vocab_size, text_codebook_size, text_pad_token = 320, 257, 257
semantic_vocab_size, semantic_codebook_size, semantic_n_codebooks, semantic_rate_hz = 64, 40, 1, 25
coarse_vocab_size, coarse_codebook_size, coarse_n_codebooks, coarse_rate_hz = 64, 20, 2, 25
data_coarse_n_codebooks, t_data_memmap, t_memmap = 3, 12, 12
train_filename, train_metas_filename, train_info_filename = "data_tr.bin", "metas_tr.jsonl", "info_tr.json"
val_filename, val_metas_filename, val_info_filename = "data_val.bin", "metas_val.jsonl", "info_val.json"
tokenizer_filename, loss_start_field = "tokenizer_60k.json", "n_context"
semantic_shift_factor, coarse_shift_factor, t_text, t_audio, block_size = 2, 1, 8, 24, 32
n_layer, n_head, n_kv_head, d_head, dropout, bias = 1, 2, 1, 8, 0.0, False
do_ipo, local_shuffle_data, custom_seed_offset, model_as_bfloat16 = False, True, 5, False
attention_type, is_finetune, suppress_compile_warnings, checkpoint_save_old_format = "tao", True, True, False
use_rotary_pos_emb = mask_padding = True
layer_init = use_mmbert = use_vae_input = use_hoot = use_ditto = False
output_paradigm, output_distribution = "gpt", "semantic"
max_iters, warmup_iters, batch_size, data_dir = 2, 0, 4, "shards"
"""


@pytest.fixture
def fixed_width(tmp_path, text):
    """A pair folder with its sides listed apart, and the training rows' codes."""
    folder, rng = tmp_path / "shards", np.random.default_rng(0)
    folder.mkdir()
    shutil.copy(text / "corpus" / "tokenizer.json", folder / "tokenizer_60k.json")
    for suffix, n in (("val", 4), ("tr", 10)):
        clips = [rng.integers([40, 20, 20, 20], size=(12 - i, 4)) for i in range(n)]
        np.array([np.pad(clip, ((0, 12 - len(clip)), (0, 0)), constant_values=40) for clip in clips], "<u2").tofile(
            folder / f"data_{suffix}.bin"
        )
        write_jsonl(folder / f"metas_{suffix}.jsonl", [{"text": f"song {i // 2}", "n_context": 1} for i in range(n)])
        info = {
            name: {"task": "default", "idx_list": list(range(side, n, 2))} for side, name in enumerate(("bad", "good"))
        }
        (folder / f"info_{suffix}.json").write_text(json.dumps(info))
    return folder, clips


def test_fixed_width_shards_are_adopted_in_place_with_just_a_manifest_and_an_index(fixed_width, monkeypatch):
    folder, clips = fixed_width
    before = snapshot(folder)
    monkeypatch.setattr(shards, "_BLOCK", 200)  # several blocks, whose bounds fall inside rows
    for _ in range(2):
        run("prepare_memmap.py", input=folder, pairs=True, loss_start_field="n_context", **SIZES)
    after, data = snapshot(folder), open_data(folder, "")
    assert before.items() <= after.items()
    assert all(path.name.startswith(("manifest", "index", ".")) for path in after.keys() - before.keys())
    assert [row.frames.tolist() for row in rows_of(data)] == [clip.tolist() for clip in clips]
    assert (bytes(rows_of(data)[3].prompt.tolist()), rows_of(data)[3].spans.tolist()) == (b"song 1", [[1, 9]])
    assert list(data.datasets) == ["bad+good"]


def test_prompts_stay_whole_under_a_tokenizer_that_just_fills_16_bits(fixed_width):
    folder, _ = fixed_width
    vocabulary = {str(i): i for i in range(65_535)} | {"song": 65_535}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer_60k.json"))
    run("prepare_memmap.py", input=folder, pairs=True, **SIZES)
    assert rows_of(open_data(folder, ""))[3].prompt.tolist() == [65_535, 1]


def test_given_an_out_dir_nothing_is_written_beside_the_shards(fixed_width, tmp_path):
    folder, clips = fixed_width
    before = snapshot(folder)
    data = prepare(folder, tmp_path / "out", **SIZES)
    run("train_pretrain.py", data_dir=data.path, out_dir="run", coarse_n_codebooks=1, **TINY)
    assert snapshot(folder) == before and sorted(os.listdir(folder)) == sorted(path.name for path in before)
    assert summary(tmp_path / "run")["n_tokens"] == 2 * sum(len(clip) + 1 for clip in clips)
    assert {"val/good/loss_coarse_0", "val/bad/loss"} <= metrics(tmp_path / "run")[0].keys()
    assert "are as they were prepared" in run("prepare_memmap.py", inspect=data.path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"t_data_memmap": 13}, "t_data_memmap"),
        ({"coarse_codebook_size": 10}, "row 0: frame"),
        ({"prompt_field": "x"}, "line 1"),
    ],
)
def test_shards_that_do_not_fit_the_settings_are_refused(fixed_width, settings, message):
    assert message in refused("prepare_memmap.py", input=fixed_width[0], **SIZES | settings)
    assert not (fixed_width[0] / "manifest.json").exists()


def test_a_users_config_with_every_name_runs_unedited(fixed_width, tmp_path):
    (tmp_path / "mine.py").write_text(USERS_CONFIG)
    command = refused("train_dpo.py", "config/dpo_music.py", "mine.py", dry_run=True).splitlines()[-1]
    run(*shlex.split(command)[1:])
    assert run("train_pretrain.py", "config/pretrain_music.py", "mine.py").count("no effect here") == 1
    run("train_dpo.py", "config/dpo_music.py", "mine.py")
    folder = tmp_path / "out" / "music_sigmoid_beta5.0"
    config = json.loads((folder / "config.json").read_text())
    assert (config["seed"], config["shuffle_data"], config["dtype"]) == (1342, True, "float32")
    assert metrics(folder)[0]["train/loss"] == pytest.approx(np.log(2), abs=1e-5)
    mismatches = {"coarse_vocab_size": 128, "text_pad_token": 3, "semantic_rate_hz": 50, "t_data_memmap": 9}
    for name, value in (mismatches | {"val_filename": "x", "use_hoot": True, "output_paradigm": "diffusion"}).items():
        assert f"{name}={value}" in refused("train_dpo.py", "config/dpo_music.py", "mine.py", **{name: value})


def test_changed_metas_ask_for_a_new_adoption_and_a_named_file_must_exist(fixed_width):
    folder = fixed_width[0]
    assert "nope.json isn't in" in refused("prepare_memmap.py", input=folder, train_info_filename="nope.json", **SIZES)
    run("prepare_memmap.py", input=folder, **SIZES)
    write_jsonl(folder / "metas_tr.jsonl", [{"text": "other"}] * 10)
    assert "metas_tr.jsonl has changed" in refused("train_pretrain.py", data_dir=folder)


def test_pairs_whose_context_fills_the_row_are_dropped_and_counted(fixed_width, tmp_path):
    folder = fixed_width[0]
    write_jsonl(folder / "metas_val.jsonl", [{"text": "a", "n_context": n} for n in (1, 1, 1, 8)])
    run("prepare_memmap.py", input=folder, pairs=True, loss_start_field="n_context", **SIZES)
    run("train_pretrain.py", data_dir=folder, out_dir="run", **TINY | {"t_audio": 8})
    assert "left out 1 of 2 val pairs" in run(
        "train_dpo.py", data_dir=folder, preload_checkpoint="run", out_dir="dpo", t_audio=8
    )
    assert metrics(tmp_path / "dpo")[0]["val/chosen_loss"] > 3


def test_nanogpts_shards_are_adopted_and_its_pickle_runs_no_code(tmp_path):
    (tmp_path / "nano").mkdir()
    for split, n in (("train", 200), ("val", 50)):
        (np.arange(n) % 3).astype("<u2").tofile(tmp_path / "nano" / f"{split}.bin")
    (tmp_path / "nano" / "meta.pkl").write_bytes(pickle.dumps({"itos": argparse.Namespace()}))
    assert "it would run argparse" in refused("prepare_memmap.py", input="nano")
    (tmp_path / "nano" / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("b\na"))}))
    assert refused("train_pretrain.py", data_dir="nano").endswith("python prepare_memmap.py --input=nano\n")
    run("prepare_memmap.py", input="nano")
    run("train_pretrain.py", data_dir="nano", out_dir="run", **TINY)
    assert summary(tmp_path / "run")["n_tokens"] == 200
    assert "[[b\\nab\\na" in run("prepare_memmap.py", inspect="nano")


@pytest.fixture
def mixed(tmp_path, text):
    rows = read_jsonl(text / "pairs.jsonl")
    sources = (
        f"a={write_jsonl(tmp_path / '1.jsonl', rows[:13] + rows[23:26])},{write_jsonl(tmp_path / 'b.jsonl', rows[13:])}"
    )
    return prepare(sources, tmp_path / "mixed")


def test_weights_scale_how_often_each_data_set_is_drawn(mixed):
    pairs = Rows(mixed.splits["train"], bare_layout(RowShape(text_codebook_size=257, block_size=48)), "pairs")
    mixture = select(pairs, None, [2.0, 0.5], seed=0)
    epochs = [Counter(mixture.batch(range(len(mixture)), epoch).numbers) for epoch in (0, 1)]
    assert all([epoch[row] for row in range(26)] == [2] * 26 and epoch.total() == 52 + 10 for epoch in epochs)
    assert [(epochs[0] + epochs[1])[row] for row in range(26, 46)] == [1] * 20


def test_weights_apply_to_corpora_by_token(tmp_path):
    for name, n in (("a", 95), ("b", 47)):
        (tmp_path / f"{name}.txt").write_text(name * n)
    prepare("a.txt,b.txt", tmp_path / "d", val_fraction=0)
    run("train_pretrain.py", data_dir="d", out_dir="run", weights_multiplier="a:0;b:3", **TINY)
    assert summary(tmp_path / "run")["n_tokens"] == 3 * 48
    assert "Choose from a, b" in refused("train_pretrain.py", data_dir="d", weights_multiplier="c:1")


def test_a_filter_equals_preparing_just_those_rows_and_reuses_the_cache(mixed, dpo, text, tmp_path):
    dpo |= {"data_dir": mixed.path}
    run("train_dpo.py", **dpo)
    first = metrics(dpo["out_dir"])[-1]
    assert first["val/loss"] == pytest.approx((3 * first["val/a/loss"] + 7 * first["val/b/loss"]) / 10, abs=1e-6)
    kept, path = [2, 5, 6, 14, 20], tmp_path / "kept.json"
    path.write_text(json.dumps({"train": [2 * pair + side for pair in kept for side in (1, 0)]}))
    output = run("train_dpo.py", **dpo | {"out_dir": tmp_path / "filtered"}, filtered_indices_path=path)
    assert all(line in output for line in ("reusing", "data set a: 6 of 26", "data set b: 4 of 20", "task default: 10"))
    few = prepare(
        write_jsonl(tmp_path / "few.jsonl", [read_jsonl(text / "pairs.jsonl")[i] for i in kept]), tmp_path / "few"
    )
    run("train_dpo.py", **dpo | {"out_dir": tmp_path / "direct", "data_dir": few.path})
    losses = [[row["train/loss"] for row in metrics(tmp_path / name)[:3]] for name in ("filtered", "direct")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)
    for rows, message in (
        ([2, 3, 4], "half a pair"),
        ([46, 47], "rows 0 to 45"),
        ([0, 1], "filtered_indices_path changed"),
    ):
        path.write_text(json.dumps({"train": rows}))
        assert message in refused("train_dpo.py", **dpo, filtered_indices_path=path)

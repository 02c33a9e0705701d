"""A row is whole, or cut so that what is left stays true, or left out and counted."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

import nanopref
from tests.helpers import metrics, read_jsonl, refused, run, summary, tone, write_jsonl
from tests.peers import save_tiny
from utils.layouts.delay import Delay

SMALL = {"n_layer": 1, "n_head": 1, "d_head": 8, "log_interval": 1}
CODEC = {"coarse_n_codebooks": 1, "codebook_size": 8, "val_fraction": 0}


def settings(folder):
    return json.loads(Path(folder, "config.json").read_text())


def prepare(rows, name="data", **more):
    return run("prepare_memmap.py", input=write_jsonl(Path(f"{name}.jsonl"), rows), out_dir=name, **more)


def n_frames(folder):
    return np.fromfile(Path(folder, "index_tr.bin"), "<i8").reshape(-1, 8)[:, 3]


@pytest.fixture
def sentences():
    """Of 14 characters a second, like speech, so a third stream aligns them. The last lasts 20 s, the rest up to 2."""
    seconds = [*np.linspace(0.5, 2, 24), 20]
    rows = [{"file_name": tone(Path(f"{i}.wav"), 90 + i, s), "text": "x" * int(14 * s)} for i, s in enumerate(seconds)]
    prepare([row | {"speaker": "one"} for row in rows], **CODEC)
    return rows


@pytest.mark.parametrize("more", [{}, {"allow_artist": 1.0}], ids=["plain", "with a context"])
def test_the_speech_recipe_trains_on_every_frame_and_every_letter(sentences, more):
    run("train_pretrain.py", "config/pretrain_speech.py", data_dir="data", max_iters=1, **SMALL, **more)
    assert summary(Path("out/speech"))["n_tokens"] == 3 * (n_frames("data") + 1).sum()
    assert settings("out/speech")["t_text"] == 280 and metrics(Path("out/speech"))[0]["train/cut_share"] == 0


def test_a_few_rows_that_do_not_fit_are_counted_and_many_stop_the_run(sentences):
    output = run("train_pretrain.py", data_dir="data", t_text=100, batch_size=32, **SMALL)
    assert "left out 1 of 25 train rows: 1 have a prompt longer than t_text=100" in output
    assert summary(Path("out/pretrain"))["n_tokens"] == 3 * (n_frames("data")[:-1] + 1).sum()
    assert "--t_text=280" in refused("train_pretrain.py", data_dir="data", t_text=20, out_dir="b", **SMALL)
    too_short = {"t_audio": 30, "long_rows": "leave_out", "out_dir": "c"}
    assert "longer than t_audio=30" in refused("train_pretrain.py", data_dir="data", **too_short, **SMALL)


def test_windows_are_drawn_under_a_title_and_never_under_a_transcript(monkeypatch):
    codes = np.arange(250)[:, None]  # 10 s, in which each code is its frame's number
    np.save("title.npy", codes)
    np.save("said.npy", codes)
    rows = [{"file_name": "title.npy", "text": "Fate"}, {"file_name": "said.npy", "text": "word " * 20}]
    prepare(rows, semantic_codebook_size=256, val_fraction=0)
    starts = {0: set(), 1: set()}

    def noting(layout, row, real=Delay._row):
        starts[row.number].add(int(row.frames[0, 0]))
        return real(layout, row)

    monkeypatch.setattr(Delay, "_row", noting)
    run("train_pretrain.py", data_dir="data", t_audio=50, epochs=6, **SMALL)
    assert len(starts[0]) > 3 and starts[1] == {0}


def late_pairs(n_late):
    shared = ["z" * 200 * (i < n_late) for i in range(40)]
    return [{"prompt": f"{i}", "chosen": start + "a", "rejected": start + "b"} for i, start in enumerate(shared)]


def test_a_long_pair_stays_whole_and_none_is_cut_to_equal_sides(text):
    dpo = {"preload_checkpoint": text / "run", "batch_size": 80, "log_interval": 1}  # trained on 48 positions
    prepare(late_pairs(2), "few", val_fraction=0)
    prepare(late_pairs(9), "many", val_fraction=0)
    run("train_dpo.py", data_dir="many", out_dir="whole", **dpo)
    assert metrics(Path("whole"))[0]["train/cut_share"] == 0
    assert "left out 2 of 40 train pairs" in run("train_dpo.py", data_dir="few", block_size=48, **dpo)
    assert "equal sides at block_size=48" in refused(
        "train_dpo.py", data_dir="many", out_dir="cut", block_size=48, **dpo
    )


def test_an_imported_model_keeps_its_context_and_no_row_passes_it(text):
    save_tiny(Path("llama"), text / "corpus", max_position_embeddings=3000, num_hidden_layers=1)
    prepare([{"prompt": "a" * 2500, "completion": "b"}], like="llama", val_fraction=0)
    run("train_pretrain.py", data_dir="data", preload_checkpoint="llama", log_interval=1)
    assert metrics(Path("out/pretrain"))[0]["train/cut_share"] == 0
    run("train_pretrain.py", data_dir="data", preload_checkpoint="llama", block_size=32, out_dir="short")
    assert len(nanopref.load("short").generate("a" * 2500, max_new_tokens=1)[0].prompt_ids) == 2500
    prepare([{"prompt": "a" * 3500, "completion": "b"}], "long", like="llama", val_fraction=0)
    assert "block_size=3000" in refused("train_pretrain.py", data_dir="long", preload_checkpoint="llama", out_dir="b")


def test_a_prompt_longer_than_any_trained_on_is_refused(audio):
    run("train_pretrain.py", data_dir=audio / "clips", max_iters=1, **SMALL)
    assert "t_text=3" in refused("sample.py", prompt="a long sentence")
    pair = {"prompt": "a long sentence", "chosen_audio": str(audio / "0.wav"), "rejected_audio": str(audio / "1.wav")}
    prepare([pair], like="out/pretrain", val_fraction=0)
    assert "t_text=3" in refused("train_dpo.py", data_dir="data", preload_checkpoint="out/pretrain")


def test_grpo_lets_a_sample_be_as_long_as_the_recordings(sentences):
    run("train_pretrain.py", data_dir="data", max_iters=0, **SMALL)
    Path("judge.py").write_text("def score(sample):\n    return 0\n")
    online = {"preload_checkpoint": "out/pretrain", "prompts": "data", "reward": "judge.py:score", "max_iters": 0}
    run("train_grpo.py", **online, val_fraction=0, out_dir="online", memory_check=False)
    assert settings("online")["max_new_tokens"] is None and settings("online/model")["t_audio"] > 500


def test_recordings_whose_texts_cannot_be_theirs_are_refused():
    names = [tone(Path(f"{i}.wav"), 200 + i, 2) for i in range(3)]
    sound = [{"file_name": name, "text": f"sentence number {i} is said"} for i, name in enumerate(names)]
    faults = {
        "has no transcript": sound[2] | {"text": ""},
        "another transcript": sound[2] | {"file_name": f"./{names[1]}"},
    }
    for message, row in faults.items():
        source = write_jsonl(Path("rows.jsonl"), [*sound[:2], row])
        assert message in refused("prepare_memmap.py", input=source, out_dir="data", **CODEC)
        run("prepare_memmap.py", input=source, out_dir="data", skip_bad_rows=True, **CODEC, overwrite=True)
        kept = [meta["file_name"] for meta in read_jsonl(Path("data/metas_tr.jsonl"))]
        assert kept == (names[:2] if row["text"] == "" else names[:1])
    assert "no window" in refused("prepare_memmap.py", input=write_jsonl(source, sound), window_seconds=1)
    Path("lost").mkdir()
    soundfile.write("lost/a.wav", np.ones(800), 8000)
    Path("lost/prompts.txt").write_text("a Hello")
    assert "prompts.txt belongs to none" in refused("prepare_memmap.py", input="lost")


def test_grpo_needs_prompts_and_none_may_be_empty(text):
    Path("judge.py").write_text("def score(sample):\n    return 0\n")
    prepare([{"prompt": f"{i}", "chosen": "a", "rejected": "b"} for i in range(4)], "demo")
    Path("data").mkdir()
    Path("data/demo").mkdir()
    Path("demo").rename("data/demo/pairs")
    online = {"preload_checkpoint": text / "run", "reward": "judge.py:score"}
    assert "--prompts" in refused("train_grpo.py", **online)
    prompts = write_jsonl(Path("prompts.jsonl"), [{"prompt": "a"}, {"prompt": " "}])
    assert "line 2: the prompt is empty" in refused("train_grpo.py", prompts=prompts, **online)


def test_a_run_whose_validation_rows_are_all_too_long_stops():
    rows = [{"prompt": "a" * n, "completion": "b", "split": split} for n, split in ((1, "train"), (99, "val"))]
    prepare(rows)
    assert "1 of 1 val rows" in refused("train_pretrain.py", data_dir="data", block_size=16, long_rows="leave_out")

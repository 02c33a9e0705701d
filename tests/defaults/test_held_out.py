"""Test rows are never trained on and choose no model, and what is held out is unlike what is trained on."""

import json
from pathlib import Path

import pytest

from tests.helpers import TINY, read_jsonl, refused, run, summary, tone, write_jsonl
from utils.audio.recordings import Clip
from utils.gpt.voice import prepared_splits
from utils.prepare.records import Record


def replies(name, n=20, **more):
    return [{"prompt": f"{name} {i}", "completion": "x", "source": name} | more for i in range(n)]


def sources(folder, suffix, field="source"):
    return {meta[field] for meta in read_jsonl(Path(folder, f"metas_{suffix}.jsonl"))}


@pytest.mark.parametrize(
    ("others", "test"),
    [
        (["train"], "test"),
        (["train"], "test.v2"),
        (["train-00000-of-00001-2a1df75c6bce91ab"], "test-00000-of-00001-8c7c51afc6d45980"),
        (["train", "val"], "test"),
        (["rows"], "test"),
        (["a", "b"], "test-00000-of-00001"),
        (["hh"], "hh_test"),
        (["hh_train"], "hh_test"),
        (["first/rows"], "test/rows"),
    ],
)
def test_a_test_file_stays_apart_whatever_its_siblings_are_called(others, test):
    for name in (*others, test):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(Path(f"in/{name}.jsonl"), replies(name))
    run("prepare_memmap.py", input="in", out_dir="data")
    assert sources("data", "tr") | sources("data", "val") == set(others) and sources("data", "val")
    assert sources("data/test", "val") == {test}
    assert "No train rows" in refused("train_pretrain.py", data_dir="data/test")


@pytest.mark.parametrize("names", [("train", "test_prefs"), ("train", "hh_test"), ("train_sft", "test_gen")])
def test_a_name_that_may_be_a_split_or_a_title_is_refused(names):
    inputs = ",".join(str(write_jsonl(Path(f"{name}.jsonl"), replies(name))) for name in names)
    assert f"{names[1]}.jsonl may be a test split" in refused("prepare_memmap.py", input=inputs)


def test_an_input_that_is_named_as_a_split_is_one():
    write_jsonl(Path("a.jsonl"), replies("a") + replies("c")[:2])
    inputs = [
        f"{split}={write_jsonl(Path(f'{name}.jsonl'), replies(name))}" for split, name in (("test", "b"), ("val", "c"))
    ]
    run("prepare_memmap.py", input=",".join(["train=a.jsonl", *inputs]), out_dir="data")
    assert (sources("data", "tr"), sources("data", "val"), sources("data/test", "val")) == ({"a"}, {"c"}, {"b"})


@pytest.mark.parametrize("more", [{}, {"val_fraction": 0.5}])
def test_recordings_that_are_prepared_again_keep_their_test_rows(more):
    rows = [
        {"file_name": tone(Path(f"{i}.wav"), 100 + i, 0.1), "text": f"{i}", "split": "train" if i else "test"}
        for i in range(5)
    ]
    run("prepare_memmap.py", input=write_jsonl(Path("rows.jsonl"), rows), out_dir="data", codebook_size=4)
    run("prepare_memmap.py", input="data", out_dir="again", **more)
    assert sources("again/test", "val", "text") == {"0"}
    assert sources("again", "tr", "text") | sources("again", "val", "text") == set("1234")


def test_stock_answers_do_not_decide_the_split():
    answers = [("yes", "no"), ("true", "false")]
    rows = [{"prompt": f"{i}", "chosen": answers[i % 2][0], "rejected": answers[i % 2][1]} for i in range(100)]
    assert "(10 pairs)" in run("prepare_memmap.py", input=write_jsonl(Path("pairs.jsonl"), rows))


def test_a_title_is_no_split():
    Path("in").mkdir()
    names = {"train_tickets", "driving_test", "web_dev"}
    for name in names:
        write_jsonl(Path(f"in/{name}.jsonl"), replies(name))
    run("prepare_memmap.py", input="in", out_dir="data", val_fraction=0)
    assert sources("data", "tr") == names


def test_a_test_column_stays_apart_with_its_copies_and_can_be_measured():
    rows = [*replies("train", split="train"), *replies("test", 3, split="test"), *replies("test", 1, split="train")]
    run("prepare_memmap.py", input=write_jsonl(Path("rows.jsonl"), rows), out_dir="data")
    assert sources("data", "tr") == sources("data", "val") == {"train"}
    run("train_pretrain.py", data_dir="data", max_iters=1, **TINY)
    assert json.loads(run("evaluate.py", data_dir="data/test"))["data"]["loss"] > 0
    run("prepare_memmap.py", input=write_jsonl(Path("rows.jsonl"), rows[:20]), out_dir="data")
    assert not Path("data/test").exists()


def test_grpo_neither_samples_nor_validates_on_test_prompts(text):
    rows = [{"prompt": f"{i}", "split": "test" if i < 2 else "train"} for i in range(6)]
    Path("judge.py").write_text(
        "def score(sample):\n    print(sample['split'], file=open('seen', 'a'))\n    return 0\n"
    )
    online = {"preload_checkpoint": text / "run", "reward": "judge.py:score", "max_new_tokens": 2}
    output = run("train_grpo.py", prompts=write_jsonl(Path("prompts.jsonl"), rows), **online)
    assert set(Path("seen").read_text().split()) == {"train"} and "3 train, 1 val" in output
    run("train_grpo.py", prompts="prompts.jsonl", val_prompts="prompts.jsonl", out_dir="again", **online)
    assert set(Path("seen").read_text().split()) == {"train"}
    only_test = write_jsonl(Path("other.jsonl"), rows[:2])
    assert "choose no model" in refused("train_grpo.py", prompts="prompts.jsonl", val_prompts=only_test, **online)


def test_a_few_prompts_are_held_out_whole():
    rows = [{"prompt": f"{i % 12}", "chosen": f"a{i}", "rejected": f"b{i}", "source": i % 12} for i in range(60)]
    run("prepare_memmap.py", input=write_jsonl(Path("pairs.jsonl"), rows), out_dir="data")
    assert sources("data", "val") and not sources("data", "val") & sources("data", "tr")


@pytest.mark.parametrize("are_clips", [False, True])
def test_pairs_that_share_a_side_stay_together(are_clips):
    rows = []
    for i in range(120):  # each three have a prompt of their own, and are a chain of four sides
        sides = {"chosen": 4 * (i // 3) + i % 3, "rejected": 4 * (i // 3) + i % 3 + 1}
        if are_clips:
            sides = {f"{name}_audio": tone(Path(f"{n}.wav"), 100 + n, 0.05) for name, n in sides.items()}
        rows.append({"prompt": f"{i}", "source": i // 3} | sides)
    codec = {"codebook_size": 4, "coarse_n_codebooks": 0} if are_clips else {}
    run("prepare_memmap.py", input=write_jsonl(Path("pairs.jsonl"), rows), out_dir="data", **codec)
    assert sources("data", "val") and not sources("data", "val") & sources("data", "tr")


def test_best_is_compared_on_the_same_rows_after_eval_iters_has_changed(text):
    still = {"data_dir": text / "corpus", "batch_size": 1, "eval_interval": 1, "learning_rate": 0, **TINY}
    run("train_pretrain.py", **still, max_iters=1, eval_iters=None, out_dir="all")
    for first, second in ((1, None), (2, None), (None, 1)):
        run("train_pretrain.py", **still, max_iters=1, eval_iters=first, overwrite=True)
        run("train_pretrain.py", **still, max_iters=2, eval_iters=second)
        end = summary(Path("out/pretrain"))
        assert (end["best_val_loss"], end["best_iter"]) == (end["val/loss"], 0)  # as no weight has moved


def test_a_voice_is_not_tuned_on_held_out_sentences_when_its_speakers_files_share_names():
    rows = []
    for speaker in "ab":
        Path(speaker).mkdir()
        for i in range(4):
            tone(Path(speaker, f"{i}.wav"), 200 + 50 * i + ord(speaker), 0.2)
            split = "val" if (speaker, i) == ("b", 0) else "train"
            rows.append({"file_name": f"{speaker}/{i}.wav", "text": f"line {i}", "speaker": speaker, "split": split})
    run("prepare_memmap.py", input=write_jsonl(Path("rows.jsonl"), rows), out_dir="data", codebook_size=4)
    records = [Record("", row["text"], (Clip(Path(row["file_name"])),), row, row["split"]) for row in rows]
    splits = prepared_splits(records, Path("data"))
    assert [record.meta["file_name"] for record in splits["val"]] == ["b/0.wav"]
    assert {record.prompt for record in splits["train"]} == {"line 1", "line 2", "line 3"}

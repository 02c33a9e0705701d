import json
import shutil

import numpy as np
import pytest

from tests.helpers import launch, model_bytes, read_jsonl, refused, run, snapshot
from utils.audio.phrases import Chord, Note, Phrase
from utils.errors import package_folder
from utils.gpt.music import line_measures

QUICK = {
    "n_clips": 40,
    "rounds": 1,
    "prompts_per_round": 6,
    "max_judged": 3,
    "temperatures": 1,
    "prepare": "config/prepare_tunes.py,--codebook_size=16,--workers=1",
    "pretrain": "config/pretrain_tunes.py,--max_iters=20,--n_layer=1,--batch_size=4,--report=False",
    "tune": "config/dpo_tunes.py,--report=False",
}


def test_one_command_goes_from_scores_to_a_page_with_a_reward_of_ones_own_and_goes_on_where_it_stopped(tmp_path):
    (tmp_path / "taste.py").write_text("def loud(sample): return float(sample['audio'].std())")
    book, folder = package_folder("music21", "") / "corpus" / "airdsAirs" / "book1.abc", tmp_path / "music"
    settings = QUICK | {"input": book, "out_dir": folder, "reward": "taste.py:loud"}
    launch("make_music.py", fresh=True, **settings)
    page, tuned = (folder / "report.html").read_text(), model_bytes(folder / "round_1" / "tuned")
    assert page.count("<audio") == page.count("<img") == 3 * 3 and "rendered from scores" in page
    assert not (folder / "rendered").exists()
    trained = [*read_jsonl(folder / "data" / "metas_tr.jsonl"), *read_jsonl(folder / "round_1/samples/pairs.jsonl")]
    seen = {row.get("prompt", row.get("text")).split("\n")[1] for row in trained}
    assert not seen & {row["lyrics"] for row in read_jsonl(folder / "prompts" / "val.jsonl")}

    shutil.rmtree(folder / "round_1" / "tuned")
    again = launch("make_music.py", fresh=True, **settings)
    assert "prepare_memmap.py" not in again and "is complete" in again and "rank.py" not in again
    assert model_bytes(folder / "round_1" / "tuned") == tuned
    assert "have changed" in refused("make_music.py", **settings | {"n_clips": 41})


def test_what_can_make_no_music_is_refused_before_any_work(text, tmp_path):
    assert "holds no scores" in refused("make_music.py", input=text)
    assert "no part in tuning" in refused("make_music.py", reward="melody:swiftf0")
    assert "no reward file" in refused("make_music.py", reward="lost.py:score")
    assert "no SoundFont" in refused("make_music.py", soundfont=text / "corpus.txt")
    assert not (tmp_path / "out").exists()


def test_the_measures_tell_spelt_chords_and_copies_from_tunes():
    def phrase(pitches):
        return Phrase(tuple(Note(i / 16, (i + 1) / 16, p) for i, p in enumerate(pitches)), (Chord.named("C"),))

    scale, spelt = [60, 62, 64, 65, 67, 65, 64, 62] * 2, [60, 64, 67, 64] * 4
    splits = {"train": [phrase(scale)], "held-out tunes": [phrase(scale)]}
    measures = line_measures([phrase(spelt), phrase(spelt), phrase(spelt), phrase(np.add(scale, 12))], splits)
    assert list(measures.values()) == pytest.approx([0.875, 0.25, 0.75, 0.5, 0.25])


def test_runs_are_ranked_by_the_judge_at_their_best_temperatures_on_evaluates_draws(dpo, text, tmp_path):
    (tmp_path / "judge.py").write_text("def low(sample): return -sum(sample['ids']) / len(sample['ids'])")
    for beta in (1, 5):
        run("train_dpo.py", **dpo | {"out_dir": f"sweep/<b>{beta}", "dpo_beta": beta, "learning_rate": 0.02})
    judging = {"prompts": text / "pairs.jsonl", "reward": "judge.py:low", "max_new_tokens": 6, "num_samples": 2}
    run("compare.py", runs=f"sweep/*,{text / 'run'}", temperatures="1,0.3", **judging)
    ranking = json.loads((tmp_path / "out/comparison/comparison.json").read_text())["ranking"]

    def mean(name, temperature):
        figures = json.loads(run("evaluate.py", checkpoint=name, temperature=temperature, **judging))
        return figures["side_by_side"]["mean_reward"]

    expected = {name: max(mean(name, 1), mean(name, 0.3)) for name in ("sweep/<b>1", "sweep/<b>5", str(text / "run"))}
    assert [row["run"] for row in ranking] == sorted(expected, key=expected.get, reverse=True)
    for row in ranking:
        low, high = row["reward"]["interval"]
        assert row["reward"]["value"] == pytest.approx(expected[row["run"]]) and low < expected[row["run"]] < high
    page = (tmp_path / "out/comparison/report.html").read_text()
    assert "sweep/&lt;b&gt;5" in page and "<b>" not in page
    before = snapshot(tmp_path / "out")
    run("compare.py", runs=f"sweep/*,{text / 'run'}", temperatures="1,0.3", **judging)
    assert snapshot(tmp_path / "out") == before
    assert "runs" in refused("compare.py", runs="lost/*", **judging)

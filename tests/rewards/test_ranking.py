"""rank.py with several rewards, over ranks, and across faults."""

import json
import random
import tracemalloc
from pathlib import Path

import pytest

from tests.helpers import launch, read_jsonl, refused, run, tone, write_jsonl
from utils.preference.pairing import Ranking, pair_by_score

FUNCTIONS = """
import os
def x(sample): return sample["x"]
def y(sample): return sample["y"]
def counted(sample):
    print(sample["id"], file=open("calls.txt", "a"))
    assert not (sample["id"] == "5" and os.path.exists("fault"))
    return sample["x"]
"""


@pytest.fixture(autouse=True)
def _functions(tmp_path):
    (tmp_path / "f.py").write_text(FUNCTIONS)


def samples_of(*points):
    rows = [{"prompt": "p", "text": f"text {i}", "x": x, "y": y} for i, (x, y) in enumerate(points)]
    return write_jsonl(Path("samples.jsonl"), rows)


def paired():
    return [(int(pair["chosen_id"]), int(pair["rejected_id"])) for pair in read_jsonl("pairs.jsonl")]


def calls():
    ids = Path("calls.txt").read_text().split()
    Path("calls.txt").write_text("")
    return [int(i) for i in ids]


def test_each_reward_has_its_mean_and_scales_are_made_comparable_on_request():
    both = {"samples": samples_of((0, 300), (1, 100), (2, 200)), "reward": "f.py:x*2,f.py:y"}
    output = run("rank.py", **both)
    assert "f.py:x 1.0000" in output and "f.py:y 200.0000" in output
    assert paired() == [(0, 1)]
    assert "f.py:y is divided by 100" in run("rank.py", **both, normalize_rewards=True)
    assert [score["reward"] for score in read_jsonl("scores.jsonl")] == pytest.approx([3, 3, 6])
    assert paired()[0][0] == 2


def test_a_pair_can_be_required_to_win_on_every_reward():
    both = {"samples": samples_of((9, 1), (0, 2), (3, 3), (4, 0)), "reward": "f.py:x,f.py:y"}
    run("rank.py", **both)
    assert paired() == [(0, 1), (2, 3)]
    run("rank.py", **both, win_on_all=True)
    assert paired() == [(0, 3), (2, 1)]
    assert "win_on_all" in refused("rank.py", **both | {"samples": samples_of((9, 1), (0, 1))}, win_on_all=True)


def test_plain_pairing_is_the_best_against_the_worst_and_no_sum_lifts_a_flawed_sample():
    rng = random.Random(0)
    for n in list(range(1, 12)) * 10:
        values, margin = [rng.randrange(5) for _ in range(n)], rng.randrange(3)
        ranking = Ranking([{"rewards": {"r": value}} for value in values], {"r": 1}, margin, False)
        order = sorted(range(n), key=values.__getitem__)
        margins = [values[best] - values[worst] for best, worst in zip(order[::-1], order[: n // 2], strict=False)]
        pairs = pair_by_score(ranking.totals, range(n), ranking.beats)
        assert [values[best] - values[worst] for best, worst in pairs] == [m for m in margins if m >= max(1, margin)]
        assert len({place for pair in pairs for place in pair}) == 2 * len(pairs)
    scores = [{"rewards": {"r": 9}, "flaw": "empty"}, {"rewards": {"r": 1}}, {"rewards": {"r": 0}}]
    ranking = Ranking(scores, {"r": 1}, 0, False)
    assert pair_by_score(ranking.totals, range(3), ranking.beats) == [(1, 2)]


def test_a_bad_sample_is_named_and_the_scores_before_it_are_kept_and_reused():
    ranking = {"samples": samples_of(*((i, 0) for i in range(9))), "reward": "f.py:counted", "batch_size": 4}
    Path("fault").touch()
    assert "on the sample 5" in refused("rank.py", **ranking)
    assert [score["reward"] for score in read_jsonl("scores.jsonl")] == [0, 1, 2, 3, 4]
    Path("fault").unlink()
    with open("scores.jsonl", "a") as file:
        file.write('{"format": 1, "id": "5", "rew')  # as a kill leaves it
    calls()
    assert "5 samples have their scores already" in run("rank.py", **ranking)
    assert calls() == [5, 6, 7, 8]
    resumed = [Path(name).read_bytes() for name in ("scores.jsonl", "pairs.jsonl")]
    run("rank.py", **ranking, overwrite=True)
    assert calls() == list(range(9))
    assert [Path(name).read_bytes() for name in ("scores.jsonl", "pairs.jsonl")] == resumed
    launch("rank.py", **ranking | {"batch_size": 2}, overwrite=True, ranks=2)
    assert sorted(calls()) == list(range(9))
    assert [Path(name).read_bytes() for name in ("scores.jsonl", "pairs.jsonl")] == resumed


def test_scoring_again_that_is_stopped_leaves_none_of_the_old_scores():
    ranking = {"samples": samples_of(*((i, 0) for i in range(9))), "reward": "f.py:counted", "batch_size": 4}
    run("rank.py", **ranking)
    Path("fault").touch()
    refused("rank.py", **ranking, overwrite=True)
    Path("fault").unlink()
    calls()
    run("rank.py", **ranking)
    assert calls() == [5, 6, 7, 8]


def test_a_score_is_stale_once_its_function_its_row_or_its_recording_changes():
    rows = [{"prompt": "p", "file_name": tone(Path(f"{i}.wav"), 200, 0.1), "x": i} for i in range(3)]
    ranking = {"samples": write_jsonl(Path("samples.jsonl"), rows), "reward": "f.py:counted"}
    run("rank.py", **ranking)
    calls()
    run("rank.py", **ranking | {"reward": "f.py:counted*-2"})
    assert calls() == [] and paired() == [(0, 2)]
    tone(Path("2.wav"), 300, 0.1)
    run("rank.py", **ranking)
    assert calls() == [2]
    write_jsonl(Path("samples.jsonl"), [rows[0], rows[1] | {"x": 7}, rows[2]])
    run("rank.py", **ranking)
    assert calls() == [1]
    Path("f.py").write_text(FUNCTIONS + "# edited")
    run("rank.py", **ranking)
    assert calls() == [0, 1, 2]
    Path("1.wav").write_bytes(b"not a sound")
    assert "The sample 1 can't be scored" in refused("rank.py", **ranking)


def test_scores_of_the_first_release_are_made_again_and_newer_ones_are_refused():
    ranking = {"samples": samples_of((0, 0), (1, 0)), "reward": "f.py:x"}
    write_jsonl(Path("scores.jsonl"), [{"format": 1, "id": "0", "reward": 5, "rewards": {"f.py:x": 5}}])
    run("rank.py", **ranking)
    assert paired() == [(1, 0)]
    write_jsonl(Path("scores.jsonl"), [{"format": 2}])
    assert "format 2" in refused("rank.py", **ranking)


@pytest.mark.parametrize(("stored", "words"), [({"n_samples": 8}, "3 of 8"), ({"num_samples": 2}, "lacks samples")])
def test_unfinished_sampling_is_said(stored, words):
    Path("config.json").write_text(json.dumps({"format": 1} | stored))
    assert words in run("rank.py", samples=samples_of((0, 0), (1, 0), (2, 0)), reward="f.py:x")
    assert "unfinished" not in run("rank.py", samples=samples_of(*((i, 0) for i in range(8))), reward="f.py:x")


def test_memory_does_not_grow_with_the_samples_codes():
    def peak(n_samples):
        row = {"text": "", "codes": [[300 + i] * 8 for i in range(100)]}
        rows = [row | {"prompt": str(i // 2), "x": i} for i in range(n_samples)]
        write_jsonl(Path("samples.jsonl"), rows)
        tracemalloc.start()
        run("rank.py", samples=".", reward="f.py:x", batch_size=4, overwrite=True)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    Path("config.json").write_text('{"format": 1, "coding": "c"}')
    run("rank.py", samples=samples_of((0, 0), (1, 0)), reward="f.py:x", out_dir="warm")
    few = peak(10)
    assert (peak(100) - few) / 90 < 3000  # bytes for each sample, whose codes take 35,000


def test_a_setting_that_no_reward_reads_is_refused():
    assert "language" in refused("rank.py", samples=samples_of((0, 0)), reward="f.py:x", language="de")

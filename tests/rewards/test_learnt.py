"""Votes and ratings: as pairs, as a learnt reward, and as margins that show wrong labels."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.data.reading import prepare
from tests.helpers import read_jsonl, refused, run, tone, write_jsonl
from tests.rewards.test_on_device import save_whisper
from utils.rewards.judges import Rewards
from utils.rewards.learnt import fit_head

GOOD, BAD = ["lovely", "wonderful", "great", "superb", "kind"], ["awful", "terrible", "nasty", "horrid", "rude"]


def test_the_head_is_the_one_that_newtons_method_finds_and_split_votes_are_soft_labels():
    rng = np.random.default_rng(0)
    differences, votes = rng.normal(0.3, [1, 2, 30], (40, 3)), rng.integers(0, 3, (40, 2))
    scale = np.sqrt(3 * (differences**2).mean(axis=0)) / 2
    x, n_votes, weights = differences / scale, votes.sum(axis=1), np.zeros(3)
    for _ in range(20):
        p = 1 / (1 + np.exp(-x @ weights))
        gradient = x.T @ (n_votes * p - votes[:, 0]) + weights
        weights -= np.linalg.solve(x.T * (n_votes * p * (1 - p)) @ x + np.eye(3), gradient)
    ours = fit_head(torch.tensor(differences).float(), torch.tensor(votes).float())
    np.testing.assert_allclose(ours.numpy() * scale, weights, atol=2e-3)


def test_ratings_of_clips_become_pairs_and_then_a_reward_that_ranks_new_clips(tmp_path):
    torch.manual_seed(0)
    save_whisper()

    def table(name, pitches):
        lines = [f"p{i // 2},{tone(Path(f'{name}{i}.wav'), hz, 0.5)},{hz}" for i, hz in enumerate(pitches)]
        Path(f"{name}.csv").write_text("\n".join(["Text Prompt,file_name,Stars", *lines]))
        return {"samples": f"{name}.csv", "columns": "prompt=Text Prompt", "out_dir": name}

    rng = random.Random(0)
    pitches = [rng.uniform(*span) for _ in range(20) for span in rng.sample([(200, 220), (3000, 3100)], 2)]
    run("rank.py", **table("rated", [*pitches, 200, 210]), reward="rating:Stars", min_margin=20)
    assert "100.0% of 20 held-out pairs" in run("learn_reward.py", pairs="rated", encoder="whisper", out_dir="reward")
    run("rank.py", **table("new", [205, 3050, 3020, 215]), reward="learnt:reward")
    assert [Path(pair["chosen_audio"]).name for pair in read_jsonl(Path("new/pairs.jsonl"))] == ["new1.wav", "new2.wav"]
    halved = Rewards(["learnt:reward"], torch.device("cpu"), torch.bfloat16)
    (scored,) = halved.score([{"id": "0", "prompt": "p", "file_name": "new0.wav"}])
    assert scored["reward"] == pytest.approx(read_jsonl(Path("new/scores.jsonl"))[0]["reward"], abs=0.3)


def test_a_log_of_likes_and_skips_gives_each_text_its_mean(tmp_path):
    log = [("a", "like"), ("b", " Skip"), ("a", "skip"), ("c", None), ("d", [1, True]), ("b", False)]
    write_jsonl(tmp_path / "log.jsonl", [{"prompt": "p", "text": text, "rating": rating} for text, rating in log])
    assert "1 samples have no 'rating'" in run("rank.py", samples="log.jsonl", reward="rating")
    assert [row["reward"] for row in read_jsonl(tmp_path / "scores.jsonl")] == [0.5, 0, 1]
    assert [(pair["chosen"], pair["rejected"]) for pair in read_jsonl(tmp_path / "pairs.jsonl")] == [("d", "b")]
    assert "rating:FIELD" in refused("rank.py", samples="log.jsonl", reward="rating:stars")
    write_jsonl(tmp_path / "log.jsonl", [{"prompt": "p", "text": str(one), "rating": one} for one in (4, "skip")])
    assert "mixes numbers with words" in refused("rank.py", samples="log.jsonl", reward="rating")
    for rating in ("4,5", "nan", "meh"):
        write_jsonl(tmp_path / "log.jsonl", [{"prompt": "p", "text": "a", "rating": rating}])
        assert f"has the rating '{rating}'" in refused("rank.py", samples="log.jsonl", reward="rating")


@pytest.mark.download
def test_a_reward_of_text_trains_and_evaluates_and_one_of_random_votes_is_refused(text, tmp_path):
    rng = random.Random(0)
    rows = [{"prompt": f"Day {i}?", "chosen": rng.choice(GOOD), "rejected": rng.choice(BAD)} for i in range(40)]
    run("learn_reward.py", pairs=write_jsonl(tmp_path / "p.jsonl", rows), out_dir="reward")
    using = {"prompts": "p.jsonl", "reward": "learnt:reward", "max_new_tokens": 4}
    run("train_grpo.py", **using, preload_checkpoint=text / "run", max_iters=1, batch_size=8, out_dir="tuned")
    assert json.loads(Path("tuned/config.json").read_text())["kl_beta"] == 0.1
    assert "mean_reward" in run("evaluate.py", **using, checkpoint="tuned")
    write_jsonl(tmp_path / "new.jsonl", [{"prompt": "Well?", "text": word} for word in ("dreadful", "delightful")])
    run("rank.py", samples="new.jsonl", reward="learnt:reward")
    assert read_jsonl(tmp_path / "pairs.jsonl")[0]["chosen"] == "delightful"

    tossed = [row | dict(zip(("chosen", "rejected"), rng.sample(GOOD + BAD, 2), strict=True)) for row in rows]
    write_jsonl(tmp_path / "p.jsonl", tossed)
    assert "no better than chance" in refused("learn_reward.py", pairs="p.jsonl", out_dir="chance")
    assert "no better than chance" in refused("rank.py", samples="new.jsonl", reward="learnt:chance")


@pytest.mark.parametrize("judge", ["a tuned model", "a reward"])
def test_the_lowest_margins_are_the_flipped_labels_and_the_filter_drops_them(judge, text, dpo, tmp_path):
    rng = random.Random(0)
    flipped = set(rng.sample(range(50), 5))
    rows = []
    for i in range(50):
        sides = [" " + "".join(rng.choices(letters, k=6)) for letters in ("abc", "xyz")][:: -1 if i in flipped else 1]
        rows.append({"prompt": f"<b>{i}", "chosen": sides[0], "rejected": sides[1]})
    prepare(write_jsonl(tmp_path / "p.jsonl", rows), tmp_path / "d", like=text / "run", val_fraction=0)
    dpo |= {"data_dir": "d", "learning_rate": 1e-3, "max_iters": 10}
    if judge == "a reward":
        Path("mine.py").write_text("def early(sample): return -sum(sample['text'].encode()) + 0.0")
        run("rank.py", data_dir="d", reward="mine.py:early", out_dir="m")
    else:
        run("train_dpo.py", **dpo)
        run("evaluate.py", checkpoint=dpo["out_dir"], baseline=text / "run", data_dir="d", split="train", out_dir="m")
    margins = read_jsonl(Path("m/margins.jsonl"))
    assert {pair["rows"][0] // 2 for pair in margins[:5]} == flipped and len(margins) == 50
    assert set(range(100)) - set(json.loads(Path("m/keep.json").read_text())["train"]) == {
        2 * i + side for i in flipped for side in (0, 1)
    }
    page = Path("m/report.html").read_text()
    assert "5 of 50 pairs have a margin against" in page and "&lt;b&gt;" in page and "<b>" not in page
    assert "keeps 90 of 100" in run("train_dpo.py", **dpo | {"out_dir": "again"}, filtered_indices_path="m/keep.json")

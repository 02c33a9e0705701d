"""Work that a release left half done goes on as it began, whatever has become of the defaults."""

import json
import os
import shutil
from pathlib import Path

import funcy
import pytest

import nanopref
from tests.helpers import ROOT, launch, metrics, read_jsonl, run, summary
from tests.released.runs import RUNS, STEPS, VOICE, VOICE_TIME
from utils.data.samples import read_samples
from utils.preference.votes import Ballot


@pytest.fixture(autouse=True)
def outcomes(tmp_path):
    shutil.copytree(ROOT / "tests" / "released" / "v2", tmp_path, dirs_exist_ok=True)
    return json.loads((tmp_path / "outcomes.json").read_text())


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("is_same_command", [True, False], ids=["the same command", "only out_dir"])
def test_a_stopped_run_ends_as_its_unbroken_twin_did(outcomes, name, is_same_command):
    script, settings = RUNS[name]
    folder = Path("runs", name)
    unstored = funcy.project(settings, ["llm"])  # the one setting that format 1 didn't keep
    assert "resuming from step 2" in run(script, **STEPS | settings if is_same_command else unstored, out_dir=folder)
    for row, stored in zip(metrics(folder), outcomes["runs"][name], strict=True):
        assert {key: row[key] for key in stored} == pytest.approx(stored, rel=1e-3, abs=1e-5)
    assert "resuming from step 4" in run(script, out_dir=folder, max_iters=5)


def test_a_run_whose_folder_is_named_for_an_earlier_default_is_found():
    Path("out").mkdir()
    Path("runs/dpo").rename("out/dpo_sigmoid_beta5.0")
    assert "resuming from step 2" in run("train_dpo.py", **STEPS | RUNS["dpo"][1])


@pytest.mark.parametrize("name", ["delayed", "aligned", "mimi", "csm", "flattened"])
def test_a_model_of_each_layout_makes_sound(name):
    (sample,) = nanopref.load(f"runs/{name}/best").generate("ab", max_new_tokens=4)
    assert len(sample.audio) and sample.sample_rate == 8000


@pytest.mark.download
def test_a_stopped_voice_goes_on_to_its_page():
    for recording in Path().glob("*.flac"):
        os.utime(recording, (VOICE_TIME, VOICE_TIME))
    output = launch("make_voice.py", fresh=True, **VOICE)
    assert "prepare_memmap.py" not in output and "resuming from step 1" in output
    assert summary(Path("voice/tuned"))["status"] == "complete" and "<audio" in Path("voice/report.html").read_text()


def test_samples_votes_scores_filters_and_exports_go_on(outcomes):
    ballot = Ballot(read_samples(Path("samples"))[2], Path("samples/votes.jsonl"), None, 0)
    assert [[ballot.samples[side]["id"] for side in pair] for pair in ballot.decided()] == outcomes["votes"]
    assert "4 samples have their scores" in run(
        "rank.py", samples="samples", reward="reward.py:score", out_dir="scored"
    )
    sampling = {"checkpoint": "model.pt", "prompt": "a", "max_new_tokens": 3, "out_dir": "samples"}
    assert "4 samples are there already" in run("sample.py", **sampling, num_samples=5)
    run("prepare_memmap.py", input="scored/pairs.jsonl", out_dir="again", val_fraction=0)
    assert len(read_jsonl(Path("again/metas_tr.jsonl"))) == 2 * len(read_jsonl(Path("scored/pairs.jsonl")))
    filtered = {"data_dir": "pairs", "preload_checkpoint": "llama", "filtered_indices_path": "keep.json"}
    assert "keeps 12 of 12" in run("train_dpo.py", **filtered, max_iters=1)
    stored = json.loads(Path("evaluated/evaluation.json").read_text())["data"]["loss"]
    printed = run("evaluate.py", checkpoint="model.pt", data_dir="clips", out_dir="evaluated")
    assert json.loads(printed)["data"]["loss"] == pytest.approx(stored)

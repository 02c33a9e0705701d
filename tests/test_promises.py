"""What a release has stored still opens."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nanopref
from tests.helpers import ROOT, metrics, read_jsonl, refused, run
from utils.data.samples import read_samples
from utils.errors import UserError
from utils.files import fingerprint, hash_file
from utils.preference.votes import Ballot

RELEASED = ROOT / "tests" / "released"
DPO = {"data_dir": "pairs", "preload_checkpoint": "pretrain/model", "out_dir": "dpo", "batch_size": 4, "max_iters": 4}
DPO |= {"lr_decay_iters": 4, "learning_rate": 0.01, "log_interval": 1, "eval_interval": 1, "full_validation": False}
ASKED = {"checkpoint": "foveated", "image": "red.png", "prompt": "What is shown?", "out_dir": "answers"}
ASKED |= {"temperature": 0, "max_new_tokens": 8}
QUESTION = {"state": "a b"}


@pytest.fixture(params=sorted(path.parent.name for path in RELEASED.glob("*/expected.json")))
def expected(request, tmp_path):
    """The stored files are put in the working folder."""
    shutil.copytree(RELEASED / request.param, tmp_path, dirs_exist_ok=True)
    return json.loads((tmp_path / "expected.json").read_text())


def ballot():
    return Ballot(read_samples(Path("samples"))[2], Path("samples/votes.jsonl"), None, 0)


def test_a_stored_run_goes_on_from_its_data_model_cache_and_checkpoint(expected):
    output = run("train_dpo.py", **DPO)
    assert "reusing the reference cache" in output and "resuming from step 2" in output
    for row, stored in zip(metrics(Path("dpo")), expected["dpo"], strict=True):
        assert {name: row[name] for name in stored} == pytest.approx(stored, rel=1e-3, abs=1e-5)


def test_a_stored_model_trains_further_and_makes_sound(expected):
    assert "done" in run("train_pretrain.py", data_dir="clips", preload_checkpoint="pretrain/model", max_iters=1)
    run("sample.py", checkpoint="pretrain/model", prompt="a", num_samples=2, max_new_tokens=2, out_dir="again")
    again, stored = ([row["codes"] for row in read_jsonl(Path(name, "samples.jsonl"))] for name in ("again", "samples"))
    assert again == stored and Path("again/00000_000.wav").exists()


def test_stored_votes_give_their_pairs(expected):
    assert [ballot().samples[chosen]["id"] for chosen, _ in ballot().decided()] == [expected["chosen"]]


def test_stored_vision_and_decision_models_give_their_answers(expected):
    run("sample.py", **ASKED)
    assert read_jsonl(Path("answers/samples.jsonl"))[0]["text"] == expected["answer"]
    (prediction,) = nanopref.Decider("decision").predict([QUESTION])
    for name, value in expected["decision"].items():
        assert prediction[name] == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize(
    ("pattern", "script", "settings"),
    [
        *(
            (name, "train_dpo.py", DPO)
            for name in ("pairs/manifest.json", "pairs/*_cached_loss.json", "dpo/config.json")
        ),
        *((name, "train_dpo.py", DPO) for name in ("pretrain/model/config.json", "dpo/checkpoints/*/state.json")),
        ("samples/config.json", "rank.py", {"samples": "samples", "reward": "pitch"}),
        ("foveated/model/nanopref.json", "sample.py", ASKED),
        ("decision/model/nanopref.json", "evaluate.py", {"checkpoint": "decision", "data_dir": "rows.csv"}),
    ],
)
def test_a_file_of_a_newer_format_is_refused_by_name(expected, pattern, script, settings):
    (path,) = Path().glob(pattern)
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert f"{path.name} has format 99" in refused(script, **settings)
    assert path.read_text() == newer


def test_votes_of_a_newer_format_are_refused_by_name(expected):
    path = Path("samples/votes.jsonl")
    path.write_text(json.dumps(read_jsonl(path)[0] | {"format": 99}) + "\n")
    with pytest.raises(UserError, match=r"votes\.jsonl has format 99"):
        ballot()


def test_someone_elses_checkpoint_runs_no_code(expected):
    class Planted:
        def __reduce__(self):
            return Path.touch, (Path("planted"),)

    (folder,) = Path("dpo/checkpoints").iterdir()
    (folder / ".metadata").write_bytes(pickle.dumps(Planted()))
    state = json.loads((folder / "state.json").read_text())
    del state["checksum"]
    state["files"][".metadata"] = hash_file(folder / ".metadata")
    (folder / "state.json").write_text(json.dumps(state | {"checksum": fingerprint(state)}))
    assert "isn't loaded" in refused("train_dpo.py", **DPO)
    assert not Path("planted").exists()


def test_the_package_lives_beside_a_programs_own_modules(expected):
    for name in ("utils", "model", "configurator"):
        Path(f"{name}.py").write_text("OWN = True\n")
    program = """
import utils, nanopref
decider = nanopref.Decider("decision")
import model, configurator
try:
    decider.predict([{}])
except nanopref.UserError:
    print(decider.predict([{"state": "a b"}])[0]["answer"])
from nanopref.utils.gpt import storage
import utils as again
assert again.OWN and model.OWN and configurator.OWN and storage.GPT.__module__ == "nanopref.model"
"""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=env)
    assert done.returncode == 0 and done.stdout.split() == [
        nanopref.Decider("decision").predict([QUESTION])[0]["answer"]
    ], done.stderr

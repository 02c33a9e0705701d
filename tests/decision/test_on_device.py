"""What `make test-gpu` checks of decision models."""

import json

import pytest

from tests.helpers import DEVICE, assert_trains_as_on_the_cpu, run


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_training_and_answers(decision, encoders, questions, kind):
    settings = decision | {"encoder": encoders / kind, "dropout": 0.0, "report": True}
    folder = assert_trains_as_on_the_cpu("train_decision.py", **settings, figures=["val/loss"])
    ours, expected = (
        json.loads(run("evaluate.py", checkpoint=folder, data_dir=questions, device=device, dtype="float32"))
        for device in (DEVICE, "cpu")
    )
    assert ours["by_type"].keys() == {"choice", "boolean", "score"}
    for name, figures in ours["by_type"].items():
        assert figures["before"] == pytest.approx(expected["by_type"][name]["before"], abs=1e-3)

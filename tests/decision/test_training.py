import csv
import json
import random

import pytest
import safetensors.torch
import torch

import nanopref
from nanopref import Decider
from tests.helpers import assert_same_run, launch, metrics, read_jsonl, refused, run, snapshot, write_jsonl
from utils.decision.calibration import Scored, measures
from utils.decision.questions import QuestionReader
from utils.errors import UserError


def test_the_loss_is_the_weighted_sum_of_its_terms(decision):
    run("train_decision.py", **decision)
    row, weights = metrics(decision["out_dir"])[0], {"soft": 1, "hard": 0.3, "brier": 0.3, "ord": 0.1, "conf": 0.2}
    assert row["val/loss"] == pytest.approx(sum(weight * row[f"val/{name}_loss"] for name, weight in weights.items()))
    assert (row["lr"], row["lr/heads"]) == (1e-3, 2e-4)


@pytest.mark.parametrize("layout", [{}, {"fsdp": True, "grad_checkpointing": True}], ids=["ddp", "fsdp"])
def test_one_and_two_ranks_agree_under_any_budget(decision, tmp_path, layout):
    decision |= {"options_per_row": 3, "rename_options": 0.3, "batch_size": 6}
    run("train_decision.py", **decision | {"out_dir": tmp_path / "one"})
    launch("train_decision.py", **decision | {"ranks": 2, "batch_size": 3, "max_tokens": 200} | layout)
    assert_same_run(decision["out_dir"], tmp_path / "one", tolerance=1e-4)


def test_resuming_is_exact_even_with_dropout(decision, tmp_path):
    decision |= {"max_iters": 5, "lr_decay_iters": 5, "dropout": 0.1, "val_fraction": 0.7}
    run("train_decision.py", **decision | {"out_dir": tmp_path / "unbroken"})
    run("train_decision.py", **decision | {"max_iters": 2})
    assert "resuming from step 2" in run("train_decision.py", **decision)
    files = [
        list(dict(sorted(snapshot(folder / "model").items())).values())
        for folder in (tmp_path / "unbroken", decision["out_dir"])
    ]
    assert files[0] == files[1]


def test_a_frozen_encoder_stays_and_a_later_run_starts_where_this_one_ended(decision, tmp_path):
    run("train_decision.py", **decision, freeze_encoder=True)
    ours, theirs = (
        safetensors.torch.load_file(path / "model.safetensors")
        for path in (decision["out_dir"] / "model" / "encoder", decision["encoder"])
    )
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, atol=0, rtol=0)
    run(
        "train_decision.py",
        data_dir=decision["data_dir"],
        preload_checkpoint=decision["out_dir"],
        out_dir="later",
        max_iters=1,
    )
    assert metrics(tmp_path / "later")[0]["val/loss"] == pytest.approx(
        metrics(decision["out_dir"])[-1]["val/loss"], abs=1e-5
    )


@pytest.mark.parametrize("chunk_positions", ["learned", "sinusoidal"])
def test_a_fact_in_the_last_chunk_decides_the_answer(decision, tmp_path, chunk_positions):
    rng = random.Random(0)

    def row(colour):
        filler = rng.choices(["the", "story", "is", "very", "long"], k=37)
        filler.insert(rng.randrange(28, 38), colour)
        return {"text": " ".join(filler), "label": colour}

    decision["data_dir"] = write_jsonl(tmp_path / "facts.jsonl", [row(colour) for colour in ("red", "blue") * 100])
    run(
        "train_decision.py",
        **decision | {"max_iters": 200, "head_lr": 1e-3, "chunk_positions": chunk_positions, "full_validation": False},
    )
    fresh = [row(colour) for colour in ("red", "blue") * 10]
    answers = Decider(decision["out_dir"]).predict({"state": one["text"]} for one in fresh)
    assert [answer["answer"] for answer in answers] == [one["label"] for one in fresh]


def test_a_run_is_calibrated_reported_and_then_used(decision, questions, tmp_path):
    run("train_decision.py", **decision | {"max_iters": 30, "val_fraction": 0.7, "report": True})
    stored = json.loads((decision["out_dir"] / "calibration.json").read_text())
    assert stored["test"].keys() == stored["calibration"].keys() == {"boolean", "choice", "score"}
    assert all(one["after"]["log_loss"] <= one["before"]["log_loss"] + 0.01 for one in stored["val"].values())
    assert (decision["out_dir"] / "report.html").read_text().count("<figcaption>Accuracy against coverage") == 3

    run("evaluate.py", checkpoint=decision["out_dir"], data_dir=questions, out_dir="scored")
    assert json.loads((tmp_path / "scored" / "evaluation.json").read_text())["by_type"]["score"]["rows"] == 70
    unlabelled = [
        {name: x for name, x in row.items() if name not in ("label", "target")} for row in read_jsonl(questions)[:3]
    ]
    printed = run(
        "evaluate.py", checkpoint=decision["out_dir"], data_dir=write_jsonl(tmp_path / "new.jsonl", unlabelled)
    )
    ways = [map(json.loads, printed.splitlines()), Decider(decision["out_dir"]).predict(unlabelled)]
    for expected, *others in zip(read_jsonl(tmp_path / "scored" / "predictions.jsonl")[:3], *ways, strict=True):
        assert sum(expected["probabilities"].values()) == pytest.approx(1) and expected["is_calibrated"]
        for other in others:
            assert other["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
            assert other["confidence"] == pytest.approx(expected["confidence"], abs=1e-4)
    with pytest.raises(nanopref.UserError, match="Give a list of rows"):
        Decider(decision["out_dir"]).predict(unlabelled[0])
    assert "train_decision.py or evaluate.py" in refused("sample.py", checkpoint=decision["out_dir"])


def test_columns_chooses_between_two_names_and_ordered_labels_are_not_sorted_by_spelling(tmp_path):
    rows = [{"state": "Ohio", "text": "red", "category": "x", "intent": label} for label in ("low", "high")]
    reader = QuestionReader("", "choice", None, {"text": "state", "intent": "label"})
    tables = [write_jsonl(tmp_path / "rows.jsonl", rows)]
    question = next(reader.with_labels_as_options(tables).read(tables))[2]
    assert (question.state, question.names, question.target) == ("red", ["high", "low"], [0, 1])
    write_jsonl(tables[0], [row | {"type": "score"} for row in rows])
    with pytest.raises(UserError, match="Give their order"):
        reader.with_labels_as_options(tables)


@pytest.mark.parametrize("twin", ["Top_up", "top_up.", "top up"])
def test_two_spellings_of_a_label_are_refused(decision, tmp_path, twin):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "red", "label": label} for label in ("top_up", twin)])
    assert "Spell them alike" in refused("train_decision.py", **decision | {"data_dir": path})


def test_a_model_keeps_its_question_and_rows_with_neither_it_nor_a_state_are_refused(decision, tmp_path):
    decision["data_dir"] = write_jsonl(tmp_path / "rows.jsonl", [{"text": "", "label": x} for x in ("red", "blue")])
    assert "2 have no state and no question" in refused("train_decision.py", **decision)
    assert "No rows are held out" in run("train_decision.py", **decision, question="which colour?")
    run("train_decision.py", data_dir=decision["data_dir"], preload_checkpoint=decision["out_dir"], out_dir="next")
    assert json.loads((tmp_path / "next" / "config.json").read_text())["question"] == "which colour?"


def test_a_model_that_lacks_a_part_is_refused(decision, tmp_path):
    run("train_decision.py", **decision | {"max_iters": 0})
    model = decision["out_dir"] / "model"
    use = {"checkpoint": model, "data_dir": decision["data_dir"]}
    (model / "encoder" / "tokenizer.json").unlink()
    assert "has no tokenizer" in refused("evaluate.py", **use)
    for card, named in (({"family": "decision"}, "has no max_length"), ({}, "unknown family")):
        (model / "nanopref.json").write_text(json.dumps({"format": 1} | card))
        assert named in refused("evaluate.py", **use)
    (model / "nanopref.json").unlink()
    assert "nanopref.json is missing" in refused("evaluate.py", **use)
    assert "--encoder" in refused("train_decision.py", data_dir=use["data_dir"], preload_checkpoint=decision["encoder"])


def test_a_spreadsheet_gives_the_run_of_its_jsonl(decision, questions, tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.DictWriter(file, ["state", "question", "options", "type", "label", "target"], delimiter=";")
        table.writeheader()
        table.writerows(read_jsonl(questions))
    run("train_decision.py", **decision)
    run("train_decision.py", **decision | {"data_dir": tmp_path / "rows.csv", "out_dir": tmp_path / "csv"})
    assert metrics(tmp_path / "csv") == metrics(decision["out_dir"])


@pytest.mark.parametrize(
    ("fields", "target"),
    [
        ({"options": "a|b", "target": "1|3"}, [0.25, 0.75]),
        ({"options": {"a": "one", "b": "two"}, "target": {"b": 2}}, [0, 1]),
        ({"options": [{"id": "a", "description": "one"}, {"id": "b"}], "target": ["b", "a", "b", "b"]}, [0.25, 0.75]),
        ({"options": [1, 2, 3], "label": 1.0}, [1, 0, 0]),
        ({"options": ["a", "b"], "label": 1}, [0, 1]),
        ({"options": ("a", "b"), "target": 1, "category": "a"}, [0, 1]),
        ({"choices": ["a", "b"], "label": "b", "category": "a"}, [0, 1]),
        ({"options": "a|b", "label": "", "category": "a"}, None),
        ({"options": "a|b", "label": float("nan")}, None),
        ({"type": "boolean", "target": 0.75}, [0.25, 0.75]),
        ({"type": "Boolean", "options": ["Yes", "No"], "label": "TRUE"}, [1, 0]),
    ],
)
def test_targets_as_people_write_them(fields, target):
    assert QuestionReader("", "choice", None, {}).parse("here", {"state": {"a": 1}} | fields).target == target


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"target": [1, 0, 0]}, "a number for each of its 2 options"),
        ({"target": [1.5, -0.5]}, "negative"),
        ({"target": [0, 0]}, "no weight"),
        ({"label": "mauve"}, "'mauve' is not among its options"),
        ({}, "no label or target"),
        ({"label": "red", "target": "blue"}, "--columns=target=label"),
        ({"label": "red", "text": "blue"}, "--columns=state=text"),
        ({"category": "red", "intent": "blue"}, "--columns=label=intent"),
        ({"label": "red", "state": None, "question": "which?", "passage": "it is red"}, "no state, but passage"),
        ({"label": "red", "options": ["red", "red"]}, "different options"),
        ({"label": "red", "type": "rank"}, "unknown type"),
        ({"label": "red", "options": ["red", "long " * 40]}, "max_length"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(decision, tmp_path, fields, named):
    row = {"state": "red", "options": ["red", "blue"]}
    path = write_jsonl(tmp_path / "bad.jsonl", [row | {"label": "red"}, row | fields])
    message = refused("train_decision.py", **decision | {"data_dir": path})
    assert "bad.jsonl, line 2" in message and named in message


def test_files_named_as_held_out_are_held_out_unless_a_setting_pools_them(decision, tmp_path):
    (tmp_path / "in").mkdir()
    for name, n_rows in (("train", 12), ("dev", 3), ("test", 5)):
        rows = [{"state": f"{name} {i}", "label": ("red", "green")[i % 2]} for i in range(n_rows)]
        write_jsonl(tmp_path / "in" / f"{name}.jsonl", rows)
    decision |= {"data_dir": tmp_path / "in", "dry_run": True}
    report = run("train_decision.py", **decision)
    assert "rows: 12 train, 3 val, 5 test" in report and "held out by their names: dev.jsonl, test.jsonl" in report
    assert "rows: 16 train, 2 val, 2 test" in run("train_decision.py", **decision, split_by_name=False)


def test_muon_trains_the_encoder(decision):
    run("train_decision.py", **decision | {"max_iters": 30, "learning_rate": 3e-3}, optimizer="muon")
    losses = [row["val/loss"] for row in metrics(decision["out_dir"]) if "val/loss" in row]
    assert losses[-1] < losses[0]


def test_the_order_of_a_states_keys_changes_no_answer_but_in_a_model_that_was_trained_with_it(decision, tmp_path):
    run("train_decision.py", **decision)
    states = [{"red": {"a": 1, "no": 2}, "blue": 3}, '{"blue": 3, "red": {"no": 2, "a": 1}}']

    def agrees(folder):
        rows = [{"state": state, "options": ["red", "blue"]} for state in states]
        one, other = (Decider(folder).predict([row])[0] for row in rows)
        return one == other

    assert agrees(decision["out_dir"])
    card = decision["out_dir"] / "model" / "nanopref.json"
    stored = json.loads(card.read_text())
    del stored["settings"]["defaults"]["sorts_keys"]
    card.write_text(json.dumps(stored))
    run("train_decision.py", data_dir=decision["data_dir"], preload_checkpoint=card.parent, out_dir="on", max_iters=1)
    assert not agrees(decision["out_dir"]) and not agrees("on")


def test_accuracy_by_coverage_has_its_worked_values():
    rows = [Scored("choice", [4.0 - i, 0.0], i, [i != 2, i == 2], "a", False) for i in range(4)]
    curves = measures(rows, {})["choice"]["accuracy_by_coverage"]
    assert (curves["probability"]["0.5"], curves["confidence"]["0.5"], curves["confidence"]["0.9"]) == (1, 0.5, 0.75)


def test_training_rows_that_are_held_out_too_or_would_be_cut_are_left_out(decision, tmp_path):
    rows = [{"state": f"red {i}", "label": ("red", "green")[i % 2], "split": "train"} for i in range(24)]
    rows += [rows[0] | {"split": "test"}, rows[1] | {"split": "val"}]
    long = rows[0] | {"state": "red " * 100}
    decision |= {"dry_run": True, "data_dir": write_jsonl(tmp_path / "few.jsonl", [*rows, long])}
    assert "rows: 22 train, 1 val, 1 test" in run("train_decision.py", **decision)
    decision["data_dir"] = write_jsonl(tmp_path / "many.jsonl", rows + [long] * 3)
    assert "Raise max_state_chunks" in refused("train_decision.py", **decision)

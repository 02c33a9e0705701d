"""The decision model on three public sets, and on states whose last chunk holds the deciding fact.

$ python -m bench.decisions DECISIONS WORK_FOLDER [JOB ...]

The jobs are banking, banking_modernbert, banking_mpnet, emobank, emobank_hard, emobank_roberta, emobank_roberta_hard,
nli and facts; the default is all.
DECISIONS has banking77/train.csv, emobank/reader_votes.jsonl and breaking_nli/dataset.jsonl.
"""

import json
import random
import sys
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

from configurator import Config

import funcy
import torch
import torch.nn.functional as F
import transformers

from bench.common import fast_dtype, run_script
from utils.decision.decider import Decider
from utils.decision.examples import Questions
from utils.decision.questions import Question
from utils.decision.task import open_decision_inputs, open_decision_model
from utils.files import read_json, write_jsonl
from utils.hub import load_from_transformers
from utils.train.ranks import Ranks

_EMOBANK = {"columns": "target=valence_counts", "question_type": "score", "options_apart": True, "dropout": 0.1}
_EMOBANK |= {"options": "very negative,negative,neutral,positive,very positive", "eval_interval": 0}
_ROBERTA = {"encoder": "FacebookAI/roberta-base", "epochs": 1, "learning_rate": 4e-5, "dropout": 0}
_MPNET = "sentence-transformers/all-mpnet-base-v2"
_FAST = {"dtype": fast_dtype()}
_HARD_LABELS = {"w_soft": 0, "w_brier": 0, "w_hard": 1.3}
_NLI = {"columns": "state=sentence1,question=sentence2,target=annotator_labels", "epochs": 2, "eval_interval": 0}
_JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "banking": ("banking77", {}),
    "banking_modernbert": ("banking77", {"epochs": 2, "learning_rate": 1.5e-4, "dropout": 0} | _FAST),
    "banking_mpnet": ("banking77", {"encoder": _MPNET, "epochs": 4, "learning_rate": 7e-5} | _FAST),
    "emobank": ("emobank", _EMOBANK),
    "emobank_hard": ("emobank", _EMOBANK | _HARD_LABELS),
    "emobank_roberta": ("emobank", _EMOBANK | _ROBERTA),
    "emobank_roberta_hard": ("emobank", _EMOBANK | _ROBERTA | _HARD_LABELS),
    "nli": ("breaking_nli", _NLI),
    "facts": ("", {"early_state_tokens": 16, "chunk_tokens": 32, "max_state_chunks": 4, "epochs": 1, "batch_size": 8}),
}


def _parts(run: Path) -> dict[str, list[Question]]:
    """The run's own split."""
    task, val, test = open_decision_inputs(Config(read_json(run / "config.json")), Ranks(torch.device("cpu")))
    assert isinstance(task.data.train, Questions)
    parts = {"train": task.data.train, "val": val, "test": test}
    return {name: [part.question(row) for row in part.rows] for name, part in parts.items()}


def _shuffling(run: Path, test: list[Question]) -> None:
    decider, rng = Decider(run, "cpu"), random.Random(0)
    rows = [{"state": one.state, "question": one.question, "options": one.names} for one in test]
    shuffled = [row | {"options": rng.sample(row["options"], len(row["options"]))} for row in rows]
    n_changed = sum(a["answer"] != b["answer"] for a, b in zip(*map(decider.predict, (rows, shuffled)), strict=True))
    print(f"RESULT shuffling the options changes {n_changed} of {len(rows)} answers", flush=True)


def _frozen_baseline(encoder_name: str, parts: dict[str, list[Question]]) -> None:
    """Logistic regression on the mean of the frozen encoder's states, with its penalty chosen on the val rows."""
    encoder, tokenizer = (
        load_from_transformers(kind, encoder_name, "encoder") for kind in ("AutoModel", "AutoTokenizer")
    )

    @torch.no_grad()
    def embed(questions: list[Question]) -> torch.Tensor:
        inputs = tokenizer([one.state for one in questions], padding=True, return_tensors="pt")
        return F.normalize((encoder(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(dim=1))

    ordered = {name: sorted(rows, key=lambda one: len(one.state)) for name, rows in parts.items()}
    x = {name: torch.cat([embed(some) for some in funcy.chunks(64, rows)]) for name, rows in ordered.items()}
    y = {name: torch.tensor([one.target for one in rows]) for name, rows in ordered.items()}

    def accuracies(penalty: float) -> list[float]:
        linear = torch.nn.Linear(x["train"].shape[1], y["train"].shape[1])
        optimizer = torch.optim.LBFGS(linear.parameters(), max_iter=200, line_search_fn="strong_wolfe")

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            loss = (
                F.cross_entropy(linear(x["train"]), y["train"], reduction="sum")
                + penalty * linear.weight.square().sum()
            )
            loss.backward()
            return loss

        optimizer.step(closure)
        return [
            (linear(x[name]).argmax(dim=1) == y[name].argmax(dim=1)).float().mean().item() for name in ("val", "test")
        ]

    torch.manual_seed(0)
    val, test = max(map(accuracies, (0.1, 0.03, 0.01, 0.003)), key=lambda both: both[0])
    print(f"RESULT logistic regression on the frozen encoder: val {val:.1%}, test {test:.1%}", flush=True)


@torch.no_grad()
def _against_transformers(run: Path, rows: list[Question]) -> None:
    """The trained encoder's states, packed here and alone there; then the speed of a classifier on that encoder."""
    folder, texts = str(run / "model" / "encoder"), [one.state for one in rows]
    opened, states = open_decision_model(run / "model", Config()), []
    opened.model.heads.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    opened.model.eval()(batch := opened.collator.collate(rows[:16]))
    plain = load_from_transformers("AutoModel", folder, "encoder")
    places = [batch.memory[i][batch.memory[i] >= 0] for i in range(16)]
    alone = [plain(**opened.tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts[:16]]
    gap = max((states[0][own] - theirs).abs().max() for own, theirs in zip(places, alone, strict=True))
    print(f"RESULT the encoder's states differ from those of transformers by {gap:.1g}")

    classifier = load_from_transformers("AutoModelForSequenceClassification", folder, "", num_labels=len(rows[0].names))
    pipeline = transformers.pipeline("text-classification", classifier, tokenizer=opened.tokenizer, top_k=None)
    decider, by_length = Decider(run, "cpu"), sorted(texts, key=lambda text: len(opened.tokenizer.encode(text)))
    calls = {
        "Decider": partial(decider.predict, [{"state": text} for text in texts]),
        "pipeline": partial(pipeline, texts, batch_size=32),
        "pipeline on rows sorted by length": partial(pipeline, by_length, batch_size=32),
    }
    for name, call in calls.items():
        print(f"RESULT {name}: {len(texts) / min(timeit.repeat(call, number=1, repeat=2)):.0f} rows/s", flush=True)


def _write_facts(source: Path, path: Path) -> None:
    """States of real sentences, with one made-up sentence near the end. It has none of the options' words."""
    rng = random.Random(0)
    words = " ".join(json.loads(line)["sentence1"] for line in source.read_text().splitlines()[::15]).split()
    facts = {True: ("was approved", "went through", "was paid out"), False: ("was denied", "failed", "was cancelled")}
    rows = []
    for label in (True, False) * 400:
        start = rng.randrange(len(words) - 80)
        state = f"{' '.join(words[start : start + 75])}. The refund {rng.choice(facts[label])}."
        rows.append({"state": state, "question": "Did the customer get the money?", "type": "boolean", "label": label})
    write_jsonl(path, rows)


def main() -> None:
    data, work = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
    work.mkdir(parents=True, exist_ok=True)
    for job in sys.argv[3:] or _JOBS:
        (name, settings), run, start = _JOBS[job], work / job, time.perf_counter()
        if not name:
            _write_facts(data / "breaking_nli" / "dataset.jsonl", work / "facts.jsonl")
        size = "base" if job == "banking_modernbert" else "small"
        configs = [f"config/decision_{size}.py", *["config/decision_labels.py"] * (name == "banking77")]
        run_script(
            "train_decision.py",
            *configs,
            data_dir=data / name if name else work / "facts.jsonl",
            out_dir=run,
            **settings,
        )
        (result,) = read_json(run / "calibration.json")["test"].values()
        shown = result if len(result["by_label"]) < 10 else funcy.omit(result, ["by_label"])
        print(f"RESULT {job}, in {(time.perf_counter() - start) / 60:.1f} minutes: {json.dumps(shown)}", flush=True)
        if job in ("banking", "nli"):
            _shuffling(run, _parts(run)["test"])
        if job in ("banking", "banking_mpnet"):
            _frozen_baseline(read_json(run / "config.json")["encoder"], _parts(run))
        if name == "banking77":
            _against_transformers(run, _parts(run)["val"][: 1000 if job == "banking" else 256])


if __name__ == "__main__":
    main()

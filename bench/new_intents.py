"""Answer among 20 of Banking77's intents that training never saw, from their names alone.

$ python -m bench.new_intents BANKING77_TRAIN.csv WORK_FOLDER val|test [flags for train_decision.py]

Ten further intents are the val rows, which choose settings and fit each method's temperature. `val` stops at those.
"""

import csv
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import funcy
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.common import fast_dtype, read_metrics, run_script
from utils.decision.calibration import Scored, fit, measures
from utils.decision.decider import Decider
from utils.files import read_json, write_jsonl
from utils.hub import load_from_transformers

_Rows = list[dict[str, Any]]
_Method = Callable[[list[str], list[str]], Tensor]  # texts, names -> (texts, names) of logits
_N_FOR_NLI = {"val": 60, "test": 200}  # it needs a pass for each option


def _split(table: Path) -> dict[str, _Rows]:
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    rng, names = random.Random(0), sorted({row["category"] for row in rows})
    rng.shuffle(names)
    rng.shuffle(rows)
    return {
        split: [
            {"state": row["text"], "label": row["category"], "options": own, "split": split}
            for row in rows
            if row["category"] in own
        ]
        for split, own in {"test": names[:20], "val": names[20:30], "train": names[30:]}.items()
    }


def _ours(run: Path) -> _Method:
    decider = Decider(run, "cpu")

    def logits(texts: list[str], names: list[str]) -> Tensor:
        answers = decider.predict({"state": text, "options": names} for text in texts)
        return torch.tensor([list(one["probabilities"].values()) for one in answers], dtype=torch.float64).log()

    return logits


def _cosine(name: str) -> _Method:
    encoder, tokenizer = (load_from_transformers(kind, name, "encoder") for kind in ("AutoModel", "AutoTokenizer"))

    def embed(texts: list[str]) -> Tensor:
        inputs = tokenizer([text.replace("_", " ") for text in texts], padding=True, return_tensors="pt")
        return F.normalize((encoder(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(dim=1))

    return lambda texts, names: 20 * torch.cat(funcy.lmap(embed, funcy.chunks(32, texts))) @ embed(names).T


def _nli(name: str) -> _Method:
    """As the zero-shot pipeline of transformers scores, but in bfloat16 where that is faster."""
    model = load_from_transformers("AutoModelForSequenceClassification", name, "nli", dtype=fast_dtype())
    tokenizer = load_from_transformers("AutoTokenizer", name, "nli")

    def entailments(text: str, names: list[str]) -> Tensor:
        claims = [f"This example is {name.replace('_', ' ')}." for name in names]
        inputs = tokenizer([text] * len(names), claims, padding=True, return_tensors="pt")
        return model(**inputs).logits[:, model.config.label2id["entailment"]].float()

    return lambda texts, names: torch.stack([entailments(text, names) for text in texts])


@torch.no_grad()
def _score(method: _Method, rows: _Rows) -> tuple[list[Scored], float]:
    """Also rows a second."""
    rows, names, start = sorted(rows, key=lambda row: len(row["state"])), rows[0]["options"], time.perf_counter()
    logits = method([row["state"] for row in rows], names).tolist()
    scored = [
        Scored("choice", own, 0.0, [float(name == row["label"]) for name in names], row["label"], False)
        for row, own in zip(rows, logits, strict=True)
    ]
    return scored, len(rows) / (time.perf_counter() - start)


def main() -> None:
    table, work, split, *flags = sys.argv[1:]
    parts, data, run = _split(Path(table)), Path(work, "rows.jsonl"), Path(work, "".join(["run", *flags]))
    Path(work).mkdir(parents=True, exist_ok=True)
    if not data.exists():
        write_jsonl(data, parts["train"] + parts["val"] + [parts["val"][0] | {"split": "test"}])
    configs = ("config/decision_small.py", "config/decision_labels.py", "config/decision_new_labels.py")
    run_script("train_decision.py", *configs, *flags, data_dir=data, out_dir=run, report=False)
    print(
        "val accuracy in training:", [round(row["val/accuracy"], 3) for row in read_metrics(run) if "val/loss" in row]
    )
    methods = {"ours": _ours(run), "cosine": _cosine(read_json(run / "config.json")["encoder"])}
    for name, method in (methods | ({"NLI": _nli("facebook/bart-large-mnli")} if split == "test" else {})).items():
        calibration = fit(_score(method, parts["val"][: _N_FOR_NLI["val"] if name == "NLI" else None])[0])
        for n_rows in [_N_FOR_NLI[split]] * (split == "test") + [None] * (name != "NLI"):
            scored, speed = _score(method, parts[split][:n_rows])
            figures = measures(scored, {"choice": calibration})["choice"]["after"]
            shown = {key: round(figures[key], 3) for key in ("accuracy", "log_loss", "calibration_error")}
            print(f"RESULT {name}, {len(scored)} {split} rows: {shown}, {speed:.1f} rows/s", flush=True)


if __name__ == "__main__":
    main()

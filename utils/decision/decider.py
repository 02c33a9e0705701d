"""A stored decision model, ready to answer: from Python, and for evaluate.py on a file of rows."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import funcy
import numpy as np
import torch

from ..errors import UserError, at
from ..files import atomic
from ..model_files import find_model
from ..resuming import progress_bar
from ..settings import Config
from ..train.order import BatchSampler
from ..train.ranks import Ranks, pick_device
from .batch import Tokens
from .calibration import Calibration, Scored, measures
from .examples import Budget
from .questions import Question, QuestionReader
from .task import open_decision_model

_BUDGET, _MAX_ROWS, ROWS_AT_ONCE = (32_768, 1 << 24), 64, 1024


class Decider:
    """Decider("out/decision").predict([{"state": "...", "question": "...", "options": ["a", "b"]}])"""

    def __init__(self, checkpoint: str | os.PathLike[str], device: str = "auto") -> None:
        self._scorer = Scorer(os.fspath(checkpoint), pick_device(device))

    def predict(self, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """For each row: its answer, the probabilities by option, and the chance that the answer is right."""
        scorer, reader = self._scorer, self._scorer.reader()
        questions = ((f"row {n}", reader.parse(f"row {n}", row)) for n, row in enumerate(rows, 1))
        return [
            scorer.prediction(question, scored)
            for some in funcy.chunks(ROWS_AT_ONCE, questions)
            for (_, question), scored in zip(some, scorer.score(some), strict=True)
        ]


class Scorer:
    def __init__(self, checkpoint: str, device: torch.device, dtype: str = "float32") -> None:
        opened = open_decision_model(find_model(checkpoint, "checkpoint"), Config())
        self._model, self._collator, self.card = opened.model.to(device).eval(), opened.collator, opened.card
        self._device, self._dtype = device, dtype
        self.calibrations = {kind: Calibration(**values) for kind, values in opened.card["calibration"].items()}

    def reader(self, renames: dict[str, str] | None = None, encoding: str | None = None) -> QuestionReader:
        return QuestionReader(**self.card["defaults"], renames=renames or {}, encoding=encoding)

    @torch.no_grad()
    def score(self, questions: Sequence[tuple[str, Question]]) -> list[Scored]:
        """Each comes with its place in a file, for messages."""
        encoded, scored = [], {}
        for origin, question in questions:
            with at(origin):
                encoded.append(self._collator.encode(question))
        for places in self._batches(encoded):
            rows = [questions[i][1] for i in places]
            with torch.autocast(self._device.type, getattr(torch, self._dtype), enabled=self._dtype != "float32"):
                outputs = self._model(self._collator.collate(rows).to(self._device))
            for i, row, logits, confidence in zip(places, rows, *(x.tolist() for x in outputs.values()), strict=True):
                label = row.names[np.argmax(row.target)] if row.target else None
                scored[i] = Scored(row.type, logits[: len(row.names)], confidence, row.target, label, encoded[i].is_cut)
        return [scored[i] for i in range(len(questions))]

    def _batches(self, encoded: list[Tokens]) -> list[np.ndarray]:
        """One list of options that stand apart is encoded once for a batch, and costs each row only its markers."""
        size, config = self._collator.size, self._collator.config
        is_shared = config.options_apart and all(one.option_groups == encoded[0].option_groups for one in encoded)
        sizes = [size(one, False) + sum(map(len, one.option_groups)) if is_shared else size(one) for one in encoded]
        chunk_sizes = [sum(map(len, one.chunks)) for one in encoded]
        sampler = BatchSampler(0, 1, _MAX_ROWS * (4 if is_shared else 1), Budget(*_BUDGET, config.max_length).fits)
        return sampler.micro_batches(np.arange(len(encoded)), np.add(sizes, chunk_sizes))

    def prediction(self, question: Question, scored: Scored) -> dict[str, Any]:
        raw = (torch.tensor(x, dtype=torch.float64) for x in (scored.logits, scored.confidence))
        log_p, confidence = self.calibrations.get(scored.type, Calibration()).apply(*raw)
        p = log_p.exp().numpy()
        return {
            "answer": question.names[p.argmax()],
            "probabilities": dict(zip(question.names, p.tolist(), strict=True)),
            "confidence": float(confidence),
            **({"expected_place": float(p @ np.arange(len(p)))} if scored.type == "score" else {}),
            "is_calibrated": scored.type in self.calibrations,
            "state_is_cut": scored.is_cut,
        }


def score_on_ranks(scorer: Scorer, questions: list[tuple[str, Question]], ranks: Ranks) -> list[Scored]:
    return funcy.lcat(ranks.map(scorer.score, funcy.lchunks(-(-len(questions) // ranks.size), questions)))


def evaluate_tables(
    scorer: Scorer, reader: QuestionReader, tables: list[Path], out: Path | None, ranks: Ranks
) -> dict[str, Any]:
    """Predictions go to `out`. With none, those of rows without a label are printed."""
    labelled, n_rows, n_cut, uncalibrated = list[Scored](), 0, 0, set[str]()
    with ExitStack() as files:
        file = files.enter_context(files.enter_context(atomic(out)).open("w")) if out and ranks.is_main else sys.stdout
        rows = progress_bar(reader.read(tables), "scoring", "rows", disable=not ranks.is_main)
        for some in funcy.chunks(ROWS_AT_ONCE * ranks.size, iter(rows)):
            scores = score_on_ranks(scorer, [(origin, question) for origin, _, question in some], ranks)
            for (origin, fields, question), scored in zip(some, scores, strict=True):
                if ranks.is_main and (out or not question.target):
                    row = {"row": origin, **funcy.project(fields, ["id"]), **scorer.prediction(question, scored)}
                    print(json.dumps(row, default=str), file=file)
            labelled += [scored for scored in scores if scored.target]
            n_rows, n_cut = n_rows + len(scores), n_cut + sum(scored.is_cut for scored in scores)
            uncalibrated |= {scored.type for scored in scores} - scorer.calibrations.keys()
        if not n_rows:
            raise UserError(f"{tables[0]} holds no rows. Check the path.")
    if uncalibrated and ranks.is_main:
        print(f"warning: the model isn't calibrated for {', '.join(sorted(uncalibrated))} rows", file=sys.stderr)
    return {
        "rows": n_rows,
        "labelled_rows": len(labelled),
        "cut_states": n_cut,
        "by_type": measures(labelled, scorer.calibrations),
    }

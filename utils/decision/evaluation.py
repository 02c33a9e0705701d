"""evaluate.py's work on a decision model: predictions for a file of rows, and figures for those with a label."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import funcy

from utils.decision.calibration import Scored, measures
from utils.decision.decider import ROWS_AT_ONCE, Scorer
from utils.decision.questions import Question, QuestionReader
from utils.errors import UserError
from utils.files import atomic
from utils.progress_bar import progress_bar
from utils.train.ranks import Ranks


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

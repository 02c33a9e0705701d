"""scores.jsonl, which is written as the scoring goes, and from which an interrupted one goes on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import funcy

from ..data.samples import RECORDING_FIELDS, SCORE_FIELDS, Sample
from ..errors import UserError
from ..files import check_format, fingerprint, hash_file, write_jsonl
from ..resuming import read_lines, work_off
from ..train.ranks import Ranks
from .judges import Rewards

_FORMAT = 1
Score = dict[str, Any]  # a row of scores.jsonl


def score_into_file(
    path: Path, samples: Sequence[Sample], folder: Path, rewards: Rewards, batch_size: int, ranks: Ranks, reuse: bool
) -> list[Score]:
    """Every rank calls this, and gets every score. New rows are appended to `path`, whose old ones stay."""

    def key(sample: Sample) -> str:
        files = (folder / sample[name] for name in RECORDING_FIELDS if sample.get(name))
        return fingerprint([rewards.fingerprint, sample, [file.is_file() and hash_file(file) for file in files]])

    def stored() -> dict[str, Score]:
        rows = list(read_lines(path))
        check_format(path, max((row.get("format", _FORMAT) for row in rows), default=_FORMAT), _FORMAT)
        if rows and not reuse:  # or a run that is stopped would leave old scores among the new
            rows = [funcy.omit(row, ["scored"]) for row in rows]
            write_jsonl(path, rows)
        return {row["scored"]: row for row in rows if "scored" in row}

    def score(places: list[int]) -> list[Score]:
        scored, error = _score_up_to_a_fault([samples[i] for i in places], folder, rewards)
        faults.extend(filter(None, [error]))
        rows = zip(scored, places, strict=False)
        return [{"format": _FORMAT, **funcy.project(one, ["id", *SCORE_FIELDS]), "scored": keys[i]} for one, i in rows]

    keys, known, faults = ranks.on_main(lambda: funcy.lmap(key, samples)), ranks.on_main(stored), list[UserError]()
    to_do = [i for i, key in enumerate(keys) if key not in known]
    if len(to_do) < len(keys):
        ranks.say(f"{len(keys) - len(to_do):,} samples have their scores already; --overwrite=True scores them again")
    for rows in work_off(path, funcy.lchunks(batch_size, to_do), score, ranks, "scoring"):
        known |= {row["scored"]: row for row in rows}
        if error := funcy.first(funcy.cat(ranks.gather(faults))):
            n_kept = sum(key in known for key in keys)
            raise UserError(f"{error} The {n_kept:,} scores before it are kept in {path}." if n_kept else str(error))
    return [known[key] for key in keys]


def describe_scores(scores: Sequence[Score]) -> Iterator[str]:
    yield f"mean reward {sum(score['reward'] for score in scores) / len(scores):.4f}"
    if len(scores[0]["rewards"]) > 1:
        for name in scores[0]["rewards"]:
            yield f"  {name} {sum(score['rewards'][name] for score in scores) / len(scores):.4f}"
    if flaws := Counter(score["flaw"] for score in scores if "flaw" in score):
        counts = ", ".join(f"{flaw}: {n:,}" for flaw, n in flaws.items())
        yield f"{flaws.total():,} of {len(scores):,} samples are flawed, and rank below the others ({counts})"


def _score_up_to_a_fault(batch: list[Sample], folder: Path, rewards: Rewards) -> tuple[list[Sample], UserError | None]:
    """A batch that fails is scored one by one, which finds the sample at fault and saves those before it."""
    try:
        return rewards.score(batch, folder), None
    except UserError:
        scored: list[Sample] = []
    for sample in batch:
        try:
            scored += rewards.score([sample], folder)
        except UserError as error:
            is_named = f"sample {sample['id']}" in str(error)
            return scored, error if is_named else UserError(f"The sample {sample['id']} can't be scored. {error}")
    return scored, None

"""Turn samples into preference pairs, by a reward or by your own ears.

$ python rank.py --samples=out/samples --reward=wer:openai/whisper-base
$ torchrun --nproc_per_node=2 rank.py --reward=cer,speaker,quality --normalize_rewards=True
$ python rank.py --samples=out/samples --reward=human
$ python rank.py --samples=ratings.csv --reward=rating --min_margin=20
$ python rank.py --data_dir=data/pairs --reward=my_reward.py:score --out_dir=out/margins
"""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from configurator import Count, NonNegative, Positive, Whole, configure

import funcy

from utils.data.folder import hash_shards, open_data
from utils.data.samples import (
    RECORDING_FIELDS,
    SCORE_FIELDS,
    TABLE_FIELDS,
    Sample,
    prompt_groups,
    read_samples,
    unfinished_warning,
)
from utils.errors import UserError, as_typed, exit_on_user_error
from utils.files import (
    check_format,
    fingerprint,
    hash_file,
    is_ours,
    refuse_to_replace,
    sole_writer,
    write_jsonl,
)
from utils.layouts import layout_of_data, sample_of_row
from utils.pages.margins import MARGIN_FILES, write_filter, write_margins
from utils.preference.pairing import Ranking, pair_by_score, pair_row, spread_within_prompts
from utils.preference.votes import Ballot
from utils.prepare.records import renames_of
from utils.resuming import append_lines, read_lines, work_off
from utils.rewards.judges import Rewards, rating_fields, unread_settings
from utils.rewards.ratings import rated_once
from utils.rewards.settings import *
from utils.train.hardware import tune
from utils.train.ranks import Ranks, join_ranks

# samples and output
samples: str = "out/samples"  # a folder that sample.py wrote, or a file of rows like its samples.jsonl
columns: dict[str, str] | None = None  # for a table with other field names: prompt=THEIR_NAME,file_name=THEIR_NAME
out_dir: str | None = None  # gets pairs.jsonl, and scores.jsonl or votes.jsonl; None: the samples' folder
overwrite: bool = False  # score again the samples that have their scores
# pairs
pairs_per_prompt: Count | None = None  # at most; None: all of the better half against the worse half
min_margin: NonNegative = 0.0  # the least difference in reward that makes a pair
normalize_rewards: bool = False  # divide each reward by its standard deviation within prompts, before the weights
win_on_all: bool = False  # the chosen side must score higher on every reward
# the listening page, with --reward=human
listeners_per_pair: Count = 1  # who hear each pair; the majority decides
port: Whole = 8765  # on 127.0.0.1; 0: any free one
seed: Whole = 1337  # of the order and the sides
# pairs that are prepared already
data_dir: str | None = None  # judge its training pairs, in place of samples; out_dir gets their margins, and a page
filtered_indices_path: str | None = None  # gets the filter of those whose chosen side wins by min_margin
# hardware
batch_size: Count = 64  # samples at once, on each rank
device: str = "auto"  # auto takes CUDA, then MPS, then the CPU
master_addr: str | None = None  # None: the launcher's choice
master_port: Count | None = None  # None: the launcher's choice
join_timeout_seconds: Positive = 300.0  # how long to wait for every rank at start-up

config = configure(globals())
_SCORES_FORMAT = 1
_RowOf = Callable[[Sample, Sample], Sample]  # chosen, rejected -> a row of pairs.jsonl


@exit_on_user_error()
def main() -> None:
    _check_settings()
    with config.call(join_ranks) as ranks:
        if data_dir:
            _judge_prepared_pairs(Path(data_dir), ranks)
        else:
            _write_pairs(ranks)


def _write_pairs(ranks: Ranks) -> None:
    folder, source, candidates = read_samples(Path(samples), renames_of(columns, TABLE_FIELDS))
    target = Path(out_dir or folder)
    if "coding" not in source and any("codes" in one for one in candidates):
        raise UserError(f"These samples have codes, and {folder} has no config.json to say whose. Copy it beside them.")
    if warning := unfinished_warning(source, len(candidates)):
        ranks.say(warning)
    for field in rating_fields(reward) if reward != ["human"] else ():
        candidates = rated_once(candidates, field)
    if n_joined := sum(map(_is_joined, candidates)):
        ranks.say(f"note: {n_joined:,} samples are joined from several sentences, and make no pair: see by_sentence")
    row_of = funcy.partial(pair_row, source=source, audio_folder=os.path.relpath(folder, target))
    with sole_writer(target, active=ranks.is_main):
        ranks.on_main(lambda: _require_ours(target))
        rank_by = _by_ear if reward == ["human"] else _by_reward
        n_pairs = rank_by(candidates, folder, target, row_of, ranks)
    ranks.say(f"{n_pairs:,} pairs from {len(candidates):,} samples. Prepare them with:")
    ranks.say("  " + as_typed("prepare_memmap.py", f"--input={target}/pairs.jsonl", "--out_dir=data/pairs"))
    if reward == ["human"]:
        ranks.say(f"Or learn a reward from them:\n  {_learning_command(target)}")


def _learning_command(target: Path) -> str:
    return as_typed("learn_reward.py", f"--pairs={target}/pairs.jsonl", "--out_dir=out/reward")


def _is_joined(sample: Sample) -> bool:
    """Then it isn't one row that the model wrote."""
    return "sentence_frames" in sample


def _by_reward(candidates: Sequence[Sample], folder: Path, target: Path, row_of: _RowOf, ranks: Ranks) -> int:
    rewards = _rewards(ranks)
    scores = _score_into_file(target / "scores.jsonl", candidates, folder, rewards, ranks)
    groups = prompt_groups(candidates)
    ranking = _ranking(scores, rewards, groups, ranks)
    ranks.on_main(lambda: write_jsonl(target / "scores.jsonl", scores))  # the totals may have other weights now
    single = (group for group in groups if not _is_joined(candidates[group[0]]))
    pairs = [
        pair for group in single for pair in pair_by_score(ranking.totals, group, ranking.beats)[:pairs_per_prompt]
    ]
    if not pairs:
        looser = "lower min_margin, or leave out win_on_all" if win_on_all else "or lower min_margin"
        raise UserError(
            f"No pair was made: a prompt needs two samples that don't tie. Sample more, {looser}. The scores are in "
            f"{target / 'scores.jsonl'}."
        )

    def scored(i: int) -> Sample:
        return candidates[i] | {"reward": scores[i]["reward"]}

    rows = (row_of(scored(chosen), scored(rejected)) | {"ranked_by": reward} for chosen, rejected in pairs)
    ranks.on_main(lambda: write_jsonl(target / "pairs.jsonl", rows))
    return len(pairs)


def _score_into_file(
    path: Path, candidates: Sequence[Sample], folder: Path, rewards: Rewards, ranks: Ranks
) -> list[Sample]:
    """Every rank gets every score. New ones are appended to `path`, from which an interrupted scoring goes on."""
    faults: list[UserError] = []

    def key(sample: Sample) -> str:
        files = (folder / sample[name] for name in RECORDING_FIELDS if sample.get(name))
        return fingerprint([rewards.fingerprint, sample, [file.is_file() and hash_file(file) for file in files]])

    def score(places: list[int]) -> list[Sample]:
        scored, fault = _score_up_to_a_fault([candidates[i] for i in places], folder, rewards)
        if fault:
            faults.append(fault)
        return [
            {"format": _SCORES_FORMAT, **funcy.project(one, ["id", *SCORE_FIELDS]), "scored": keys[i]}
            for one, i in zip(scored, places, strict=False)
        ]

    keys = ranks.on_main(lambda: funcy.lmap(key, candidates))
    known = ranks.on_main(lambda: _stored_scores(path))
    to_do = [i for i, key in enumerate(keys) if key not in known]
    if len(to_do) < len(keys):
        ranks.say(f"{len(keys) - len(to_do):,} samples have their scores already; --overwrite=True scores them again")
    for rows in work_off(path, funcy.lchunks(batch_size, to_do), score, ranks, "scoring"):
        known |= {row["scored"]: row for row in rows}
        if error := funcy.first(funcy.cat(ranks.gather(faults))):
            n_kept = sum(key in known for key in keys)
            raise UserError(f"{error} The {n_kept:,} scores before it are kept in {path}." if n_kept else str(error))
    return [known[key] for key in keys]


def _stored_scores(path: Path) -> dict[str, Sample]:
    rows = list(read_lines(path))
    for row in rows:
        check_format(path, row.get("format", _SCORES_FORMAT), _SCORES_FORMAT)
    if rows and overwrite:  # or a run that is stopped would leave old scores among the new
        rows = [funcy.omit(row, ["scored"]) for row in rows]
        write_jsonl(path, rows)
    return {row["scored"]: row for row in rows if "scored" in row}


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


def _by_ear(candidates: Sequence[Sample], folder: Path, target: Path, row_of: _RowOf, ranks: Ranks) -> int:
    from utils.pages.listening import make_server  # a reward needs no web server

    if ranks.size > 1:
        raise UserError("The listening page is one process. Start it with python, not under torchrun or srun.")
    if any(map(_is_joined, candidates)):
        candidates = funcy.lremove(_is_joined, candidates)
    ballot = Ballot(candidates, target / "votes.jsonl", pairs_per_prompt, seed, listeners_per_pair)
    saved: list[tuple[tuple[int, int], tuple[int, int]]] = []

    def save_pairs() -> None:
        pairs = list(ballot.decided().items())
        n_kept = len(saved) if saved == pairs[: len(saved)] else 0
        rows = (
            row_of(candidates[chosen], candidates[rejected]) | {"chosen_votes": n_for, "rejected_votes": n_against}
            for (chosen, rejected), (n_for, n_against) in pairs[n_kept:]
        )
        (append_lines if n_kept else write_jsonl)(target / "pairs.jsonl", rows)
        saved[:] = pairs

    server = make_server(ballot, folder, port, save_pairs, _learning_command(target))
    if (target / "votes.jsonl").exists():
        save_pairs()
    print(f"Open http://127.0.0.1:{server.port}/ to vote, and press Ctrl-C here when done.", flush=True)
    server.serve_forever()
    print(ballot.summary())
    if not ballot.decided():
        raise UserError("No pair was made, since no vote prefers a side. Run the same command again to go on.")
    saved.clear()
    save_pairs()
    return len(saved)


def _judge_prepared_pairs(folder: Path, ranks: Ranks) -> None:
    if filtered_indices_path and not is_ours(Path(filtered_indices_path), "train"):
        refuse_to_replace([Path(filtered_indices_path)], "filtered_indices_path")
    if out_dir and not is_ours(Path(out_dir) / "margins.jsonl"):
        refuse_to_replace(Path(out_dir) / name for name in MARGIN_FILES)
    data = open_data(folder, ranks.on_main(lambda: hash_shards(folder)))
    if data.kind != "pairs" or not data.splits["train"]:
        raise UserError(f"{folder} holds no pairs, and a filter keeps the training pairs that a reward agrees with.")
    rewards, codec = _rewards(ranks), layout_of_data(data.streams, data.processor).player

    def score(places: range) -> list[Sample]:
        scored = rewards.score([sample_of_row(data, "train", i) for i in places], codec=codec)
        return [funcy.project(one, SCORE_FIELDS) for one in scored]

    rows = range(len(data.splits["train"]))
    scores = funcy.lcat(ranks.map(score, funcy.lchunks(batch_size, rows)))
    ranking = _ranking(scores, rewards, [[rejected, rejected + 1] for rejected in rows[::2]], ranks)
    margins = {row: float(ranking.totals[row + 1] - ranking.totals[row]) for row in rows[::2]}
    kept = [row for row in margins if ranking.beats(chosen=row + 1, rejected=row)]
    if out_dir:
        with sole_writer(Path(out_dir), active=ranks.is_main):
            page = funcy.partial(write_margins, Path(out_dir), data, "train", margins, kept, config, config.given)
            ranks.say(ranks.on_main(page))
    if filtered_indices_path:
        if not kept:
            raise UserError(
                f"The reward agrees with none of the {len(margins):,} pairs. Lower min_margin, or check it."
            )
        path = Path(filtered_indices_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        ranks.on_main(lambda: write_filter(path, kept))
        ranks.say(f"kept {len(kept):,} of {len(margins):,} pairs; use {shlex.quote(f'--filtered_indices_path={path}')}")


def _rewards(ranks: Ranks) -> Rewards:
    tune(ranks.device, "float32")
    return config.call(Rewards, reward, ranks.device)


def _ranking(scores: list[Sample], rewards: Rewards, groups: list[list[int]], ranks: Ranks) -> Ranking:
    """This also gives each score its final total."""
    rewards.dock_early_stops(scores, groups)
    weights = dict(rewards.weights)
    if normalize_rewards:
        for name in weights:
            spread = spread_within_prompts(scores, name, groups)
            weights[name] /= spread
            ranks.say(f"{name} is divided by {spread:.4g}")
    ranking = Ranking(scores, weights, min_margin, win_on_all)
    for score, total in zip(scores, ranking.totals.tolist(), strict=True):
        score["reward"] = total
    ranks.say(f"mean reward {ranking.totals.mean():.4f}")
    if len(weights) > 1:
        for name in weights:
            ranks.say(f"  {name} {sum(score['rewards'][name] for score in scores) / len(scores):.4f}")
    if flaws := Counter(score["flaw"] for score in scores if "flaw" in score):
        counts = ", ".join(f"{flaw}: {n:,}" for flaw, n in flaws.items())
        ranks.say(f"{flaws.total():,} of {len(scores):,} samples are flawed, and rank below the others ({counts})")
    return ranking


def _require_ours(folder: Path) -> None:
    """Our pairs come with scores or with votes."""
    scores = folder / "scores.jsonl"
    votes = folder / "votes.jsonl"
    pairs = folder / "pairs.jsonl"
    refuse_to_replace(record for record in (scores, votes) if not is_ours(record))
    if not is_ours(scores) and not is_ours(votes):
        refuse_to_replace([pairs])
    are_voted = {votes.exists() and "ranked_by" not in row for row in read_lines(pairs)}
    if reward == ["human"] and False in are_voted:
        raise UserError(f"{pairs} was made by a reward, and votes won't replace it. Give them another out_dir.")
    if reward != ["human"] and True in are_voted:
        raise UserError(f"{pairs} was made from listeners' votes, and a reward won't replace it. Give another out_dir.")


def _check_settings() -> None:
    if data_dir and not (out_dir or filtered_indices_path):
        raise UserError("Say where the judged pairs go: out_dir for their margins, or filtered_indices_path.")
    if filtered_indices_path and not data_dir:
        raise UserError("data_dir and filtered_indices_path go together: the folder to judge, and the file to write.")
    if reward == ["human"]:
        for_scores = ["overwrite", "min_margin", "normalize_rewards", "win_on_all", "batch_size", "device", "data_dir"]
        config.refuse([*unread_settings(None), *for_scores], "reward=human")
    else:
        config.refuse(unread_settings(reward), "no reward that is named reads it")
        config.refuse(["port", "seed", "listeners_per_pair"], "only the listening page reads it")
    if data_dir:
        config.refuse(["samples", "columns", "overwrite", "pairs_per_prompt"], "data_dir's pairs are judged")


if __name__ == "__main__":
    main()

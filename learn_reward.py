"""Learn a reward from pairs or votes, which can then judge any number of new samples.

$ python learn_reward.py --pairs=out/samples/pairs.jsonl --out_dir=out/reward
$ python train_grpo.py config/grpo_votes.py --prompts=prompts.txt --reward=learnt:out/reward
"""

import random
import shlex
from pathlib import Path
from typing import Literal

from configurator import configure

import funcy
import torch

from utils import hub
from utils.audio.recordings import Clip, read_at_own_rate
from utils.data.samples import Sample, prompt_groups
from utils.data.tables import sound_rows
from utils.errors import UserError, at, exit_on_user_error
from utils.files import is_ours, refuse_to_replace, sole_writer
from utils.preference.comparison import mean_with_interval, verdict_of
from utils.prepare.records import KNOWN_FIELDS, Record, Side, number_of, renames_of
from utils.prepare.row_forms import records_of
from utils.resuming import progress_bar
from utils.rewards.learnt import ENCODERS, REWARD_FILE, LearntReward, features_of, fit_head, held_out_margins
from utils.train.hardware import tune
from utils.train.ranks import pick_device

pairs: list[str] | None = None  # files of them, from rank.py or in any layout of prepare_memmap.py
columns: dict[str, str] | None = None  # for other field names: prompt=THEIR_NAME,chosen=THEIR_NAME
encoding: str | None = None  # None: UTF-8
out_dir: str = "out/reward"  # gets reward.json, which replaces an earlier one
encoder: str | None = None  # a Whisper for recordings, or an encoder of text; None: whisper-tiny, or MiniLM
device: str = "auto"  # auto takes CUDA, then MPS, then the CPU

config = configure(globals())
_N_FOLDS = 10
_USUAL_VOTES = {"chosen_votes": 1, "rejected_votes": 0}


@exit_on_user_error()
def main() -> None:
    folder, records = Path(out_dir), _read_pairs()
    if not is_ours(folder / REWARD_FILE):
        refuse_to_replace([folder / REWARD_FILE])
    kind: Literal["audio", "text"] = "audio" if records[0].kind == "pairs of recordings" else "text"
    name = encoder or ENCODERS[kind]
    tune(pick_device(device), "float32")
    features = features_of(kind, name, pick_device(device))
    votes = torch.tensor([_votes(record) for record in records])

    @funcy.memoize(key_func=lambda record, side: str([record.prompt, side]))  # a sample may be in several pairs
    def encoded(record: Record, side: Side) -> torch.Tensor:
        return features(_as_sample(record, side))

    in_turn = progress_bar(records, "encoding", "pairs")
    sides = torch.stack([torch.stack([encoded(record, side) for side in record.sides]) for record in in_turn])
    differences = sides[:, 1] - sides[:, 0]  # (pairs, features)

    groups = _related(records)
    shuffled = random.Random(0).sample(groups, len(groups))
    folds = [funcy.lcat(shuffled[i::_N_FOLDS]) for i in range(min(_N_FOLDS, len(groups)))]
    is_right = (held_out_margins(differences, votes, folds).sign().numpy() + 1) / 2
    accuracy = mean_with_interval(is_right, groups)
    weights = fit_head(differences, votes)
    reward = LearntReward(
        kind=kind,
        encoder=name if hub.is_hub_id(name) else str(Path(name).resolve()),
        revision=hub.revisions.get(name),
        n_pairs=len(records),
        accuracy=accuracy["value"],
        interval=accuracy["interval"],
        is_better_than_chance=verdict_of(mean_with_interval(is_right - 0.5, groups), groups) == "better",
        weights=weights.tolist(),
        bias=-float((sides @ weights).mean()),
    )
    with sole_writer(folder):
        reward.save(folder)
    LearntReward.open(folder)  # which refuses one that is no better than chance
    print(f"The reward is learnt: {reward.summary}. Use it as {shlex.quote(f'--reward=learnt:{folder}')}")


def _read_pairs() -> list[Record]:
    if not pairs:
        raise UserError("Name the pairs to learn from: --pairs=out/samples/pairs.jsonl")
    records: list[Record] = []
    for path in map(Path, pairs):
        path = path / "pairs.jsonl" if path.is_dir() else path
        for origin, fields in sound_rows(path, encoding, KNOWN_FIELDS):
            with at(origin):
                # Without the model's own ids, a pair of samples is the sound or the text that people judged.
                record = records_of(origin, funcy.omit(fields, ["coding"]), path.parent, renames_of(columns))[0]
                if len(record.sides) != 2 or record.kind != (records or [record])[0].kind:
                    raise UserError("all rows must be pairs, and all of recordings or all of texts. Correct it.")
            records.append(record)
    if len(records) < _N_FOLDS:
        raise UserError(f"{len(records)} pairs are too few to learn from, and to test on. Get a hundred or more.")
    return records


def _related(records: list[Record]) -> list[list[int]]:
    """The places of the pairs that are held out together: those of a prompt, or if there is one prompt, each alone."""
    groups = prompt_groups({"prompt": record.topic} for record in records)
    return groups if len(groups) > 1 else [[i] for i in range(len(records))]


def _votes(record: Record) -> list[float]:
    """For the chosen side, and for the rejected one."""
    with at(record.origin):
        return [number_of(record.meta.get(name, usual), name) for name, usual in _USUAL_VOTES.items()]


def _as_sample(record: Record, side: Side) -> Sample:
    sample = {"id": record.origin, "prompt": record.prompt}
    if isinstance(side, Clip):
        with at(record.origin):
            audio, sample_rate = read_at_own_rate(side)
        return sample | {"audio": audio, "sample_rate": sample_rate}
    return sample | {"text": "\n".join(turn["content"] or "" for turn in side) if isinstance(side, list) else side}


if __name__ == "__main__":
    main()

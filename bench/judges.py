"""How well the speech rewards do their jobs, on real recordings.

$ python -m bench.judges words SENTENCES [--reward=wer:openai/whisper-base] [--clips=73]
$ python -m bench.judges speaker SPEAKERS [--reward=speaker:MODEL]
$ python -m bench.judges quality RATINGS [--reward=quality:MODEL]
$ python -m bench.judges learnt RATINGS

SENTENCES and SPEAKERS have a metadata.csv with a split column. RATINGS has a metadata.jsonl of file_name, utterance
and the listeners' score, from 0 to 100.
"""

import argparse
import csv
import itertools
import json
import tempfile
import time
from pathlib import Path

import funcy
import numpy as np
import torch

from bench.common import run_script
from utils.audio.recordings import Clip, read_recording
from utils.files import write_jsonl
from utils.rewards.judge import SAMPLE_RATE
from utils.rewards.judges import Rewards
from utils.rewards.voices import speaker_embedder
from utils.train.hardware import tune

_CPU = torch.device("cpu")


def spoilings(wave: np.ndarray, other: np.ndarray) -> dict[str, np.ndarray]:
    """`other` says another sentence."""
    return {
        "appended": np.concatenate([wave, other]),
        "repeated": np.concatenate([wave, wave]),
        "cut short": wave[: len(wave) // 2],
        "another sentence": other,
        "long silence": np.pad(wave, (0, 5 * SAMPLE_RATE)),
    }


def equal_error_rate(embeddings: torch.Tensor, speakers: list[str]) -> float:
    """Over every two clips."""
    first, second = np.triu_indices(len(speakers), 1)
    is_same = (np.array(speakers)[first] == np.array(speakers)[second])[
        np.argsort((embeddings @ embeddings.T).numpy()[first, second])
    ]
    false_rejects = np.cumsum(is_same) / is_same.sum()
    false_accepts = 1 - np.cumsum(~is_same) / (~is_same).sum()
    return float(np.maximum(false_rejects, false_accepts).min())


def _rows(folder: Path, split: str) -> list[dict[str, str]]:
    with (folder / "metadata.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["split"] == split]


def _wave(folder: Path, row: dict[str, str]) -> np.ndarray:
    return read_recording(Clip(folder / row["file_name"]), SAMPLE_RATE)


def _words(folder: Path, split: str, n_clips: int | None, rewards: Rewards) -> None:
    rows = funcy.ldistinct(_rows(folder, split), key=lambda row: row["text"])[:n_clips]
    waves = [_wave(folder, row) for row in rows]
    versions = [{"clean": wave} | spoilings(wave, waves[i - 1]) for i, wave in enumerate(waves)]
    scored = {}
    for kind in versions[0]:
        started = time.process_time()
        scored[kind] = rewards.score(
            [
                {"id": row["file_name"], "prompt": row["text"], "audio": clips[kind], "sample_rate": SAMPLE_RATE}
                for row, clips in zip(rows, versions, strict=True)
            ]
        )
        print(f"{kind}: {(time.process_time() - started) / len(rows):.2f} CPU seconds a clip")
        for name in rewards.weights:
            clean, spoiled = (np.array([one["rewards"][name] for one in scored[key]]) for key in ("clean", kind))
            print(f"  {name}: mean {spoiled.mean():.3f}, below the clean clip in {(spoiled < clean).sum()}/{len(rows)}")


def _speaker(folder: Path, split: str, model: str) -> None:
    rows = _rows(folder, split)
    embeddings = speaker_embedder(model, _CPU)([_wave(folder, row) for row in rows])
    speakers = [row["speaker"] for row in rows]
    rate = equal_error_rate(embeddings, speakers)
    print(f"equal error rate {rate:.1%}, on {len(rows)} clips of {len(set(speakers))} speakers")


def _quality(folder: Path, rewards: Rewards) -> None:
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    scored = rewards.score([row | {"id": row["file_name"]} for row in rows], folder)
    for label, is_same in (("of one utterance", True), ("of different utterances", False)):
        agreements = [
            better["reward"] > worse["reward"]
            for better, worse in itertools.permutations(scored, 2)
            if better["score"] - worse["score"] >= 20 and (better["utterance"] == worse["utterance"]) == is_same
        ]
        print(f"{np.mean(agreements):.1%} of {len(agreements)} pairs {label} are ordered as listeners did")


def _learnt(folder: Path) -> None:
    """On the same pairs as `_quality`. With eight utterances, learn_reward.py holds out one at a time."""
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    pairs = [
        {"prompt": better["utterance"]}
        | {
            f"{side}_audio": folder.resolve() / row["file_name"]
            for side, row in (("chosen", better), ("rejected", worse))
        }
        for better, worse in itertools.permutations(rows, 2)
        if better["score"] - worse["score"] >= 20 and better["utterance"] == worse["utterance"]
    ]
    with tempfile.TemporaryDirectory() as scratch:
        write_jsonl(Path(scratch) / "pairs.jsonl", pairs)
        run_script("learn_reward.py", pairs=scratch, out_dir=scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("words", "speaker", "quality", "learnt"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reward")
    parser.add_argument("--split", default="val")
    parser.add_argument("--clips", type=int)
    given = parser.parse_args()
    tune(_CPU, "float32")
    if given.job == "words":
        rewards = Rewards((given.reward or "wer,cer").split(","), _CPU)
        _words(given.folder, given.split, given.clips, rewards)
    elif given.job == "speaker":
        _speaker(given.folder, given.split, (given.reward or "speaker:resemblyzer").partition(":")[2])
    elif given.job == "learnt":
        _learnt(given.folder)
    else:
        _quality(given.folder, Rewards([given.reward or "quality"], _CPU))


if __name__ == "__main__":
    main()

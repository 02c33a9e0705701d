"""How far votes go: DPO on them alone, against GRPO on the reward that is learnt from them.

$ python -m bench.votes MUSIC_FOLDER SEED [100 300 1000]

MUSIC_FOLDER is an out_dir of make_music.py. The votes are model-labelled, and a fifth of them are flipped. The
listener is the melody rule without its chords, which the listening page doesn't play. The judge is that rule on the
notes that SwiftF0 hears.
"""

import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from bench.common import command, fast_dtype, run_script
from utils.audio.phrases import N_BARS, Note
from utils.data.samples import Sample, prompt_groups, read_samples
from utils.files import read_json, write_jsonl
from utils.preference.pairing import pair_row
from utils.resuming import read_lines
from utils.rewards.melody import chords_and_bar, melody_score

_FLIPPED = 0.2
_TWOS = ((0, 1), (2, 3), (0, 2), (1, 3))  # among a prompt's four samples
_SAMPLING = {"temperature": 0.8}
_DPO_EPOCHS = (5, 12)  # the control gets the better one, by the judge itself


class _AnyChord:
    tones = range(12)


def _liking(sample: Sample, heard: list[list[Any]]) -> float:
    chords: list[Any] = [_AnyChord] * N_BARS
    n_bars = len(sample["codes"]) / 25 / chords_and_bar(sample["prompt"])[1]
    return melody_score([Note(*note) for note in heard], chords, n_bars)


def _write_votes(samples_folder: Path, path: Path, n_votes: int, seed: int) -> None:
    _, source, samples = read_samples(samples_folder)
    scores = read_lines(samples_folder / "scores.jsonl")
    likings = [_liking(one, score["heard"]["harmonics"]) for one, score in zip(samples, scores, strict=True)]
    rng, rows = random.Random(seed), []
    for two in [[group[i] for i in two] for two in _TWOS for group in prompt_groups(samples)][:n_votes]:
        chosen, rejected = sorted(rng.sample(two, 2), key=likings.__getitem__, reverse=rng.random() >= _FLIPPED)
        rows.append(pair_row(samples[chosen], samples[rejected], source, str(samples_folder.resolve())))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_jsonl(path, rows)


def _judged(model: Path, folder: Path) -> float:
    out, asked = model / "judged_for_votes", {"prompts": folder / "prompts/test.jsonl", "num_samples": 4}
    run_script("compare.py", runs=model, **asked, **_SAMPLING, reward="melody:swiftf0", batch_size=200, out_dir=out)
    samples = read_samples(out / read_json(out / "comparison.json")["ranking"][0]["samples"])[2]
    return float(np.mean([_liking(one, one["heard"]["swiftf0"]) for one in samples]))


def main() -> None:
    folder, seed = Path(sys.argv[1]), int(sys.argv[2])
    start = {"preload_checkpoint": folder / "pretrained", "seed": seed, "report": False}
    base = _judged(folder / "pretrained", folder)
    for n_votes in map(int, sys.argv[3:] or ["100", "300", "1000"]):
        work = folder / f"votes_{n_votes}"
        _write_votes(folder / "round_1/samples", work / "pairs.jsonl", n_votes, seed)
        run_script("prepare_memmap.py", input=work / "pairs.jsonl", out_dir=work / "pairs", val_fraction=0)
        gains = []
        for epochs in _DPO_EPOCHS:
            tuned = work / f"dpo_{epochs}"
            run_script(
                "train_dpo.py", "config/dpo_tunes.py", **start, data_dir=work / "pairs", out_dir=tuned, epochs=epochs
            )
            gains.append(_judged(tuned, folder) - base)
        line = f"seed {seed}, {n_votes} votes: base {base:.1%}, DPO {max(gains):+.1%} (or {min(gains):+.1%})"
        if not (work / "reward.json").exists():
            subprocess.run(command("learn_reward.py", pairs=work, out_dir=work))  # it exits 2 at chance
        reward = read_json(work / "reward.json")
        line += f", held-out accuracy {reward['accuracy']:.1%}"
        if reward["is_better_than_chance"]:
            tuning = {"prompts": folder / "prompts/round_1.jsonl", "reward": f"learnt:{work}", "out_dir": work / "grpo"}
            run_script("train_grpo.py", "config/grpo_votes.py", **start, **tuning, val_fraction=0, dtype=fast_dtype())
            line += f", through the reward {_judged(work / 'grpo', folder) - base:+.1%}"
        print(line, flush=True)


if __name__ == "__main__":
    main()

"""`make music` on one seed, beside its controls. All start from one pretrained model, and get as many samples.

$ python -m bench.music TUNES WORK_FOLDER SEED [base dpo sft pretraining ipo grpo]

Each system's temperature is chosen on the val prompts, and its figures are of the test prompts. After a stop, the same
command goes on.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import funcy
import numpy as np

from bench.common import run_script
from utils.audio.phrases import INSTRUMENTS, N_BARS, Phrase
from utils.data.folder import is_data_folder, open_data
from utils.data.samples import Sample, read_samples
from utils.files import read_json
from utils.gpt.music import as_phrase, line_measures
from utils.preference.comparison import written_mean
from utils.prepare.rendering import split_phrases
from utils.prepare.scores import read_tunes, score_files
from utils.rewards.melody import chords_and_bar
from utils.text.tags import split_tags

_TUNERS = {
    "sft": "train_pretrain.py --batch_size=16 --epochs=2 --optimizer=muon --learning_rate=1e-3",
    "ipo": "train_dpo.py config/dpo_tunes.py --loss_type=ipo --dpo_beta=2",
}
# These steps take as long as the rounds do.
_MORE_PRETRAINING = "config/pretrain_tunes.py --start_from_codec=False --learning_rate=3e-3 --max_iters=1800"
_GRPO = "--reward=melody --batch_size=48 --learning_rate=3e-4 --val_fraction=0 --max_iters=200"  # 9,600 samples


def _tuned(system: str, folder: Path, seed: int) -> Path:
    start, rounds = folder / "pretrained", sorted(folder.glob("round_*"))
    quietly = [f"--seed={seed}", "--report=False"]
    if system in ("base", "dpo"):
        return start if system == "base" else rounds[-1] / "tuned"
    drawing = funcy.project(read_json(rounds[0] / "samples" / "config.json"), ["num_samples", "temperature"])
    out = folder / system
    if system == "pretraining":
        places = {"data_dir": folder / "data", "preload_checkpoint": start, "out_dir": out}
        run_script("train_pretrain.py", *_MORE_PRETRAINING.split(), *quietly, **places)
        return out
    tables = [folder / "prompts" / f"{one.name}.jsonl" for one in rounds]
    if system == "grpo":
        (folder / "grpo.jsonl").write_text("".join(table.read_text() for table in tables))
        places = {"prompts": folder / "grpo.jsonl", "preload_checkpoint": start, "out_dir": out}
        run_script("train_grpo.py", *_GRPO.split(), *quietly, **drawing, **places)
        return out
    for table in tables:
        own = out / table.stem
        pairs = rounds[0] / "pairs" if table is tables[0] else own / "pairs"
        if not is_data_folder(pairs, whole=True):
            run_script("sample.py", checkpoint=start, prompts=table, out_dir=own, seed=seed, batch_size=200, **drawing)
            run_script("rank.py", samples=own, reward="melody", pairs_per_prompt=1)
            run_script("prepare_memmap.py", input=own / "pairs.jsonl", out_dir=pairs, val_fraction=0)
        run_script(*_TUNERS[system].split(), *quietly, preload_checkpoint=start, data_dir=pairs, out_dir=own / "tuned")
        start = own / "tuned"
    return start


def _judged(model: Path, folder: Path, split: str, **settings: Any) -> tuple[dict[str, Any], Sequence[Sample]]:
    out = model / f"judged_{split}"
    run_script("compare.py", runs=model, prompts=folder / f"prompts/{split}.jsonl", out_dir=out, **settings)
    (row,) = read_json(out / "comparison.json")["ranking"]
    return row, read_samples(out / row["samples"])[2]


def _kept(samples: Sequence[Sample], data_dir: Path) -> dict[str, float]:
    """The instrument is told by naive Bayes on the first stream's codes."""
    data, names = open_data(data_dir, ""), list(INSTRUMENTS)
    counts = np.ones((len(names), data.streams["semantic_codebook_size"]))
    for number, meta in enumerate(data.metas["train"]):
        np.add.at(counts[names.index(meta["tags"][0])], data.splits["train"][number].frames[:, 0], 1)
    logp = np.log(counts / counts.sum(axis=1, keepdims=True))
    heard = [names[logp[:, np.array(one["codes"])[:, 0]].sum(axis=1).argmax()] for one in samples]
    tags = [split_tags(one["prompt"])[0] for one in samples]
    n_bars = np.array([len(one["codes"]) / 25 / chords_and_bar(one["prompt"])[1] for one in samples])
    rates = np.array([len(as_phrase(one).notes) / len(one["codes"]) for one in samples])
    is_fast = np.array([tempo == "fast" for _, tempo in tags])
    return {
        "Right instrument": float(np.mean([name == asked for name, (asked, _) in zip(heard, tags, strict=True)])),
        "Right length": float(np.mean(np.abs(n_bars / N_BARS - 1) < 0.05)),
        "Notes a second, fast over slow": rates[is_fast].mean() / rates[~is_fast].mean(),
    }


def _written(measures: dict[str, float]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in measures.items())


def main() -> None:
    tunes, seed = Path(sys.argv[1]), int(sys.argv[3])
    folder = Path(sys.argv[2]) / f"seed_{seed}"
    if not (folder / "report.html").exists():
        run_script("make_music.py", input=tunes, out_dir=folder, seed=seed, temperatures=0.85)
    splits: dict[str, list[Phrase]] = split_phrases(read_tunes(score_files(tunes), None)[0])
    lines = [f"real tunes: {_written(line_measures(splits['held-out tunes'], splits))}"]
    for system in sys.argv[4:] or ["base", "dpo", "sft", "pretraining", "ipo", "grpo"]:
        model = _tuned(system, folder, seed)
        best = _judged(model, folder, "val", reward="melody", temperatures="1,0.85,0.7,0.55", batch_size=200)[0]
        sampling = {"temperature": best["temperature"], "num_samples": 2, "batch_size": 200}
        row, samples = _judged(model, folder, "test", reward="melody:swiftf0", **sampling)
        measures = line_measures(funcy.lmap(as_phrase, samples), splits) | _kept(samples, folder / "data")
        score = written_mean(row["reward"], ".1%")
        lines.append(f"seed {seed}, {system} at {row['temperature']:g}: {score}, {_written(measures)}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

"""Both kinds of vision-language model on labelled photos and on videos. Accuracy is by free, greedy generation.

$ python -m bench.vision VISION WORK_FOLDER [fine] [coarse] [stages] [videos] [lora]

VISION has a metadata.jsonl with file_name, label, fine_label and split, and videos/ with its own. `stages` goes on from
`fine`. Test photos are the runs' held-out rows, and each run's last model is the one that is measured.
"""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import funcy

from bench.common import read_metrics, run_script
from utils.files import write_jsonl

_Rows = list[dict[str, Any]]
_QUESTION = "What is shown?"


def _read(path: Path) -> _Rows:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _rows(folder: Path) -> _Rows:
    return [row | {"file_name": str(folder / row["file_name"])} for row in _read(folder / "metadata.jsonl")]


def _train(run: Path, *configs: str, rows: _Rows | None = None, **settings: Any) -> list[dict[str, float]]:
    if rows:
        settings["data_dir"] = run.with_suffix(".jsonl")
        write_jsonl(settings["data_dir"], rows)
    start = time.perf_counter()
    run_script("train_vlm.py", *(f"config/{name}.py" for name in configs), out_dir=run, **settings)
    print(f"RESULT {run.name}: trained in {(time.perf_counter() - start) / 60:.1f} minutes", flush=True)
    return read_metrics(run)


def _accuracy(run: Path, name: str, photos: _Rows, question: str = _QUESTION) -> None:
    rows = [{"prompt": question, "image": row["file_name"], "label": row["label"]} for row in photos]
    write_jsonl(prompts := run.with_name(f"{name}_prompts.jsonl"), rows)
    samples = run.with_name(f"{name}_answers")
    run_script("sample.py", checkpoint=run, prompts=prompts, out_dir=samples, temperature=0, max_new_tokens=8)
    answers = [(row["label"].lower(), row["text"].lower()) for row in _read(samples / "samples.jsonl")]
    n_exact, n_named = sum(label == text for label, text in answers), sum(label in text for label, text in answers)
    print(f"RESULT {name}: of {len(answers)} answers, {n_exact} are the class, and {n_named} contain it", flush=True)


def _show(name: str, logged: list[dict[str, float]], *figures: str) -> None:
    for figure in figures:
        values = [row[figure] for row in logged if figure in row]
        print(f"RESULT {name}, {figure}: {values[0]:.6f} -> {values[-1]:.6f}", flush=True)


def _later_stages(photos: _Rows, work: Path) -> None:
    """Stage 2 asks for the variety. Stage 3 prefers it to another variety of the same class."""
    varieties, rng = funcy.group_values((row["label"], row["fine_label"]) for row in photos), random.Random(0)
    rows = [row | {"question": "Which kind?"} for row in photos if len(set(varieties[row["label"]])) > 1]
    quick = {"freeze_dino": True, "batch_size": 8, "eval_interval": 1000, "eval_iters": None}
    answered = [row | {"answer": row["fine_label"]} for row in rows]
    _train(work / "stage2", "vlm_stage2", rows=answered, preload_checkpoint=work / "fine", max_iters=12, **quick)
    pairs = [
        row
        | {
            "chosen": row["fine_label"],
            "rejected": rng.choice(sorted({*varieties[row["label"]]} - {row["fine_label"]})),
        }
        for row in rows
    ]
    logged = _train(
        work / "stage3", "vlm_stage3", rows=pairs, preload_checkpoint=work / "stage2", learning_rate=2e-5, **quick
    )
    _show("stage 3", logged, "val/loss", "val/reward_accuracy", "val/likelihood_accuracy")


def _videos(videos: _Rows, work: Path) -> None:
    """Five videos show only that the shipped stages run, with every part training."""
    asked = [row | {"question": "What is in the video?"} for row in videos]
    pairs = [
        row | {"chosen": row["label"], "rejected": other["label"]}
        for row, other in zip(asked, videos[-1:] + videos, strict=False)
    ]
    settings: dict[str, Any] = {"max_frames": 4, "max_total_frames": 8, "max_iters": 3, "log_interval": 1}
    for stage, rows in enumerate((videos, [row | {"answer": row["label"]} for row in asked], pairs), 1):
        logged = _train(run := work / f"videos{stage}", f"vlm_stage{stage}", rows=rows, **settings)
        _show(f"videos, stage {stage}", logged, "train/loss")
        settings["preload_checkpoint"] = run


def _lora(folder: Path, photos: _Rows, work: Path) -> None:
    question = "Name the grocery item in a word or two."
    both = {"data_dir": folder, "caption_prompt": question, "eval_iters": 8, "full_validation": False}
    first = both | {"max_pixels_single": 256 * 256}
    _train(work / "lora_0", "vlm_lora_a", **first | {"max_iters": 0, "eval_iters": 1, "report": False})
    _show("stage A", _train(work / "lora_a", "vlm_lora_a", **first, max_iters=36, learning_rate=1e-3), "val/loss")
    logged = _train(
        work / "lora_b", "vlm_lora_b", **both, preload_checkpoint=work / "lora_a", max_iters=2, report=False
    )
    _show("stage B", logged, "val/loss")
    for name in ("lora_0", "lora_a"):
        _accuracy(work / name, name, [row for row in photos if row["split"] == "test"], question)


def main() -> None:
    folder, work = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
    work.mkdir(parents=True, exist_ok=True)
    photos = _rows(folder)
    test = [row for row in photos if row["split"] == "test"]
    for job in sys.argv[3:] or ("fine", "coarse", "stages", "videos", "lora"):
        match job:
            case "fine" | "coarse":
                _train(work / job, "vlm_photos", data_dir=folder, coarse_only=job == "coarse")
                _accuracy(work / job, job, test)
            case "stages":
                _later_stages(photos, work)
            case "videos":
                _videos(_rows(folder / "videos"), work)
            case "lora":
                _lora(folder, photos, work)
            case _:
                sys.exit(__doc__)
        if job == "fine":
            others = random.Random(0).sample(test, len(test))
            swapped = [row | {"file_name": other["file_name"]} for row, other in zip(test, others, strict=True)]
            _accuracy(work / job, "wrong_photos", swapped)


if __name__ == "__main__":
    main()

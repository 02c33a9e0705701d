"""Both kinds of vision-language model on labelled photos and on videos. Accuracy is by free, greedy generation.

$ python -m bench.vision VISION WORK_FOLDER [fine] [coarse] [stages] [videos] [lora]

VISION has a metadata.jsonl with file_name, label and split, and videos/ with its own.
Test photos are the runs' held-out rows, and each run's last model is the one that is measured.
"""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any

from bench.common import fast_dtype, read_metrics, run_script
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
        # The test photos are watched as val. They choose nothing, since it is the last model that is judged.
        write_jsonl(
            settings["data_dir"], (row | {"split": "val"} if row.get("split") == "test" else row for row in rows)
        )
    start = time.perf_counter()
    run_script("train_vlm.py", *(f"config/{name}.py" for name in configs), out_dir=run, **settings)
    print(f"RESULT {run.name}: trained in {(time.perf_counter() - start) / 60:.1f} minutes", flush=True)
    return read_metrics(run)


def _accuracy(run: Path, name: str, photos: _Rows, question: str = _QUESTION, **settings: Any) -> None:
    rows = [{"prompt": question, "image": row["file_name"], "label": row["label"]} for row in photos]
    write_jsonl(prompts := run.with_name(f"{name}_prompts.jsonl"), rows)
    samples = run.with_name(f"{name}_answers")
    run_script(
        "sample.py", checkpoint=run, prompts=prompts, out_dir=samples, temperature=0, max_new_tokens=24, **settings
    )
    answers = [(row["label"].lower(), row["text"].lower()) for row in _read(samples / "samples.jsonl")]
    n_exact, n_named = sum(label == text for label, text in answers), sum(label in text for label, text in answers)
    print(f"RESULT {name}: of {len(answers)} answers, {n_exact} are the class, and {n_named} contain it", flush=True)


def _show(name: str, logged: list[dict[str, float]], *figures: str) -> None:
    for figure in figures:
        values = [row[figure] for row in logged if figure in row]
        print(f"RESULT {name}, {figure}: {values[0]:.6f} -> {values[-1]:.6f}", flush=True)


def _stages(photos: _Rows, work: Path) -> None:
    """Stages 1 and 2 are cut short, to leave DPO something to learn. It prefers a photo's class to a random other."""
    rng, classes = random.Random(0), {row["label"] for row in photos}
    quick: dict[str, Any] = {
        "freeze_dino": True,
        "batch_size": 8,
        "eval_interval": 1000,
        "report": False,
        "eval_iters": 1,
    }
    _train(work / "stage1", "vlm_photos", rows=photos, **quick, epochs=None, max_iters=8)
    asked = [row | {"question": "Which food is this?"} for row in photos]
    answered = [row | {"answer": row["label"]} for row in asked]
    _train(work / "stage2", "vlm_stage2", rows=answered, preload_checkpoint=work / "stage1", **quick, max_iters=4)
    pairs = [
        row | {"chosen": row["label"], "rejected": rng.choice(sorted(classes - {row["label"]}))}
        for i, row in enumerate(asked)
        if i % 3 == 0 or row["split"] == "test"
    ]
    quick |= {"eval_iters": None, "learning_rate": 1e-5, "lr_connector": 1e-3}
    logged = _train(work / "stage3", "vlm_stage3", rows=pairs, preload_checkpoint=work / "stage2", **quick)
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


def _lora(photos: _Rows, work: Path) -> None:
    """The untuned model can't know the classes' names, so a control lists them in its question."""
    question, dtype = "Name the grocery item in a word or two.", fast_dtype()
    listing = f"Which of these is shown: {', '.join(sorted({row['label'] for row in photos}))}? Give just its name."
    both: dict[str, Any] = {"rows": photos, "caption_prompt": question, "eval_iters": 2, "full_validation": False}
    logged = _train(work / "lora_a", "vlm_lora_a", **both, dtype=dtype, learning_rate=1e-3)
    _show("stage A", logged, "val/loss")
    _train(work / "lora_0", "vlm_lora_a", **both, dtype=dtype, max_iters=0, report=False)
    test = [row for row in photos if row["split"] == "test"]
    _accuracy(work / "lora_a", "tuned", test, question, dtype=dtype)
    _accuracy(work / "lora_0", "untuned", test, question, dtype=dtype)
    _accuracy(work / "lora_0", "untuned_with_list", test, listing, dtype=dtype)


def main() -> None:
    folder, work = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
    work.mkdir(parents=True, exist_ok=True)
    photos = _rows(folder)
    test = [row for row in photos if row["split"] == "test"]
    for job in sys.argv[3:] or ("fine", "coarse", "stages", "videos", "lora"):
        match job:
            case "fine" | "coarse":
                _train(work / job, "vlm_photos", rows=photos, coarse_only=job == "coarse")
                _accuracy(work / job, job, test)
            case "stages":
                _stages(photos, work)
            case "videos":
                _videos(_rows(folder / "videos"), work)
            case "lora":
                _lora(photos, work)
            case _:
                sys.exit(__doc__)
        if job == "fine":
            others = random.Random(0).sample(test, len(test))
            swapped = [row | {"file_name": other["file_name"]} for row, other in zip(test, others, strict=True)]
            _accuracy(work / job, "wrong_photos", swapped)


if __name__ == "__main__":
    main()

"""Tune SmolLM2 on HH pairs, report held-out reward accuracy, and generate from the export in transformers.

$ python -m bench.hh_smollm PAIRS.jsonl N_PAIRS WORK_FOLDER [flags for train_dpo.py]

Of the file's first N_PAIRS, 36% are held out. The split is by conversation.
"""

import json
import sys
from pathlib import Path

from transformers import pipeline

from bench.common import run_script
from utils.preference.comparison import share_with_interval

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    work = Path(sys.argv[3])
    work.mkdir(parents=True, exist_ok=True)
    (work / "hh.jsonl").write_bytes(b"".join(Path(sys.argv[1]).read_bytes().splitlines(True)[: int(sys.argv[2])]))
    run_script("prepare_memmap.py", input=work / "hh.jsonl", out_dir=work / "data", like=_MODEL, val_fraction=0.36)
    places = {"data_dir": work / "data", "out_dir": work / "run"}
    run_script("train_dpo.py", "config/dpo_smollm.py", *sys.argv[4:], **places, eval_interval=0, eval_iters=None)
    run_script("export.py", checkpoint=work / "run", out_dir=work / "exported", overwrite=True)

    accuracy = json.loads((work / "run" / "summary.json").read_text())["val/reward_accuracy"]
    n_pairs = json.loads((work / "data" / "manifest.json").read_text())["rows"]["val"] // 2
    low, high = share_with_interval(accuracy * n_pairs, n_pairs)["interval"]
    print(f"held-out reward accuracy: {accuracy:.1%} of {n_pairs} pairs (95% Wilson interval {low:.1%} to {high:.1%})")
    generate = pipeline("text-generation", str(work / "exported"))
    print(
        generate(
            [{"role": "user", "content": "How do I keep basil alive indoors?"}], max_new_tokens=60, do_sample=False
        )
    )


if __name__ == "__main__":
    main()

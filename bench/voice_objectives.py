"""DPO, SFT on the winners, GRPO and the reward's gradient, from one pretrained voice and with 600 samples each.

$ python -m bench.voice_objectives WORK_FOLDER

bench.voice has made that folder. Each objective's learning rate and temperature are chosen on training sentences that
tuning doesn't see, and its word errors are of the held-out ones. After a stop, the same command goes on.
"""

import os
import random
import sys
from pathlib import Path

import funcy

from bench.common import run_script
from utils.data.folder import is_data_folder
from utils.files import read_json, write_jsonl
from utils.resuming import read_lines

_START = "../voice/pretrained"
_REWARD = "asr:openai/whisper-tiny"
_N_SAMPLES, _GROUP, _N_DEV = 600, 5, 32
_OFFLINE = "--data_dir=pairs --batch_size=16 --epochs=2"
_ONLINE = "train_grpo.py config/grpo_voice.py --prompts=train.jsonl --val_fraction=0 --batch_size=20 --max_iters=30"
_GRPO = f"--objective=grpo --num_samples={_GROUP} --optimizer=adamw --temperature=1 --kl_beta=0"
# Each one's command, and the learning rates that it may choose from. Only pairs can be used again for another rate.
_TUNERS = {
    "sft": (f"train_pretrain.py {_OFFLINE}", (1e-4, 5e-4)),
    "dpo": (f"train_dpo.py config/dpo_speech.py {_OFFLINE}", (3e-5, 1e-4)),
    "grpo": (f"{_ONLINE} {_GRPO}", (1e-4,)),
    "diffro": (_ONLINE, (1e-3,)),
}


def _write_prompts() -> None:
    rows = [funcy.project(row, ["prompt"]) for row in read_lines(Path("../voice/prompts/train.jsonl"))]
    random.Random(0).shuffle(rows)
    write_jsonl(Path("dev.jsonl"), rows[:_N_DEV])
    write_jsonl(Path("train.jsonl"), rows[_N_DEV:][: _N_SAMPLES // _GROUP])
    write_jsonl(Path("test.jsonl"), (funcy.project(row, ["prompt"]) for row in read_lines(Path("../val.jsonl"))))


def _make_pairs() -> None:
    """The best and the worst of each group, as in INTP (Zhang et al. 2025)."""
    drawing = {"num_samples": _GROUP, "temperature": 1}
    run_script("sample.py", checkpoint=_START, prompts="train.jsonl", out_dir="samples", **drawing)
    run_script("rank.py", samples="samples", reward=_REWARD, whisper_seconds=2, pairs_per_prompt=1)
    run_script("prepare_memmap.py", input="samples/pairs.jsonl", out_dir="pairs", val_fraction=0)


def main() -> None:
    (folder := Path(sys.argv[1]) / "objectives").mkdir(exist_ok=True)
    os.chdir(folder)
    _write_prompts()
    if not is_data_folder(Path("pairs"), whole=True):
        _make_pairs()
    runs = {"pretrained": [_START]}
    for name, (line, rates) in _TUNERS.items():
        runs[name] = [f"{name}_{rate}" for rate in rates]
        for rate, run in zip(rates, runs[name], strict=True):
            run_script(*line.split(), preload_checkpoint=_START, learning_rate=rate, out_dir=run, report=False)

    trials = {"runs": ",".join(funcy.cat(runs.values())), "temperatures": "0.1,0.3,0.6,1", "out_dir": "dev"}
    run_script("compare.py", **trials, prompts="dev.jsonl", reward=_REWARD, whisper_seconds=2)
    ranking, lines = read_json(Path("dev/comparison.json"))["ranking"], []
    for name, own in runs.items():
        best = next(row for row in ranking if row["run"] in own)
        chosen = {"checkpoint": best["run"], "temperature": best["temperature"], "out_dir": f"test_{name}"}
        run_script("evaluate.py", **chosen, prompts="test.jsonl", reward="wer")
        errors = read_json(Path(f"test_{name}/evaluation.json"))["speech"]["checkpoint"]["wer"]
        lines.append(f"{best['run']} at a temperature of {best['temperature']:g}: word errors {errors}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

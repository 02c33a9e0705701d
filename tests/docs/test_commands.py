"""The manual's `bash` and `python` blocks run as typed, on small stand-ins for the reader's files.

Their `python` and `torchrun` add flags that shorten each job. An `sh` block needs a cluster, a gated model or a person.
"""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests import test_make_music, test_make_voice
from tests.helpers import ROOT, arguments, free_port, tone, write_jsonl
from utils.errors import package_folder

pytestmark = [pytest.mark.docs, pytest.mark.download]

BOOK = package_folder("music21", "") / "corpus" / "airdsAirs" / "book1.abc"
TRAINING = "--max_iters=2 --warmup_iters=1 --eval_iters=1 --gradient_accumulation_steps=1 --report=False"
SHORTENED = {  # by a pattern of the command; the first that fits
    "*make_music.py*": " ".join(arguments([], test_make_music.QUICK | {"input": BOOK})),
    "*make_voice.py*": " ".join(arguments([], test_make_voice.QUICK | {"transcribe": "openai/whisper-tiny"})),
    "*pretrain_base.py*": "--max_iters=60 --report=False",  # so that some notes are right
    "*pretrain_songs.py*": f"{TRAINING} --batch_size=2 --n_layer=1 --n_head=4",
    "*train_grpo.py*": f"{TRAINING} --batch_size=2 --num_samples=2 --max_new_tokens=4",
    "*train_vlm.py*": f"{TRAINING} --batch_size=2 --image_size=28 --lr_schedule=linear --stable_iters=None",
    "*train_dpo.py*--reward*": "--max_iters=2",  # that reward judges the report
    "*train_*": TRAINING,
    "*sample.py*--num_samples*": "--num_samples=2 --max_new_tokens=20",
    "*sample.py*--image*": "--max_new_tokens=2",
    "*compare*.py*": "--num_samples=1 --max_new_tokens=20",
    "*--reward=human*": "--reward=listener.py:brightness",
}
LISTENER = "import numpy as np\ndef brightness(s): return float(np.diff(s['audio']).std() / s['audio'].std())"
SENTENCES = [
    f"{who} {what} {where}."
    for who, what, where in itertools.product(
        ("He", "The tired old sailor"),
        ("sang", "told a long story", "ate"),
        ("here", "at home", "beside the river", "now"),
    )
]


def write_launchers(folder):
    cases = "".join(f'{pattern}) flags="{flags}";;\n' for pattern, flags in SHORTENED.items())
    ranks = f"-m torch.distributed.run --master_port={free_port()}"
    (folder / "bin").mkdir(parents=True)
    for name, options in {"python": "", "torchrun": ranks}.items():
        start = f'exec {sys.executable} {options} "${{@/round_8/round_1}}" $flags'
        (folder / "bin" / name).write_text(f'#!/bin/bash\ncase "$*" in\n{cases}esac\n{start}\n')
        (folder / "bin" / name).chmod(0o755)
    for name in ("", "-voice", "-music"):
        (folder / f".installed{name}").touch()


def write_the_readers_files():
    for name in ("recordings", "speech", "songs", "photos"):
        Path(name).mkdir()
    spoken = '<break time="900ms"/>'.join(SENTENCES)
    subprocess.run(["espeak-ng", "-m", "-w", "recordings/long.wav", spoken], check=True)
    for i, sentence in enumerate(SENTENCES):
        subprocess.run(["espeak-ng", "-w", f"speech/{i}.wav", sentence], check=True)
        Path(f"speech/{i}.txt").write_text(sentence)
    clips = [(SENTENCES[i], f"speech/{i}.wav", f"speech/{i + 1}.wav") for i in range(0, 24, 2)]
    pairs = [dict(zip(("prompt", "chosen_audio", "rejected_audio"), row, strict=True)) for row in clips]
    write_jsonl(Path("clip_pairs.jsonl"), pairs)
    write_jsonl(Path("pairs.jsonl"), [{"prompt": f"{i}+1?", "chosen": f"{i + 1}", "rejected": "No"} for i in range(10)])
    songs = [{"file_name": tone(Path(f"songs/{i}.wav"), 200 + 30 * i, 5), "text": f"song {i}"} for i in range(10)]
    write_jsonl(Path("songs/metadata.jsonl"), songs)
    Path("titles.txt").write_text("".join(f"song {i}\n" for i in range(4)))
    for name in ("sentences.txt", "questions.txt", "book.txt"):
        Path(name).write_text("\n".join(SENTENCES * (5 if name == "book.txt" else 1)))
    for i in range(8):
        Image.new("RGB", (40, 30), (30 * i, 0, 0)).save(f"photos/{i}.png")
    Image.new("RGB", (40, 30)).save("photo.jpg")
    write_jsonl(Path("photos/metadata.jsonl"), [{"file_name": f"{i}.png", "caption": "red"} for i in range(8)])
    for name in ("tickets.csv", "new_tickets.csv"):
        Path(name).write_text("text,label\n" + "".join(f"{one},{one[:2]}\n" for one in SENTENCES))
    Path("listener.py").write_text(LISTENER)


@pytest.mark.parametrize(
    ("pages", "results"),
    [
        ("README.md docs/judges.md docs/training.md", "out/demo/comparison/report.html out/voted/model out/kept/model"),
        ("docs/music.md", "out/tunes/report.html out/samples/00000_000.wav out/songs_sigmoid_beta2.0/model"),
        ("docs/voice.md", "out/voice/report.html said.wav joined.wav out/voted/model out/online_grpo/model"),
        ("docs/text.md docs/data.md", "out/exported/model.safetensors out/shakespeare/model data/pairs"),
        ("docs/families.md", "out/photo_answer/samples.jsonl out/answers/predictions.jsonl"),
    ],
    ids=["demo", "music", "voice", "text", "families"],
)
def test_the_commands_run_as_typed(pages, results):
    for path in [*ROOT.glob("*.py"), ROOT / "config", ROOT / "Makefile", ROOT / "pyproject.toml"]:
        Path(path.name).symlink_to(path)
    write_launchers(Path(".venv"))
    write_the_readers_files()
    environment = os.environ | {"PATH": f"{Path('.venv/bin').resolve()}:{os.environ['PATH']}"}
    for page in pages.split():
        for language, block in re.findall(r"```(bash|python)\n(.*?)```", (ROOT / page).read_text(), re.S):
            program = ["bash", "-e"] if language == "bash" else [sys.executable]
            done = subprocess.run([*program, "-c", block], capture_output=True, text=True, env=environment)
            assert done.returncode == 0, block + done.stdout[-2000:] + done.stderr[-2000:]
    assert [name for name in results.split() if not Path(name).exists()] == []

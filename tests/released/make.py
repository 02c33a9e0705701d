"""Store tiny samples of today's formats, with made-up data, in a new folder beside this file.

$ python -m tests.released.make NAME

Do this when a format changes. The folders that are here never change: they stand for what users have stored.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import torch
import transformers

from tests.audio.networks import tiny_codec
from tests.helpers import command, letters_wave, metrics, n_logged, read_jsonl, run, tone, wait_until, write_jsonl
from tests.peers import save_tiny
from tests.released.runs import RUNS, SMALL, STEPS, VOICE, VOICE_TIME
from tests.vision.pictures import photo
from utils.preference.votes import Ballot
from utils.text.tokenizer import fit_tokenizer
from utils.train.step import Step

LEFT_OUT = ("*.lock", ".stamps.json", "environment.json", "round_trip*", "*_cached_loss.bin", "unbroken")
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<assistant>' * add_generation_prompt }}"


def prepare(source, out_dir, **settings):
    run("prepare_memmap.py", input=source, out_dir=out_dir, **settings)


def make_models():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, patch_size=4, image_size=8)).save_pretrained("dino")
    bert = transformers.BertConfig(**sizes, vocab_size=7, intermediate_size=8, max_position_embeddings=16)
    transformers.BertModel(bert).save_pretrained("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained("bert")
    tiny_codec("Mimi", "codec", num_filters=1, num_quantizers=2, upsampling_ratios=[8, 5, 4, 2], compress=1)
    fit_tokenizer("bytes", [], 0).with_template(TEMPLATE).save(Path())
    save_tiny(Path("llama"), Path(), **sizes, num_key_value_heads=1, intermediate_size=8, max_position_embeddings=4096)
    for file in Path().glob("tokenizer*.json"):
        file.unlink()


def make_data():
    clips = [
        {"file_name": tone(Path(f"{i}.wav"), 200 + 90 * i, 0.1 + i / 20), "text": "abc"[: i % 4]} for i in range(8)
    ]
    rows = write_jsonl(Path("clips.jsonl"), [clip | {"speaker": i % 2} for i, clip in enumerate(clips)])
    built_in = {"tokenizer": "char", "coarse_n_codebooks": 1, "codebook_size": 8, "val_fraction": 0.25}
    mimi = {"codec": "codec", "coarse_n_codebooks": 1, "val_fraction": 0.25}
    speech = {"format": 1, "codec": "codec", "before_text": [1], "after_text": [2], "end_id": 3}
    Path("format.json").write_text(json.dumps(speech | {"streams": [0, 1], "offsets": [200, 216]}))
    prepare(rows, "clips", **built_in)
    prepare(rows, "mimi_clips", **mimi, tokenizer="char", trim_silence=True)
    prepare(rows, "csm_clips", **mimi, speech_format="csm")
    prepare(rows, "flattened_clips", like="llama", speech_format="format.json", val_fraction=0.25)

    rng, spoken = np.random.default_rng(0), []
    for i, word in enumerate(["ab", "ba", "cd", "dc", "ac", "bd"]):
        soundfile.write(f"{word}.flac", letters_wave(word * 2, rng)[0], 8000)
        os.utime(f"{word}.flac", (VOICE_TIME, VOICE_TIME))
        spoken.append({"file_name": f"{word}.flac", "text": word, "split": "test" if i < 2 else "train"})
    write_jsonl(Path("spoken.jsonl"), spoken)
    prepare("spoken.jsonl", "aligned_clips", tokenizer="char", coarse_n_codebooks=1, codebook_size=8, align=True)

    Path("fixed_width").mkdir()
    rng.integers(8, size=(6, 9, 2)).astype("<u2").tofile("fixed_width/data_tr.bin")
    write_jsonl(Path("fixed_width/metas_tr.jsonl"), [{"text": "abc", "tags": ["a"]}] * 6)
    sizes = {"semantic_codebook_size": 8, "coarse_codebook_size": 8, "data_coarse_n_codebooks": 1}
    prepare("fixed_width", "fixed_width", tokenizer="bytes", **sizes)

    splits = ["test"] * 2 + ["train"] * 6
    sides = [{"chosen": "x" * 3 * i + "a", "rejected": "x" * 3 * i + "b", "split": s} for i, s in enumerate(splits)]
    pairs = [pair | {"prompt": str(i)} for i, pair in enumerate(sides)]
    prepare(write_jsonl(Path("pairs.jsonl"), pairs), "pairs", like="llama")
    write_jsonl(Path("prompts.jsonl"), [{"prompt": str(i), "split": split} for i, split in enumerate(splits)])
    Path("reward.py").write_text('def score(sample):\n    return sum(sample.get("ids") or sample["codes"][0]) % 7\n')
    picture = photo(Path("red.png"), "red")
    write_jsonl(Path("scenes.jsonl"), [pair | {"file_name": picture, "prompt": "?" * 35} for pair in sides])
    questions = [{"text": "a b " * (i % 3 + 1), "label": "ab"[i % 2], "split": split} for i, split in enumerate(splits)]
    write_jsonl(Path("rows.jsonl"), questions)


def make_half_done_runs():
    def update(step, real=Step.update):
        if step.iter == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        real(step)

    expected = {}
    for name, (script, settings) in RUNS.items():
        run(script, **STEPS | settings, out_dir=f"unbroken/{name}")
        expected[name] = metrics(Path("unbroken", name))
        with mock.patch.object(Step, "update", update), suppress(AssertionError):
            run(script, **STEPS | settings, out_dir=f"runs/{name}")
    voice = subprocess.Popen(command("make_voice.py", **VOICE), start_new_session=True)
    wait_until(lambda: n_logged(Path("voice/pretrained")))
    os.killpg(voice.pid, signal.SIGTERM)
    wait_until(Path("voice/pretrained/summary.json").exists)
    return expected


def make_samples():
    run("train_pretrain.py", data_dir="clips", out_dir="unbroken/start", **SMALL, block_size=32, max_iters=1)
    run("export.py", checkpoint="unbroken/start", out_dir="model.pt")
    run("sample.py", checkpoint="model.pt", prompt="a", num_samples=4, max_new_tokens=3, out_dir="samples")
    run("rank.py", samples="samples", reward="reward.py:score", out_dir="scored")
    run("rank.py", data_dir="pairs", reward="length.py:score", filtered_indices_path="keep.json")
    run("evaluate.py", checkpoint="model.pt", data_dir="clips", out_dir="evaluated")
    ballot = Ballot(read_jsonl(Path("samples/samples.jsonl")), Path("samples/votes.jsonl"), None, 0)
    for turn, choice in enumerate(["a", "undo", "b", "skip"]):
        ballot.cast(str(turn), "first", choice, ballot.mark(ballot.next_for("first", "")))
    ballot.cast("4", "second", "a", ballot.mark(ballot.next_for("second", "")))
    return [[ballot.samples[side]["id"] for side in pair] for pair in ballot.decided()]


if __name__ == "__main__":
    folder = Path(__file__).resolve().with_name(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make_models()
        make_data()
        Path("length.py").write_text('def score(sample):\n    return sample["text"].endswith("xa")\n')
        Path("outcomes.json").write_text(json.dumps({"runs": make_half_done_runs(), "votes": make_samples()}))
        shutil.rmtree("data")
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns(*LEFT_OUT))
        for path in folder.rglob("*.json*"):
            path.write_text(path.read_text().replace(f"{Path(scratch).resolve()}/", ""))

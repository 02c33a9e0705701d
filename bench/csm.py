"""CSM's architecture with the real Mimi: a small one that learns the digits, and the published size.

$ python -m bench.csm digits SPEECH_FOLDER WORK_FOLDER
$ python -m bench.csm full_size SENTENCES WORK_FOLDER
"""

import csv
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from bench.common import command, run_script, timed
from bench.speech_judges import WORDS
from model import GPT, GPTConfig
from utils.audio.codec_table import fetch_codec
from utils.audio.recordings import Clip, read_recording, resample
from utils.data.folder import open_data
from utils.data.processor import Processor
from utils.data.selection import examples_of
from utils.files import write_jsonl
from utils.gpt.exports import write_transformers
from utils.gpt.generator import load
from utils.gpt.loaded_model import LoadedModel
from utils.rewards.judge import SAMPLE_RATE
from utils.rewards.words import Recogniser
from utils.text.tokenizer import fit_tokenizer

_CPU = torch.device("cpu")
_RATE = 24_000
_TEMPERATURE = 0.5
_N_EACH = 3
_SMALL: dict[str, Any] = {"n_layer": 2, "n_head": 4, "d_head": 32, "depth_n_layer": 2, "depth_n_head": 4}
_SMALL |= {"block_size": 64, "batch_size": 32, "max_iters": 800, "optimizer": "muon", "learning_rate": 4e-3}
_PUBLISHED: dict[str, Any] = {"n_layer": 16, "n_head": 32, "n_kv_head": 8, "d_head": 64, "n_embd": 2048, "d_mlp": 8192}
_PUBLISHED |= {"depth_decoder": {"n_layer": 4, "n_head": 8, "n_kv_head": 2, "d_head": 128, "n_embd": 1024}}
_PUBLISHED |= {"text_codebook_size": 128_256, "block_size": 2048, "t_text": 1024, "t_audio": 1024, "n_spare_ids": 3}


def _rows(folder: Path) -> list[dict[str, Any]]:
    with (folder / "metadata.csv").open(newline="") as file:
        return [row | {"file_name": str(folder / row["file_name"])} for row in csv.DictReader(file)]


def _train_on_digits(rows: list[dict[str, Any]], prompts: list[dict[str, Any]]) -> None:
    write_jsonl(Path("clips.jsonl"), rows)
    write_jsonl(Path("prompts.jsonl"), prompts)
    coding: dict[str, Any] = {"codec": "kyutai/mimi", "speech_format": "csm"}
    run_script("prepare_memmap.py", input="clips.jsonl", out_dir="data", val_fraction=0, **coding)
    run_script("train_pretrain.py", data_dir="data", out_dir="pretrained", log_interval=100, report=False, **_SMALL)
    drawing: dict[str, Any] = {"num_samples": 6, "temperature": 0.7, "max_new_tokens": 20}
    run_script("sample.py", checkpoint="pretrained", prompts="prompts.jsonl", out_dir="samples", **drawing)
    judging: dict[str, Any] = {"reward": "asr", "asr_choices": ",".join(WORDS), "whisper_seconds": 2}
    run_script("rank.py", samples="samples", pairs_per_prompt=2, **judging)
    run_script("prepare_memmap.py", input="samples/pairs.jsonl", out_dir="pairs", val_fraction=0)
    tuning: dict[str, Any] = {"epochs": 2, "learning_rate": 1e-4, "dpo_beta": 2.0, "sft_loss_scale": 0.1}
    run_script(
        "train_dpo.py", data_dir="pairs", preload_checkpoint="pretrained", out_dir="tuned", report=False, **tuning
    )
    run_script("export.py", checkpoint="tuned", out_dir="exported")


@torch.no_grad()
def _digits(speech: Path) -> None:
    rows = [row for row in _rows(speech) if 5 <= int(Path(row["file_name"]).stem.rsplit("_", 1)[1]) < 25]
    names = sorted({row["speaker"] for row in rows})
    rows = [row | {"speaker": names.index(row["speaker"])} for row in rows]
    prompts: list[dict[str, Any]] = [
        {"prompt": word, "speaker": speaker} for word in WORDS for speaker in range(len(names))
    ]
    if not Path("exported").exists():
        _train_on_digits(rows, prompts)
    theirs: Any = transformers.CsmForConditionalGeneration.from_pretrained("exported").eval()
    processor = transformers.AutoProcessor.from_pretrained("exported")

    def inputs(row: dict[str, Any], *audio: np.ndarray, **options: Any) -> Any:
        content = [{"type": "text", "text": row.get("prompt") or row["text"]}]
        content += [{"type": "audio", "audio": wave} for wave in audio]
        turn = {"role": str(row["speaker"]), "content": content}
        return processor.apply_chat_template([turn], tokenize=True, return_dict=True, processor_kwargs=options)

    ours, gaps, n_equal = LoadedModel(Path("tuned/model"), _CPU, "float32"), [], 0
    examples = examples_of(open_data(Path("data"), ""), "train", ours.config, paired=False)
    for i in range(0, len(rows), 60):
        given = inputs(rows[i], read_recording(Clip(Path(rows[i]["file_name"])), _RATE), output_labels=True)
        output, stored = theirs(**given), examples.split[i]
        labels = torch.tensor(np.pad(stored.frames, ((0, 1), (0, 0))).astype(np.int64))
        logits = torch.cat([output.logits[0, -len(labels) - 1 : -1, None], output.depth_decoder_logits], dim=1)
        expected = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").mean(dim=0)
        gaps.append(float((ours.losses(examples.batch([i]))[0] / len(labels) - expected).abs().max()))
        n_equal += given["input_ids"][0, : -len(labels)].tolist() == stored.prompt.tolist()
    print(f"RESULT {n_equal} of {len(gaps)} real clips have the same ids; a codebook's loss differs by {max(gaps):.1g}")

    def here(name: str, **settings: Any) -> list[dict[str, Any]]:
        model = load(name)
        return [
            sample
            for i, one in enumerate(prompts)
            for sample in model.generate(one["prompt"], speaker=one["speaker"], max_new_tokens=20, seed=i, **settings)
        ]

    greedy = {"do_sample": False, "depth_decoder_do_sample": False, "max_new_tokens": 20}
    frames = [theirs.generate(**inputs(one), **greedy)[0].tolist() for one in prompts]
    n_equal = sum(
        one["codes"] == own[: len(own) - (not one["is_cut"])]
        for one, own in zip(here("tuned", temperature=0), frames, strict=True)
    )
    print(f"RESULT {n_equal} of {len(prompts)} greedy samples agree frame for frame")

    torch.manual_seed(0)
    drawing = {"temperature": _TEMPERATURE, "top_k": 0}
    drawing |= {f"depth_decoder_{name}": value for name, value in drawing.items()}
    waves = {
        name: [one["audio"] for one in here(name, temperature=_TEMPERATURE, num_samples=_N_EACH)]
        for name in ("pretrained", "tuned")
    }
    waves["tuned, in transformers"] = [
        theirs.generate(**inputs(one), **drawing, max_new_tokens=20, output_audio=True)[0].numpy()
        for one in prompts
        for _ in range(_N_EACH)
    ]
    judge = Recogniser("openai/whisper-base", _CPU, whisper_seconds=2)
    truth = torch.tensor([WORDS.index(str(one["prompt"])) for one in prompts]).repeat_interleave(_N_EACH)
    for name, own in waves.items():
        heard = judge.log_likelihoods([resample(wave, _RATE, SAMPLE_RATE) for wave in own], WORDS, is_whole=False)
        print(f"RESULT {name}: {int((heard.argmax(dim=1) == truth).sum())} of {len(own)} are recognised", flush=True)


def _full_size(sentences: Path) -> None:
    """One step of config/dpo_csm.py, on a pair of real clips and random weights."""
    if not Path("csm").exists():
        processor = Processor(fit_tokenizer("bytes", [], 0), fetch_codec("kyutai/mimi", 32)).as_csm()
        assert processor.codec and processor.speech_format
        config = GPTConfig(**dict(_PUBLISHED, **processor.codec.streams), turn_ids=processor.speech_format.turn_ids)
        with torch.device("meta"):
            shapes = {name: weight.shape for name, weight in GPT(config).named_parameters()}
        values = (0.02 * torch.randn(1 << 24)).bfloat16()  # drawing all would take a minute
        weights = {
            name: values.repeat(-(-s.numel() >> 24))[: s.numel()].view(s) + (len(s) == 1) for name, s in shapes.items()
        }
        write_transformers(Path("csm"), weights, config, processor, Path())
        del weights
    first, second = _rows(sentences)[:2]
    pair = {"prompt": first["text"], "chosen_audio": first["file_name"], "rejected_audio": second["file_name"]}
    write_jsonl(Path("pairs.jsonl"), [pair])
    run_script("prepare_memmap.py", input="pairs.jsonl", like="csm", out_dir="pairs", val_fraction=0)
    step: dict[str, Any] = {"preload_checkpoint": "csm", "data_dir": "pairs", "out_dir": "run", "dtype": "bfloat16"}
    run_script("train_dpo.py", "config/dpo_csm.py", **step, dry_run=True)
    job = timed(command("train_dpo.py", "config/dpo_csm.py", **step, memory_check=False, report=False), Path())
    print(
        f"{job.output}RESULT {job.seconds:.0f} s, {job.peak_gb:.1f} GB;",
        json.loads(Path("run/summary.json").read_text()),
    )


if __name__ == "__main__":
    source, work = (Path(name).resolve() for name in sys.argv[2:])
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    {"digits": _digits, "full_size": _full_size}[sys.argv[1]](source)

"""Llama models with sound in their vocabulary: Orpheus's mapping and SNAC's real class, at a small size."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import tokenizers
import torch

import nanopref
from tests.helpers import ROOT, metrics, read_jsonl, refused, run, tone, write_jsonl
from tests.peers import load_theirs, save_tiny
from utils.data.batch import RowShape
from utils.data.folder import open_data
from utils.data.processor import Processor, SpeechFormat
from utils.layouts import layout_of
from utils.text.tokenizer import Tokenizer, fit_tokenizer

SNAC = {"sampling_rate": 24_000, "encoder_dim": 4, "encoder_rates": [2, 4, 8, 8], "decoder_dim": 32}
SNAC |= {"decoder_rates": [8, 8, 4, 2], "attn_window_size": None, "codebook_size": 4096, "vq_strides": [4, 2, 1]}


def as_orpheus_has_it(levels):
    """Its player takes ids 0, (1, 4) and (2, 3, 5, 6) of each seven for the levels, less 128,266 and 4,096 a place."""
    ids = np.zeros((levels[0].shape[1], 7), int)
    for codes, places in zip(levels, ([0], [1, 4], [2, 3, 5, 6]), strict=True):
        ids[:, places] = codes.view(len(ids), -1)
    return (ids + 128_266 + 4096 * np.arange(7)).ravel().tolist()


@pytest.fixture(scope="module")
def orpheus(tmp_path_factory):
    import snac

    folder = tmp_path_factory.mktemp("orpheus")
    torch.manual_seed(0)
    (folder / "snac").mkdir()
    (folder / "snac" / "config.json").write_text(json.dumps(SNAC))
    torch.save(snac.SNAC(**SNAC).state_dict(), folder / "snac" / "pytorch_model.bin")
    preset = json.loads((ROOT / "config" / "orpheus.json").read_text())
    (folder / "format.json").write_text(json.dumps(preset | {"codec": str(folder / "snac")}))
    plain = json.loads(fit_tokenizer("bytes", [], 0).copy_of_backend().to_str())
    plain["model"]["vocab"] |= {"<|endoftext|>": 256} | {f"<{i}>": i for i in range(257, 156_940)}
    Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(plain)), {"eos_token": "<|endoftext|>"}).save(folder)
    save_tiny(
        folder / "llama", folder, vocab_size=156_940, hidden_size=16, num_hidden_layers=1, tie_word_embeddings=True
    )
    rows = [{"file_name": tone(folder / f"{i}.wav", 300 + 200 * i, 0.15, 24_000), "text": "ab"[i]} for i in range(2)]
    rows[1]["speaker"] = "tara"
    settings = {"like": folder / "llama", "speech_format": folder / "format.json", "val_fraction": 0}
    run("prepare_memmap.py", input=write_jsonl(folder / "rows.jsonl", rows), out_dir=folder / "data", **settings)
    training = {"data_dir": folder / "data", "preload_checkpoint": folder / "llama", "learning_rate": 0.06}
    run("train_pretrain.py", **training, out_dir=folder / "run", max_iters=90, weight_decay=0, log_interval=1)
    return folder


def test_rows_are_laid_out_as_by_orpheuss_makers_and_their_loss_is_that_of_transformers(orpheus):
    import snac

    codec, model, total, n_ids = snac.SNAC.from_pretrained(orpheus / "snac"), load_theirs(orpheus / "llama"), 0, 0
    for i, said in enumerate([b"a", b"tara: b"]):
        prompt = [128_259, 128_000, *said, 128_009, 128_260, 128_261, 128_257]
        wave = torch.tensor(soundfile.read(orpheus / f"{i}.wav", dtype="float32")[0])
        sound = [*as_orpheus_has_it(codec.encode(wave[None, None])), 128_258]
        assert open_data(orpheus / "data", "").splits["train"][i].frames[:, 0].tolist() == prompt + sound
        loss = model(torch.tensor([prompt + sound]), labels=torch.tensor([[-100] * len(prompt) + sound])).loss
        total, n_ids = total + loss.item() * len(sound), n_ids + len(sound)
    assert metrics(orpheus / "run")[0]["train/loss"] == pytest.approx(total / n_ids, abs=1e-4)


def test_samples_play_and_are_those_of_the_export_in_transformers(orpheus):
    run("sample.py", checkpoint=orpheus / "run", prompts=orpheus / "data", temperature=0, max_new_tokens=40)
    run("export.py", checkpoint=orpheus / "run", out_dir="exported")
    model, codec = load_theirs("exported"), open_data(orpheus / "data", "").processor.codec
    for i, sample in enumerate(read_jsonl("out/samples/samples.jsonl")):
        prompt = sample["prompt_ids"]
        assert model.generate(torch.tensor([prompt]), max_new_tokens=40)[0].tolist() == prompt + sample["ids"]
        codes = codec.encode(soundfile.read(orpheus / f"{i}.wav", dtype="float32")[0])
        assert sample["codes"] == codes.tolist() and not sample["is_cut"] and not sample["n_stray_ids"]
        assert np.abs(soundfile.read(Path("out/samples", sample["file_name"]))[0] - codec.decode(codes)).max() < 1e-4
    streamed = nanopref.load("exported").stream("b", speaker="tara", temperature=0)
    assert np.array_equal(np.concatenate(list(streamed)), codec.decode(codes))


def test_audio_rewards_make_pairs_and_tune_a_model_that_has_no_format_stored(orpheus):
    Path("loud.py").write_text("def score(s):\n    return len(s['audio']) + sum(s['ids']) / 1e7\n")
    plain = {"speech_format": orpheus / "format.json", "prompts": orpheus / "rows.jsonl", "max_new_tokens": 9}
    run("sample.py", checkpoint=orpheus / "llama", **plain, num_samples=2, out_dir="s")
    assert read_jsonl("s/samples.jsonl")[0]["n_stray_ids"] == 9
    run("rank.py", samples="s", reward="loud.py:score")
    run("prepare_memmap.py", input="s/pairs.jsonl", out_dir="pairs", val_fraction=0)
    tuning = {"preload_checkpoint": orpheus / "llama", "max_iters": 1, "lora_r": 2}
    run("train_dpo.py", **tuning, data_dir="pairs", out_dir="dpo", dpo_beta=0.5)
    assert metrics(Path("dpo"))[0]["train/loss"] == pytest.approx(1, abs=1e-4)
    run("train_grpo.py", **tuning, **plain, reward="loud.py:score", val_fraction=0, num_samples=2, out_dir="grpo")
    assert nanopref.load("grpo").sample_rate == nanopref.load("dpo").sample_rate == 24_000


def test_an_id_out_of_its_place_is_passed_over():
    speech = SpeechFormat(before_text=[], after_text=[], streams=[1, 0], offsets=[10, 20], end_id=3)
    codec = SimpleNamespace(streams={"semantic_codebook_size": 5})
    layout = layout_of(RowShape(text_codebook_size=30, block_size=9), Processor(None, codec, speech))
    drawn = np.array([21, 11, 5, 12, 22, 13, 24, 10, 3])[:, None]
    assert [frame.tolist() for frame in layout.frames([drawn])] == [[[2, 1]], [[4, 3]]]


def test_what_does_not_fit_the_format_is_refused(orpheus, text, audio):
    preparing = {"input": orpheus / "rows.jsonl", "speech_format": orpheus / "format.json"}
    assert "the tokenizer has 257" in refused("prepare_memmap.py", **preparing, like=text / "run")
    assert "is for a text model" in refused("prepare_memmap.py", **preparing, like=audio / "run")
    assert "is unknown" in refused("sample.py", checkpoint=text / "run", speech_format="orfeus")
    both = {"checkpoint": orpheus / "run", "baseline": orpheus / "llama", "prompt": "a", "reward": "pitch"}
    assert "--speech_format" in refused("evaluate.py", **both)
    assert "no audio context" in refused("sample.py", checkpoint=orpheus / "run", reference_text="Hi")
    assert "no audio context" in refused("sample.py", checkpoint=orpheus / "run", reference_audio=orpheus / "0.wav")
    assert "is a speech model" in refused("prepare_memmap.py", input=text / "pairs.jsonl", like=orpheus / "run")

"""Published models, and the checkpoints, config files, shards and codecs that users bring."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch

import nanopref
from tests.audio.networks import tiny_codec
from tests.helpers import metrics, refused, run, tone, weights, write_jsonl
from tests.peers import assert_same_logits, save_csm, save_tiny
from utils import hub
from utils.data.folder import open_data
from utils.layouts import sample_of_row

THEIR_NAMES = {"use_rotary_pos_emb": True, "attention_type": "flash", "output_paradigm": "gpt", "t_memmap": 12}
SIZES = {"semantic_codebook_size": 8, "coarse_codebook_size": 8}


def serve(monkeypatch, folder):
    """In the hub's place: it has these files, and hands over those that are asked for."""
    from huggingface_hub.utils import filter_repo_objects

    snapshot = Path("snapshot")
    snapshot.mkdir()

    def download(name, revision, allow_patterns):
        listing = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        for file in filter_repo_objects(listing, allow_patterns=allow_patterns):
            (snapshot / file).parent.mkdir(exist_ok=True)
            (snapshot / file).write_bytes((folder / file).read_bytes())
        return str(snapshot)

    monkeypatch.setattr(hub, "revisions", {})
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return snapshot


def test_csm_loads_in_its_published_layout(monkeypatch):
    folder = Path("csm")
    save_csm(folder, tiny_codec("Mimi", Path("mimi"), sampling_rate=24_000))
    greedy = {"temperature": 0, "max_new_tokens": 4}
    expected = nanopref.load(folder).generate("Hi", **greedy)[0].codes
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    shards = {name: f"transformers-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(shards.values()):
        safetensors.torch.save_file({name: tensors[name] for name in shards if shards[name] == file}, folder / file)
    (folder / "transformers.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    safetensors.torch.save_file({"backbone.layers.0.attn.q_proj.weight": torch.ones(2)}, folder / "model.safetensors")
    (folder / "ckpt.pt").write_text("the first format")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"transformers_weights": "transformers.safetensors.index.json"})
    )
    assert nanopref.load(folder).generate("Hi", **greedy)[0].codes == expected
    snapshot = serve(monkeypatch, folder)
    rows = write_jsonl(Path("rows.jsonl"), [{"file_name": tone(Path("a.wav"), 200, 0.3), "text": "Hi"}])
    run("prepare_memmap.py", input=rows, like="sesame/csm-1b", out_dir="data/csm", val_fraction=0)
    assert "done" in run("train_pretrain.py", "config/pretrain_csm.py")
    assert not {"model.safetensors", "ckpt.pt"} & {file.name for file in snapshot.iterdir()}


@pytest.mark.parametrize(
    ("family", "other_files"),
    [
        ("Llama", ["original/consolidated.00.pth", "onnx/model.onnx", "optimizer.pt", "training_args.bin"]),
        ("Mistral", ["consolidated.safetensors", "params.json", "pytorch_model.bin.index.json", "tokenizer.model.v3"]),
    ],
)
def test_a_text_model_loads_from_among_its_other_published_files(text, monkeypatch, family, other_files):
    model = save_tiny(Path("model"), text / "corpus", family, max_shard_size="50KB")
    for file in (Path("model", name) for name in other_files):
        file.parent.mkdir(exist_ok=True)
        file.write_text("another format")
    snapshot = serve(monkeypatch, Path("model"))
    assert_same_logits("publisher/name", model)
    assert not [name for name in other_files if (snapshot / name).exists()]


@pytest.fixture
def shards():
    """Four pairs of fixed width, with no codec, and a model of them."""
    Path("shards").mkdir()
    np.random.default_rng(0).integers(8, size=(8, 12, 2)).astype("<u2").tofile("shards/data_tr.bin")
    metas = [{"text": "la la", "tags": ["pop", "slow"]}, {"tags": "jazz"}, {"text": "oh", "tags": []}, {"text": "a"}]
    write_jsonl(Path("shards/metas_tr.jsonl"), [meta for meta in metas for _ in range(2)])
    run("prepare_memmap.py", input="shards", tokenizer="bytes", pairs=True, data_coarse_n_codebooks=1, **SIZES)
    run("train_pretrain.py", data_dir="shards", n_layer=1, n_head=2, d_head=4, rope_theta=5e5, out_dir="start")


def test_adoption_keeps_tags_beside_the_text(shards):
    data = open_data(Path("shards"), "")
    prompts = [sample_of_row(data, "train", row)["prompt"] for row in (0, 2, 4)]
    assert prompts == ["[pop, slow]\nla la", "[jazz]", "oh"]


def test_a_checkpoint_with_the_config_files_names_loads(shards):
    ours = json.loads(Path("start/model/config.json").read_text())
    names = ["n_layer", "n_head", "d_head", "t_text", "t_audio", "semantic_shift_factor", "coarse_shift_factor"]
    names += ["text_codebook_size", "semantic_n_codebooks", "coarse_n_codebooks", *SIZES]
    model_args = {name: ours[name] for name in names} | THEIR_NAMES
    model_args |= {"text_vocab_size": 320, "text_pad_token": 257, "semantic_vocab_size": 64, "semantic_rate_hz": 25}
    model = {f"_orig_mod.{name}": weight for name, weight in weights(Path("start")).items()}
    torch.save({"model": model, "model_args": model_args, "iter_num": 9, "best_val_loss": torch.ones(())}, "ckpt.pt")
    Path("tokenizer_60k.json").write_bytes(Path("shards/tokenizer.json").read_bytes())
    greedy = [nanopref.load(name).generate("oh", temperature=0)[0].codes for name in ("ckpt.pt", "start")]
    assert greedy[0] == greedy[1]
    assert "done" in run("train_dpo.py", data_dir="shards", preload_checkpoint="ckpt.pt")
    torch.save({"model": model, "model_args": model_args | {"use_hoot": True}}, "other.pt")
    assert "use_hoot=True is unsupported" in refused("sample.py", checkpoint="other.pt")


def test_such_a_config_file_alone_gets_the_defaults_that_it_was_written_against(shards):
    own = THEIR_NAMES | {"data_dir": "shards", "preload_checkpoint": "start", "do_ipo": False, "max_iters": 1}
    Path("theirs.py").write_text("".join(f"{name} = {value!r}\n" for name, value in own.items()))
    run("train_dpo.py", "theirs.py", out_dir="run")
    settings = json.loads(Path("run/config.json").read_text())
    expected = {"loss_type": "sigmoid", "dpo_beta": 5, "logp_reduction": "mean", "loss_clip_threshold": 4}
    expected |= {"learning_rate": 1e-6, "batch_size": 8, "shuffle_data": False, "max_iters": 1}
    assert {name: settings[name] for name in expected} == expected


def test_a_users_decoder_plays_codes_of_a_codec_that_we_lack(shards):
    Path("mine.py").write_text("def play(codes):\n    return codes[:, 1].repeat(100) / 8, 2500\n")
    Path("judge.py").write_text("def score(sample):\n    return sample['audio'].sum() / sample['sample_rate']\n")
    played = {"decoder": "mine.py:play"}
    run("sample.py", checkpoint="start", prompt="oh", **played)
    (sample,) = nanopref.load("start", **played).generate("oh")
    wave, rate = soundfile.read("out/samples/00000_000.wav")
    assert rate == 2500 and wave == pytest.approx(np.array(sample.codes)[:, 1].repeat(100) / 8, abs=1e-4)
    run("train_grpo.py", preload_checkpoint="start", prompts="shards", reward="judge.py:score", **played)
    assert metrics(Path("out/online_grpo"))[0]["train/reward"] > 0
    run("train_dpo.py", data_dir="shards", preload_checkpoint="start", out_dir="tuned", report=True, **played)
    assert "<audio" in Path("tuned/report.html").read_text() and not list(Path("tuned/model").glob("codec*"))
    Path("mine.py").write_text("def play(codes):\n    return codes\n")
    assert "must return (mono samples" in refused("sample.py", checkpoint="start", out_dir="b", **played)

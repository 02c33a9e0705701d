import argparse
import json
import sys

import pytest
import torch
import transformers

from tests.helpers import TINY, metrics, read_jsonl, refused, run, weights, write_jsonl
from tests.peers import SMOLLM, assert_same_logits, load_theirs, our_logits, save_tiny
from utils.data.folder import open_data
from utils.errors import UserError
from utils.hub import transformers_folder

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}
ARCHITECTURES = {
    "llama 2": {"num_key_value_heads": 4, "max_shard_size": "20KB"},
    "llama 2, linear": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10_000.0}},
    "llama 3": {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
    "mistral": {"family": "Mistral", "sliding_window": 5},
    "qwen2": {"family": "Qwen2", "vocab_size": 300, "sliding_window": 5},
    "qwen3": {"family": "Qwen3", "head_dim": 16, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_match_transformers_after_import_and_after_tuning_and_export(text, dpo, tmp_path, architecture):
    theirs = save_tiny(tmp_path / "in", text / "corpus", **ARCHITECTURES[architecture])
    assert_same_logits(tmp_path / "in", theirs)
    run("train_dpo.py", **dpo | {"preload_checkpoint": tmp_path / "in"})
    run("export.py", checkpoint=dpo["out_dir"], out_dir=tmp_path / "out")
    exported = load_theirs(tmp_path / "out")
    assert type(exported) is type(theirs)
    assert_same_logits(dpo["out_dir"], exported)
    assert_same_logits(tmp_path / "out", exported)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"embed_scale_factor": 3},
        {"use_qk_norm": True, "attention_sliding_window_size": 4, "global_every_n_layers": 2},
    ],
)
def test_our_own_model_generates_in_transformers(text, tmp_path, options):
    run("train_pretrain.py", data_dir=text / "corpus", out_dir=tmp_path / "run", max_iters=5, **TINY | options)
    run("export.py", checkpoint=tmp_path / "run", out_dir=tmp_path / "out")
    theirs, tokenizer = load_theirs(tmp_path / "out"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert_same_logits(tmp_path / "run", theirs)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "é"}], add_generation_prompt=True)["input_ids"]
    assert bytes(ids).decode() == "\n\nHuman: é\n\nAssistant:"
    generated = theirs.generate(torch.tensor([ids]), max_new_tokens=1, do_sample=False)
    assert generated[0, -1] == our_logits(tmp_path / "run", torch.tensor(ids))[-1].argmax()
    assert '"max_iters": 5' in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.download
def test_real_smollm2_matches_transformers_in_logits_tokens_and_cache(real_data, tmp_path):
    theirs, tokenizer = load_theirs(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    assert_same_logits(
        SMOLLM, theirs, torch.tensor(tokenizer("The capital of France is Paris, and Spain's is").input_ids)
    )
    rows = read_jsonl(real_data / "preferences" / "formats" / "trl_conversational.jsonl")
    rows = sorted(rows, key=lambda row: len(str(row)))[:2]
    run(
        "prepare_memmap.py",
        input=write_jsonl(tmp_path / "p.jsonl", rows),
        out_dir="d",
        tokenizer=SMOLLM,
        val_fraction=0,
    )
    run(
        "train_dpo.py",
        "config/dpo_smollm.py",
        data_dir="d",
        out_dir="run",
        max_iters=0,
        freeze="layers,embeddings",
        memory_check=False,
    )
    cache = json.loads(next((tmp_path / "d").glob("*_cached_loss.json")).read_text())["train"]
    for i, (row, side) in enumerate((row, side) for row in rows for side in ("rejected", "chosen")):
        n_prompt = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"][
            :-1
        ]  # a newline follows the end token
        assert open_data(tmp_path / "d", "").splits["train"][i].frames[:, 0].tolist() == ids
        with torch.no_grad():
            loss = theirs(torch.tensor([ids]), labels=torch.tensor([[-100] * n_prompt + ids[n_prompt:]])).loss
        assert cache[str(i)]["text"] == pytest.approx(loss.item(), abs=1e-3)
    run("export.py", checkpoint="run", out_dir="exported")
    assert_same_logits(SMOLLM, load_theirs(tmp_path / "exported"))


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gpt2"},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"hidden_act": "mish"},
        {"quantization_config": {"bits": 4}},
        {"rope_scaling": {"type": "yarn", "factor": 2}},
        {"partial_rotary_factor": 0.5},
        {"attention_bias": True},
    ],
)
def test_what_is_not_implemented_is_refused_by_name(text, dpo, tmp_path, change):
    save_tiny(tmp_path / "in", text / "corpus")
    path = tmp_path / "in" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    message = refused("train_dpo.py", **dpo | {"preload_checkpoint": tmp_path / "in"})
    assert ("'yarn'" if "rope_scaling" in change else next(iter(change))) in message and "doesn't implement" in message


def test_a_pt_file_is_a_whole_model(audio, dpo, tmp_path):
    assert "audio streams" in refused("export.py", checkpoint=audio / "run")
    run("export.py", checkpoint=audio / "run", out_dir=tmp_path / "out", format="pt")
    path = tmp_path / "out" / "model.pt"
    stored = torch.load(path, weights_only=True)
    assert stored["model_args"]["n_layer"] == 2
    torch.testing.assert_close(stored["model"], weights(audio / "run"), atol=0, rtol=0)
    run("prepare_memmap.py", input=audio / "p.jsonl", out_dir=tmp_path / "d", like=path)
    run("train_dpo.py", **dpo | {"data_dir": tmp_path / "d", "preload_checkpoint": path})
    run(
        "train_dpo.py",
        **dpo | {"data_dir": audio / "pairs", "preload_checkpoint": audio / "run", "out_dir": tmp_path / "b"},
    )
    assert metrics(dpo["out_dir"]) == metrics(tmp_path / "b")


def test_a_foreign_pt_file_is_refused_with_its_keys_and_never_runs_code(dpo, tmp_path):
    dpo["preload_checkpoint"] = path = tmp_path / "ckpt.pt"
    torch.save({"model": {"transformer.wte.weight": torch.ones(1)}, "model_args": {"vocab_size": 65}}, path)
    message = refused("train_dpo.py", **dpo)
    assert all(word in message for word in ("transformer.wte.weight", "vocab_size", "d_head", "docs/formats.md"))
    torch.save({"model": {}, "model_args": argparse.Namespace()}, path)
    assert "more than tensors" in refused("train_dpo.py", **dpo)


def test_export_replaces_only_an_earlier_export_and_only_when_asked(text, tmp_path):
    settings = {"checkpoint": text / "run", "out_dir": tmp_path / "out"}
    run("export.py", **settings)
    assert "--overwrite=True" in refused("export.py", **settings)
    run("export.py", **settings, overwrite=True, dtype="bfloat16")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert "is in the way" in refused("export.py", **settings, overwrite=True)


def test_a_text_model_starts_an_audio_model(text, pretrain):
    run("train_pretrain.py", **pretrain | {"max_iters": 0}, preload_checkpoint=text / "run")
    start, grown = weights(text / "run"), weights(pretrain["out_dir"])
    assert all(torch.equal(grown[name], weight) for name, weight in start.items())
    assert {name.split(".")[1] for name in grown.keys() - start.keys()} == {"semantic_0", "coarse_0", "coarse_1"}


def test_a_vocabulary_past_uint16_trains_from_uint32_shards(tmp_path):
    import tokenizers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save("tokenizer.json")
    (tmp_path / "t.txt").write_text("w65535 w65536 w69999")
    run("prepare_memmap.py", input="t.txt", out_dir="d", tokenizer="tokenizer.json", val_fraction=0)
    assert open_data(tmp_path / "d", "").splits["train"].frames[:, 0].tolist() == [65_535, 65_536, 69_999, 70_000]
    run("train_pretrain.py", data_dir="d", out_dir="run", **TINY)
    assert metrics(tmp_path / "run")[0]["train/loss"] == pytest.approx(11.16, abs=0.2)


def test_a_model_that_cannot_be_had_or_a_missing_extra_names_the_remedy(dpo, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "hf auth login" in refused("train_dpo.py", **dpo | {"preload_checkpoint": "nobody/nothing"})
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install peft" in refused("train_dpo.py", **dpo, lora_r=2)


def test_a_config_that_names_a_kernel_from_the_hub_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert", "attn_implementation": "someone/kernel"}')
    with pytest.raises(UserError, match="someone/kernel"):
        transformers_folder(str(tmp_path), "reward")

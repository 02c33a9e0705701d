import json

import peft
import pytest
import safetensors.torch
import torch

from tests.helpers import assert_same_run, launch, metrics, model_bytes, refused, run, weights
from tests.peers import assert_same_logits, load_theirs, save_tiny


def adapter_of(folder):
    return safetensors.torch.load_file(folder / "model" / "adapter_model.safetensors")


@pytest.fixture
def sft(text, tmp_path):
    save_tiny(tmp_path / "base", text / "corpus")
    settings = {"data_dir": text / "pairs", "preload_checkpoint": tmp_path / "base", "out_dir": tmp_path / "sft"}
    return settings | {
        "max_iters": 4,
        "learning_rate": 0.02,
        "lora_r": 4,
        "lora_alpha": 6,
        "log_interval": 1,
        "batch_size": 4,
    }


def test_an_adapter_loads_in_plain_peft_and_merges_on_export(sft, tmp_path):
    run("train_pretrain.py", **sft, lora_targets="q_proj,down_proj", lora_dropout=0.1)
    adapter = adapter_of(sft["out_dir"])
    assert len(adapter) == 2 * 2 * 2 and all(weight.any() for weight in adapter.values())
    theirs = peft.PeftModel.from_pretrained(load_theirs(tmp_path / "base"), sft["out_dir"] / "model").eval()
    assert_same_logits(sft["out_dir"], theirs)
    run("export.py", checkpoint=sft["out_dir"], out_dir=tmp_path / "out")
    assert_same_logits(sft["out_dir"], load_theirs(tmp_path / "out"))
    theirs.save_pretrained(tmp_path / "theirs")  # an adapter alone, which names its base
    assert_same_logits(tmp_path / "theirs", theirs)


def test_dpo_from_an_adapter_has_that_adapter_in_its_reference(sft, dpo, tmp_path):
    run("train_pretrain.py", **sft)
    run("export.py", checkpoint=sft["out_dir"], out_dir=tmp_path / "merged")
    starts = {"continued": {}, "all": {"lora_r": 0}, "from_merged": {"preload_checkpoint": tmp_path / "merged"}}
    for name, settings in starts.items():
        run("train_dpo.py", **dpo | {"preload_checkpoint": sft["out_dir"], "out_dir": tmp_path / name} | settings)
        first = metrics(tmp_path / name)[0]
        assert first["train/loss"] == pytest.approx(0.01, abs=1e-5)
        assert first["val/chosen_loss"] == pytest.approx(
            metrics(tmp_path / "continued")[0]["val/chosen_loss"], abs=1e-5
        )
    caches = [json.loads(path.read_text())["train"]["0"]["text"] for path in dpo["cache_dir"].glob("*.json")]
    assert caches == pytest.approx([caches[0]] * 2, abs=1e-5)
    assert model_bytes(tmp_path / "continued") == model_bytes(sft["out_dir"])
    assert not any(map(torch.equal, adapter_of(tmp_path / "continued").values(), adapter_of(sft["out_dir"]).values()))
    assert_same_run(tmp_path / "all", tmp_path / "from_merged")
    assert "merge it first" in refused("train_dpo.py", **dpo | {"preload_checkpoint": sft["out_dir"], "lora_r": 2})


def test_the_reference_is_scored_again_when_only_an_adapters_scale_changes(dpo, tmp_path):
    run("train_dpo.py", **dpo, lora_r=2)
    dpo |= {"preload_checkpoint": dpo["out_dir"], "max_iters": 1}
    path = dpo["out_dir"] / "model" / "adapter_config.json"
    for alpha in (4, 8):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": alpha}))
        assert "scoring the reference" in run("train_dpo.py", **dpo | {"out_dir": tmp_path / str(alpha)})


@pytest.mark.parametrize("fsdp", [False, True])
def test_lora_on_two_ranks_and_across_a_resume_equals_one_process(dpo, tmp_path, fsdp):
    dpo |= {"lora_r": 3, "max_iters": 5, "lr_decay_iters": 5, "grad_checkpointing": True}
    run("train_dpo.py", **dpo | {"out_dir": tmp_path / "one"})
    launch("train_dpo.py", **dpo | {"batch_size": 4, "max_iters": 3}, ranks=2, fsdp=fsdp)
    run("train_dpo.py", **dpo)
    assert_same_run(dpo["out_dir"], tmp_path / "one")
    torch.testing.assert_close(adapter_of(dpo["out_dir"]), adapter_of(tmp_path / "one"), atol=1e-4, rtol=0)


def test_freeze_keeps_just_the_matching_weights(dpo, text):
    run("train_dpo.py", **dpo, freeze="embeddings,layers.0,mlp.*_proj", weight_decay=0.1)
    start, tuned = weights(text / "run"), weights(dpo["out_dir"])
    frozen = {name for name in start if name.startswith(("embeddings", "layers.0")) or "mlp" in name}
    assert {name for name in start if torch.equal(start[name], tuned[name])} == frozen


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": "wte"}, "matches no parameter"),
        ({"freeze": "*"}, "nothing to train"),
        ({"lora_alpha": 4}, "no effect without an adapter"),
        ({"lora_r": 2, "lora_targets": "c_attn"}, "Choose from q_proj"),
    ],
)
def test_bad_choices_of_what_trains_are_refused(dpo, settings, message):
    assert message in refused("train_dpo.py", **dpo | settings)

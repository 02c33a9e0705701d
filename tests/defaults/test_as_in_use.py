"""A model is trained on what it will read, and sampled, tuned and saved as suits it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch

import nanopref
from tests.helpers import ROOT, read_jsonl, run, write_jsonl
from tests.peers import assert_same_logits, load_theirs, save_tiny
from utils.data.folder import open_data
from utils.data.processor import SpeechFormat
from utils.text.tokenizer import fit_tokenizer

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}{{ '<assistant>' * add_generation_prompt }}"
)


def settings(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.fixture
def chat_model():
    fit_tokenizer("bytes", [], 0).with_template(TEMPLATE).save(Path())
    return save_tiny(Path("chat"), Path())


def prepared(row, **more):
    source = write_jsonl(Path("rows.jsonl"), [row])
    run("prepare_memmap.py", input=source, like="chat", out_dir="data", val_fraction=0, **more)
    data = open_data(Path("data"), "")
    rows = (data.splits["train"][i] for i in range(len(data.splits["train"])))
    parts = (np.split(row.frames[:-1, 0], [row.spans[0, 0]]) for row in rows)
    return ["|".join(map(data.processor.tokenizer.decode, two)) for two in parts]


def test_dialogues_and_plain_prompts_go_through_the_template_in_training(chat_model):
    start = "\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: Go\n\nAssistant:"
    asked = "<user>Hi.<assistant>Yes.<user>Go.<assistant>"
    expected = [f"{asked}|No.", f"{asked}|Now."]
    assert prepared({"chosen": f"{start} Now", "rejected": f"{start} No"}) == expected
    assert prepared({"prompt": start, "chosen": " Now", "rejected": " No"}) == expected
    assert prepared({"prompt": start, "chosen": f"{start} Now", "rejected": f"{start} No"}) == expected
    terse = start.strip().replace("\n\n", "\n")
    assert prepared({"prompt": terse, "chosen": " Now", "rejected": " No"}) == expected
    assert (
        prepared({"chosen": "Human: Hi\nAssistant: Now", "rejected": "Human: Hi\nAssistant: No"})[1]
        == "<user>Hi.<assistant>|Now."
    )
    assert prepared({"prompt": f"System: Be brief{start}", "completion": " Now"}) == [f"<system>Be brief.{expected[1]}"]
    assert prepared({"text": f"{start} Now"}) == ["<user>Hi.<assistant>|Yes.<user>Go.<assistant>Now."]
    assert prepared({"text": f"{start} Now"}, chat=False) == [f"|{start} Now"]
    assert prepared({"prompt": "Hi", "completion": "Yes"}) == ["<user>Hi.<assistant>|Yes."]
    assert prepared({"prompt": "<user>Hi.<assistant>", "completion": "Yes"}) == ["<user>Hi.<assistant>|Yes"]
    assert prepared({"chosen": "The sky is blue", "rejected": "The sky is a fish"})[1] == "The sky is| blue"


def asked_by(model, prompt, **more):
    return bytes(nanopref.load(model).generate(prompt, max_new_tokens=1, **more)[0].prompt_ids).decode()


def test_a_prompt_is_sampled_in_the_form_that_the_model_was_trained_on(chat_model):
    assert asked_by("chat", "Hi") == asked_by("chat", "Human: Hi\n\nAssistant:") == "<user>Hi.<assistant>"
    assert asked_by("chat", "Hi", chat=False) == "Hi"
    assert prepared({"prompt": "2+2=", "completion": "4"}, chat=False) == ["2+2=|4"]
    run("train_pretrain.py", data_dir="data", preload_checkpoint="chat")
    assert asked_by("out/pretrain", "2+2=") == "2+2="


def test_a_reference_reply_is_no_part_of_the_prompt(chat_model):
    turns = [{"role": "user", "content": "6 x 7?"}, {"role": "assistant", "content": "42"}]
    sharegpt = [{"from": "human", "value": "6 x 7?"}, {"from": "gpt", "value": "42"}]
    rows = [
        {"messages": turns},
        {"conversations": sharegpt},
        {"prompt": turns},
        {"prompt": "Human: 6 x 7?\n\nAssistant: 42"},
    ]
    run("sample.py", checkpoint="chat", prompts=write_jsonl(Path("prompts.jsonl"), rows), max_new_tokens=1)
    asked = {bytes(sample["prompt_ids"]) for sample in read_jsonl(Path("out/samples/samples.jsonl"))}
    assert asked == {b"<user>6 x 7?.<assistant>"}


def test_an_imported_model_samples_with_its_published_settings(chat_model):
    published = {"do_sample": True, "top_k": 1, "temperature": 0.7, "repetition_penalty": 1.8, "eos_token_id": 256}
    Path("chat/generation_config.json").write_text(json.dumps(published))
    ours, theirs = nanopref.load("chat"), load_theirs("chat")
    samples = ours.generate(["a", "Hello there", "abc"], max_new_tokens=30, batch_size=2)
    for sample in samples:
        ids = theirs.generate(torch.tensor([sample.prompt_ids]), max_new_tokens=30)[0, len(sample.prompt_ids) :]
        assert sample.ids == ids.tolist()
    assert ours.generate("a", max_new_tokens=30, repetition_penalty=1)[0].ids != samples[0].ids
    assert SpeechFormat.read(ROOT / "config/orpheus.json").sampling["repetition_penalty"] >= 1.1


def test_an_imported_model_is_tuned_at_a_rate_that_keeps_it(chat_model):
    prepared({"prompt": "Hi", "completion": "Yes"})
    for name, more, rate in (("all", {}, 2e-5), ("lora", {"lora_r": 2}, 2e-4), ("set", {"learning_rate": 1e-3}, 1e-3)):
        run("train_pretrain.py", data_dir="data", preload_checkpoint="chat", out_dir=name, **more)
        assert read_jsonl(Path(name, "metrics.jsonl"))[0]["lr"] == pytest.approx(rate)
    assert "resuming" in run("train_pretrain.py", out_dir="set", max_iters=2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"loss_type": "sigmoid"}, (0.1, "sum")),
        ({"loss_type": "sigmoid", "logp_reduction": "mean"}, (2, "mean")),
        ({"loss_type": "hinge", "dpo_beta": 0.3}, (0.3, "sum")),
        ({"loss_type": "simpo"}, (2, "mean")),
        ({"loss_type": "orpo"}, (0.1, "mean")),
    ],
)
def test_a_loss_brings_its_own_beta_and_reduction(dpo, given, expected):
    run("train_dpo.py", **dpo | given | {"max_iters": 1})
    assert tuple(settings(dpo["out_dir"])[name] for name in ("dpo_beta", "logp_reduction")) == expected


@pytest.mark.parametrize("fixture", ["audio", "voice"])
def test_pairs_of_sampled_files_hold_the_codes_that_made_them(request, fixture):
    model = request.getfixturevalue(fixture) / "run"
    run("sample.py", checkpoint=model, prompt="ab", num_samples=3, max_new_tokens=9, out_dir="samples")
    samples = read_jsonl(Path("samples/samples.jsonl"))
    shutil.copy("samples/00000_001.wav", "liked.wav")
    edited = bytearray(Path("samples/00000_002.wav").read_bytes())
    edited[44:1000] = bytes(956)
    Path("edited.wav").write_bytes(edited)
    sides = [("samples/00000_000.wav", "liked.wav"), ("edited.wav", "liked.wav")]
    pairs = [{"prompt": "ab", "rejected_audio": worse, "chosen_audio": better} for worse, better in sides]
    run("prepare_memmap.py", input=write_jsonl(Path("pairs.jsonl"), pairs), like=model, out_dir="data", val_fraction=0)
    rows = open_data(Path("data"), "").splits["train"]
    for i in (0, 1):
        assert rows[i].frames.tolist() == samples[i]["codes"]
        assert rows[i].spans[-1, 1] == len(samples[i]["codes"]) - samples[i]["is_cut"]
    assert rows[2].frames.tolist() != samples[2]["codes"] and len(soundfile.read("liked.wav")[0])


@pytest.mark.parametrize("targets", [r".*\.(q_proj|v_proj)", ["self_attn.q_proj"], "all-linear"])
def test_an_adapter_loads_however_peft_names_its_targets(chat_model, targets):
    import peft

    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    tuned = peft.get_peft_model(load_theirs("chat"), config).eval()
    tuned.save_pretrained("adapter")
    run("export.py", checkpoint="adapter", out_dir="merged")
    assert_same_logits("merged", tuned)


def test_an_update_smaller_than_a_step_of_bfloat16_survives_in_it(chat_model):
    before = {name: weight.bfloat16().float() for name, weight in chat_model.state_dict().items()}
    ids = torch.arange(40, 120)[None]
    chat_model.load_state_dict(before)
    chat_model(ids, labels=ids).loss.backward()
    updates = {name: -weight.grad.sign() * before[name].abs() / 1024 for name, weight in chat_model.named_parameters()}
    tuned = {name: before[name] + updates[name] for name in before}
    assert all(torch.equal(tuned[name].bfloat16().float(), before[name]) for name in before)
    safetensors.torch.save_file(tuned, "chat/model.safetensors", {"format": "pt"})
    run("export.py", checkpoint="chat", out_dir="narrow", dtype="bfloat16")
    saved = safetensors.torch.load_file("narrow/model.safetensors")
    kept = torch.cat([((saved[name] - before[name]) / update)[update != 0] for name, update in updates.items()])
    assert kept.mean() == pytest.approx(1, abs=0.05)
    prepared({"text": bytes(ids[0].tolist()).decode()})
    evaluate = {"checkpoint": "chat", "data_dir": "data", "split": "train"}
    wide, narrow = (
        json.loads(run("evaluate.py", **evaluate, dtype=dtype))["data"]["loss"] for dtype in ("auto", "bfloat16")
    )
    safetensors.torch.save_file(before, "chat/model.safetensors", {"format": "pt"})
    untuned = json.loads(run("evaluate.py", **evaluate, dtype="bfloat16"))["data"]["loss"]
    assert narrow - wide < (untuned - wide) / 2


def test_an_exported_card_names_its_method_and_no_local_path(chat_model, tmp_path):
    Path("judge.py").write_text("def score(sample):\n    return len(sample['text'])\n")
    Path("prompts.txt").write_text("a\nb\nc\n")
    places = {"preload_checkpoint": tmp_path / "chat", "prompts": tmp_path / "prompts.txt", "out_dir": tmp_path / "run"}
    run("train_grpo.py", **places, reward=f"{tmp_path}/judge.py:score,{tmp_path}/./judge.py:score", max_new_tokens=2)
    run("export.py", checkpoint="run")
    card = Path("out/exported/README.md").read_text()
    assert "GRPO" in card and "dpo" not in card.lower()
    assert not [file for file in Path("out/exported").iterdir() if str(tmp_path).encode() in file.read_bytes()]

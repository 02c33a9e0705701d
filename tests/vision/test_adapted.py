"""LoRA on the real classes of Qwen2.5-VL and SmolVLM, at a tiny random size."""

import json
import math
import re
import shutil

from configurator import Config

import pytest
import safetensors.torch
import tokenizers
import torch

from tests.helpers import launch, metrics, read_jsonl, refused, run, summary
from tests.vision.test_foveated import scene
from utils.hub import download
from utils.vision.storage import open_vision_model

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1, "initializer_range": 0.2}
QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_qwen(folder, text):
    import transformers

    vocabulary = tokenizers.Tokenizer.from_file(str(text / "corpus" / "tokenizer.json")).get_vocab()
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=QWEN_TOKENS)
    tokenizer.chat_template = QWEN_TEMPLATE
    tokenizer.save_pretrained(folder)
    images = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(images | {"min_pixels": 3136, "max_pixels": 12845056}))
    end, start, _, image, video = tokenizer.convert_tokens_to_ids(QWEN_TOKENS[1:])
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    return transformers.Qwen2_5_VLConfig(
        text_config=TEXT
        | {"vocab_size": len(tokenizer), "rope_parameters": rope, "bos_token_id": None, "eos_token_id": end},
        vision_config={"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
    )


def tiny_smolvlm(folder, text):
    import transformers

    shutil.copytree(
        download("HuggingFaceTB/SmolVLM-256M-Instruct", ["*.json"], ""),
        folder,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("*.safetensors"),
    )
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.Idefics3Config(
        text_config=TEXT | {"model_type": "llama", "vocab_size": 49280},
        vision_config=vision | {"image_size": 512, "patch_size": 16},
        image_token_id=49190,
        scale_factor=4,
        pad_token_id=2,
    )


@pytest.fixture(scope="module", params=[tiny_qwen, pytest.param(tiny_smolvlm, marks=pytest.mark.download)])
def base(request, tmp_path_factory, text):
    import transformers

    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(request.param(folder, text)).save_pretrained(folder)
    return folder


@pytest.fixture
def lora(base, scenes, tmp_path):
    places = {"data_dir": scenes, "preload_checkpoint": base, "out_dir": tmp_path / "a"}
    pixels = {"max_pixels_single": 128 * 128, "max_pixels_sequence": 32 * 32}
    return places | pixels | {"lora_r": 2, "batch_size": 4, "max_iters": 3, "learning_rate": 1e-2, "log_interval": 1}


def test_batched_losses_are_those_of_plain_peft_on_the_answer_alone(lora, base, scenes):
    import peft
    import transformers

    run("train_vlm.py", **lora)
    ours = open_vision_model(lora["out_dir"] / "model", Config(checkpoint="", seed=0))
    plain = peft.PeftModel.from_pretrained(
        transformers.AutoModelForImageTextToText.from_pretrained(base), lora["out_dir"] / "model"
    )
    assert all(weight.any() for name, weight in plain.named_parameters() if "lora_B" in name)
    rows = [scene(scenes, files, "grey", "deep red") for files in (["0.png"], [], ["7.mp4"], ["1.png"])]
    encoded = [ours.collator.encode(row) for row in rows]
    losses = ours.model(ours.collator.collate(encoded, range(4), "val"))["fine"].view(4, 2)
    tokenizer = ours.collator.processor.tokenizer
    for row, one, pair in zip(rows, encoded, losses, strict=True):
        assert tokenizer.decode(one.replies[1][0]) in ("deep red<|im_end|>", " deep red<end_of_utterance>")
        for (reply,), loss in zip(one.replies, pair, strict=True):
            inputs, reply = dict(ours.collator.inputs(row)[0]), torch.tensor([reply])
            labels = torch.cat([torch.full_like(inputs["input_ids"], -100), reply], dim=1)
            for name, more in (
                ("input_ids", reply),
                ("attention_mask", reply * 0 + 1),
                ("mm_token_type_ids", reply * 0),
            ):
                inputs |= {name: torch.cat([inputs[name], more], dim=1)} if name in inputs else {}
            assert loss.item() == pytest.approx(plain(**inputs, labels=labels).loss.item() * reply.numel(), abs=1e-3)
    per_frame = [one.prompt.count(ours.collator.model_config.image_token_id) / one.n_frames for one in encoded[::2]]
    assert per_frame[0] > per_frame[1] >= 1


def test_stage_b_continues_the_adapter_and_dpo_starts_at_ln_2(lora, scenes, tmp_path):
    run("train_vlm.py", **lora | {"report": True})
    assert (lora["out_dir"] / "best" / "adapter_model.safetensors").exists()
    later = {name: x for name, x in lora.items() if not name.startswith(("lora", "max_pixels"))}
    later["preload_checkpoint"] = lora["out_dir"]
    run("train_vlm.py", **later | {"out_dir": tmp_path / "b"})
    assert metrics(tmp_path / "b")[0]["val/loss"] == pytest.approx(summary(lora["out_dir"])["val/loss"], abs=1e-5)
    assert "lora_r=2" in refused("train_vlm.py", **later | {"out_dir": tmp_path / "c", "lora_r": 4})

    run("train_vlm.py", **later | {"out_dir": tmp_path / "dpo", "dpo": True, "data_dir": scenes / "pairs.jsonl"})
    rows = metrics(tmp_path / "dpo")
    assert rows[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-5) and rows[-1]["val/loss"] < math.log(2)
    asking = {"prompt": "Hue?", "video": scenes / "2.mp4", "max_new_tokens": 4, "num_samples": 2}
    run("sample.py", checkpoint=tmp_path / "dpo", **asking, out_dir=tmp_path / "samples")
    assert len({row["text"] for row in read_jsonl(tmp_path / "samples" / "samples.jsonl")}) == 2


def test_a_base_that_lacks_a_part_is_refused(lora, base, tmp_path):
    lora["preload_checkpoint"] = folder = shutil.copytree(base, tmp_path / "copy")
    weights = safetensors.torch.load_file(base / "model.safetensors")
    del weights[next(name for name in weights if "down_proj" in name)]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    assert "has no weights for" in refused("train_vlm.py", **lora)
    next(folder.glob("chat_template.*")).unlink()
    assert "no chat template" in refused("train_vlm.py", **lora)


def test_two_ranks_under_fsdp_and_a_resumed_run_agree_with_one_process(lora, tmp_path):
    lora |= {"lr_decay_iters": 3, "eval_interval": 1}
    run("train_vlm.py", **lora | {"out_dir": tmp_path / "one"})
    launch(
        "train_vlm.py", **lora | {"ranks": 2, "batch_size": 2, "fsdp": True, "grad_checkpointing": True, "max_iters": 2}
    )
    run("train_vlm.py", **lora)
    ours, expected = ([row["val/loss"] for row in metrics(folder)] for folder in (lora["out_dir"], tmp_path / "one"))
    assert ours == pytest.approx(expected, abs=1e-3)


def stored_as(dtype, base, folder):
    shutil.copytree(base, folder)
    stored = safetensors.torch.load_file(base / "model.safetensors")
    weights = {name: weight.bfloat16().to(dtype) for name, weight in stored.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return weights


def test_a_rank_holds_half_of_the_language_layers_and_the_other_matrices_in_16_bits(lora, base, tmp_path):
    stored = stored_as(torch.bfloat16, base, narrow := tmp_path / "narrow")
    is_layer = re.compile(r"(^model|text_model|language_model)\.layers\.").search
    # A layer has half of its float32 values here.
    sizes = {name: 2 if is_layer(name) or weight.ndim == 2 else 4 for name, weight in stored.items()}
    expected = sum(stored[name].numel() * size for name, size in sizes.items())
    output = launch("tests/vision/weights_held.py", narrow, ranks=2)
    assert output.count(f"{expected} bytes") == 2, output


def test_a_base_in_16_bits_trains_on_two_ranks_as_its_float32_copy_does_whatever_the_config_says(lora, base, tmp_path):
    narrow, wide = tmp_path / "narrow", tmp_path / "wide"
    for folder, dtype in ((narrow, torch.bfloat16), (wide, torch.float32)):
        stored_as(dtype, base, folder)
        (folder / "config.json").write_text((base / "config.json").read_text().replace('"float32"', '"float16"'))
        opened = open_vision_model(folder, Config(checkpoint=str(folder), seed=0))
        assert {weight.dtype for weight in opened.model.parameters() if weight.ndim == 2} == {dtype}
    run("train_vlm.py", **lora | {"preload_checkpoint": wide, "out_dir": tmp_path / "one"})
    output = launch("train_vlm.py", **lora | {"preload_checkpoint": narrow, "ranks": 2, "batch_size": 2, "fsdp": True})
    assert "Warning" not in output
    ours, expected = (metrics(folder) for folder in (lora["out_dir"], tmp_path / "one"))
    assert ours[0]["val/loss"] == pytest.approx(expected[0]["val/loss"], abs=1e-5)
    assert ours[-1]["val/loss"] == pytest.approx(expected[-1]["val/loss"], abs=1e-2)  # the adapter's start is rounded
    mixed = {"preload_checkpoint": narrow, "out_dir": tmp_path / "mixed", "dtype": "bfloat16", "max_iters": 1}
    run("train_vlm.py", **lora | mixed)
    assert metrics(mixed["out_dir"])[0]["val/loss"] == pytest.approx(expected[0]["val/loss"], abs=0.05)

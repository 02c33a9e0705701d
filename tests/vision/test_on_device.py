"""What `make test-gpu` checks of vision-language models."""

import torch

from tests.helpers import assert_samples_as_on_the_cpu, assert_trains_as_on_the_cpu
from tests.vision.test_adapted import tiny_qwen


def test_a_foveated_model(vlm, scenes):
    folder = assert_trains_as_on_the_cpu("train_vlm.py", **vlm, report=True)
    assert_samples_as_on_the_cpu(checkpoint=folder, image=scenes / "0.png", prompt="Hue?", max_new_tokens=4)


def test_an_adapter_on_a_published_model(scenes, text, tmp_path):
    import transformers

    torch.manual_seed(0)
    (base := tmp_path / "base").mkdir()
    transformers.AutoModelForImageTextToText.from_config(tiny_qwen(base, text)).save_pretrained(base)
    settings = {"max_pixels_single": 128 * 128, "max_pixels_sequence": 32 * 32, "batch_size": 4, "max_iters": 3}
    folder = assert_trains_as_on_the_cpu(
        "train_vlm.py", data_dir=scenes, preload_checkpoint=base, lora_r=2, lora_dropout=0.0, **settings
    )
    asked = {"image": scenes / "0.png", "prompt": "Hue?", "max_new_tokens": 4, "temperature": 0}
    assert_samples_as_on_the_cpu(checkpoint=folder, **asked)

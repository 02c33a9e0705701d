"""What `make test-gpu` checks of the judges: their real classes, with random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from tests.helpers import DEVICE, tone
from tests.peers import save_deaf_listeners
from utils.rewards.judges import Rewards
from utils.train.ranks import pick_device


def save_whisper():
    symbols = {symbol: i for i, symbol in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    marks = ["<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"]
    tokenizer = transformers.WhisperTokenizer(symbols | {mark: 256 + i for i, mark in enumerate(marks)}, [])
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained("whisper")
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 8))}
    ids = {"pad_token_id": 256, "bos_token_id": 256, "eos_token_id": 256, "decoder_start_token_id": 257}
    config = transformers.WhisperConfig(vocab_size=259, d_model=48, begin_suppress_tokens=None, **sizes, **ids)
    transformers.WhisperForConditionalGeneration(config).save_pretrained("whisper")


def save_quality():
    weights = transformers.WavLMModel(transformers.WavLMConfig()).state_dict()
    weights = {f"wavlm_model.{name}": weight for name, weight in weights.items()}
    weights |= {"proj_layer.CE.0.weight": torch.randn(1, 768), "proj_layer.CE.0.bias": torch.zeros(1)}
    Path("quality").mkdir()
    safetensors.torch.save_file(weights | {"layer_weights.CE": torch.zeros(13)}, "quality/model.safetensors")
    stored = {"proj_num_layer": 1, "target_transform": {"CE": {"mean": 5, "std": 1}}}
    Path("quality/config.json").write_text(json.dumps(stored))


def save_classifier():
    transformers.BertTokenizer({word: i for i, word in enumerate(["[PAD]", "[UNK]", "a", "cat"])}).save_pretrained("rm")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.5}
    transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).save_pretrained("rm")


JUDGES = {"asr:ctc": save_deaf_listeners, "cer:ctc": save_deaf_listeners, "speaker:xvector": save_deaf_listeners}
JUDGES |= {"asr:whisper": save_whisper, "cer:whisper": save_whisper}
JUDGES |= {"quality:quality": save_quality, "model:rm": save_classifier}
JUDGES |= {"speaker": lambda: None}  # its weights come with its package


@pytest.mark.parametrize("name", JUDGES)
def test_a_judge_scores_as_on_the_cpu(name, tmp_path):
    torch.manual_seed(0)
    JUDGES[name]()
    clips = [tone(tmp_path / f"{i}.wav", 200 + 90 * i, 0.6 + 0.3 * i) for i in range(3)]
    samples = [
        {"id": clip, "prompt": "a cat", "text": "cat " * i, "file_name": clip, "speaker_audio": clips[0]}
        for i, clip in enumerate(clips)
    ]
    ours, expected = (
        [one["reward"] for one in Rewards([name], pick_device(device)).score(samples, tmp_path)]
        for device in (DEVICE, "cpu")
    )
    assert np.ptp(expected) > 0 or name.startswith("cer")
    assert ours == pytest.approx(expected, rel=5e-3, abs=5e-3)

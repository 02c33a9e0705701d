"""Tiny random models from transformers, and ways to compare ours with them."""

import json
from pathlib import Path

import tokenizers
import torch

from model import GPT
from utils.data.batch import Segment
from utils.gpt.storage import open_model
from utils.model_files import find_model
from utils.nn.attention import SegmentAttention

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.1}
SIZES |= {"bos_token_id": None, "eos_token_id": 256}


def save_tiny(folder, tokenizer_folder, family="Llama", max_shard_size="1GB", **options):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in (p for p in model.parameters() if p.dim() == 1):
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((tokenizer_folder / name).read_bytes())
    return model


def save_csm(folder, mimi):
    """With random weights, and a tokenizer of bytes. Its processor writes turns as the published one does."""
    import transformers

    stack = {"intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    stack |= {"num_codebooks": mimi.config.num_quantizers, "vocab_size": mimi.config.codebook_size + 3}
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 32.0, "low_freq_factor": 0.1, "high_freq_factor": 0.5}
    depth = stack | {"hidden_size": 8, "backbone_hidden_size": 16}
    config = transformers.CsmConfig(
        **stack,
        hidden_size=16,
        text_vocab_size=260,
        rope_parameters=rope | {"original_max_position_embeddings": 32},
        depth_decoder_config=depth | {"rope_parameters": rope | {"original_max_position_embeddings": 4}},
        codec_config=mimi.config,
        **{"bos_token_id": 256, "pad_token_id": None, "audio_token_id": 258, "audio_eos_token_id": 259},
    )
    torch.manual_seed(0)
    model = transformers.CsmForConditionalGeneration(config)
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * 0.3 + (parameter.dim() == 1)
    model.lm_head.weight.data[-3:] = model.depth_decoder.codebooks_head.weight.data[..., -3:] = 0  # are never drawn
    model.codec_model = mimi
    model.save_pretrained(folder)
    symbols = {symbol: i for i, symbol in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(symbols, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(["<b>", "<e>", "<|AUDIO|>", "<|audio_eos|>"])
    ends = [("<b>", 256), ("<e>", 257)]
    backend.post_processor = tokenizers.processors.TemplateProcessing("<b> $A <e>", special_tokens=ends)
    names = {"bos_token": "<b>", "eos_token": "<e>", "pad_token": "<e>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)
    template = (
        "{% for m in messages %}{{ bos_token + '[' + m.role + ']' + m.content[0].text + eos_token }}"
        "{{ '<|AUDIO|><|audio_eos|>' if m.content[1:] }}{% endfor %}"
    )
    transformers.CsmProcessor(transformers.EncodecFeatureExtractor(), tokenizer, template).save_pretrained(folder)


def load_theirs(name):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def our_logits(name, ids):
    stored = open_model(find_model(str(name), "checkpoint")).merged()
    with torch.device("meta"):
        model = GPT(stored.config).eval()
    model.load_state_dict({key: stored.tensor(key).float() for key in stored.entries}, assign=True)
    hidden = model.hidden(ids[:, None], torch.arange(len(ids)), SegmentAttention((Segment(len(ids)),)))
    return model.head("text").logits(hidden)[:, : stored.config.text_codebook_size]


@torch.no_grad()
def assert_same_logits(name, theirs, ids=None):
    ids = torch.arange(40, 120, 2) if ids is None else ids
    torch.testing.assert_close(our_logits(name, ids), theirs(ids[None]).logits[0], atol=1e-4, rtol=0)


def save_deaf_listeners():
    """Folders of a CTC model and of an x-vector model, both tiny and random."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    sizes |= {"conv_dim": [8] * 7, "tdnn_dim": [8] * 5, "xvector_output_dim": 8, "vocab_size": 6}
    config = transformers.Wav2Vec2Config(**sizes, initializer_range=0.5)
    Path("vocab.json").write_text(json.dumps({c: i for i, c in enumerate(["<pad>", "<unk>", *"|ACT"])}))
    extractor = transformers.Wav2Vec2FeatureExtractor()
    transformers.Wav2Vec2Processor(extractor, transformers.Wav2Vec2CTCTokenizer("vocab.json")).save_pretrained("ctc")
    transformers.Wav2Vec2ForCTC(config).save_pretrained("ctc")
    transformers.Wav2Vec2ForXVector(config).save_pretrained("xvector")
    extractor.save_pretrained("xvector")

"""The Llama family's configs and weights in transformers, to and from ours."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import funcy
import torch
from torch import Tensor

from ..data.processor import Processor
from ..errors import UserError
from ..files import write_json
from ..layouts import layout_of
from ..layouts.text import Text
from ..model_files import StoredTensor
from . import GPTConfig

_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_DEFAULTS: dict[str, dict[str, Any]] = {  # what transformers takes for a key that a config leaves out
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
}
_ACTIVATIONS: dict[str, Any] = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
_ROPE_KEYS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}
_MUST_BE_OFF = (
    "quantization_config",
    "auto_map",
    "rope_interleaved",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)
_OUTER_NAMES = {"model.embed_tokens.weight": "embeddings.text.weight", "lm_head.weight": "heads.text.weight"}
_UNSTATED_CONTEXT = 2048
ADAPTER_SETTINGS: dict[str, Any] = {}


def our_name(name: str) -> str:
    return _OUTER_NAMES.get(name, name.removeprefix("model."))


def their_name(name: str) -> str:
    return next((theirs for theirs, ours in _OUTER_NAMES.items() if ours == name), f"model.{name}")


def import_config(stored: dict[str, Any], origin: str) -> GPTConfig:
    def refuse(name: str, value: Any, supported: Any) -> UserError:
        return UserError(f"{origin} has {name}={value!r}, which nanopref doesn't implement. It takes {supported}.")

    family = stored["model_type"]
    if family not in _CLASSES:
        raise refuse("model_type", family, ", ".join(_CLASSES))
    c = _DEFAULTS[family] | stored
    if (c.get("architectures") or [""])[0] not in ("", f"{_CLASSES[family]}ForCausalLM"):
        raise refuse("architectures", c["architectures"], f"{_CLASSES[family]}ForCausalLM")
    for name in _MUST_BE_OFF:
        if c.get(name):
            raise refuse(name, c[name], "models without it")
    if c.get("hidden_act", "silu") not in _ACTIVATIONS:
        raise refuse("hidden_act", c["hidden_act"], ", ".join(_ACTIVATIONS))
    bias = bool(c.get("attention_bias")) and family in ("llama", "qwen3")
    if bias != (bool(c.get("mlp_bias")) and family == "llama"):
        raise refuse("attention_bias", bias, "biases in both attention and the MLP (mlp_bias), or in neither")

    max_positions = c.get("max_position_embeddings", _UNSTATED_CONTEXT)
    rope = {"rope_theta": c.get("rope_theta", 10_000.0), "original_max_position_embeddings": max_positions}
    rope |= c.get("rope_scaling") or c.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in _ROPE_KEYS:
        raise refuse("rope_type", rope_type, ", ".join(_ROPE_KEYS))
    if (factor := rope.get("partial_rotary_factor", c.get("partial_rotary_factor"))) not in (None, 1):
        raise refuse("partial_rotary_factor", factor, "1")

    n_layer, n_head = c["num_hidden_layers"], c["num_attention_heads"]
    window = c.get("sliding_window") if family == "mistral" or c.get("use_sliding_window") else None
    slides = [family == "mistral" or i >= c.get("max_window_layers", 0) for i in range(n_layer)]
    if family != "mistral" and c.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in c["layer_types"]]
    window = window if any(slides) else None
    period = slides.index(False) + 1 if window and not all(slides) else 0
    if period and slides != [(i + 1) % period != 0 for i in range(n_layer)]:
        raise refuse("use_sliding_window", True, "a window in all layers, or in all but every n-th")

    return GPTConfig(
        text_codebook_size=c["vocab_size"],
        block_size=max_positions,
        max_position_embeddings=max_positions,
        n_layer=n_layer,
        n_head=n_head,
        n_kv_head=c.get("num_key_value_heads") or n_head,
        d_head=c.get("head_dim") or c["hidden_size"] // n_head,
        n_embd=c["hidden_size"],
        d_mlp=c["intermediate_size"],
        activation_f=_ACTIVATIONS[c.get("hidden_act", "silu")],
        bias=bias,
        qkv_bias=family == "qwen2",
        norm_eps=c.get("rms_norm_eps", 1e-6),
        use_qk_norm=family == "qwen3",
        rope_theta=float(rope["rope_theta"]),
        rope_scaling={"rope_type": rope_type, **{k: rope[k] for k in _ROPE_KEYS[rope_type]}}
        if rope_type != "default"
        else None,
        tie_word_embeddings=c.get("tie_word_embeddings", False),
        attention_sliding_window_size=window,
        global_every_n_layers=period,
    )


def export_config(config: GPTConfig) -> dict[str, Any]:
    """In the form that both transformers 4 and 5 read."""
    windows = [config.window(layer) for layer in range(config.n_layer)]
    family = "qwen3" if config.use_qk_norm else "qwen2" if config.qkv_bias else "mistral" if any(windows) else "llama"
    obstacles = {
        "it has audio streams, and wasn't prepared with speech_format=csm": bool(config.audio_streams),
        "no architecture there has bias=True beside use_qk_norm or a sliding window": config.bias and family != "llama",
        "no architecture there has qkv_bias beside use_qk_norm": config.qkv_bias and config.use_qk_norm,
        "global_every_n_layers needs use_qk_norm there": family == "mistral" and not all(windows),
        "Llama's width must be a multiple of n_head there": family == "llama" and config.n_embd % config.n_head != 0,
    }
    if found := [reason for reason, holds in obstacles.items() if holds]:
        raise UserError(
            f"This model has no equivalent in transformers: {'; '.join(found)}. Export it with --format=pt."
        )
    exported = {
        "model_type": family,
        "architectures": [f"{_CLASSES[family]}ForCausalLM"],
        "vocab_size": config.text_codebook_size,
        "max_position_embeddings": config.context,
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.n_kv_head,
        "head_dim": config.d_head,
        "hidden_size": config.n_embd,
        "intermediate_size": config.d_mlp,
        "hidden_act": next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation_f),
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "rope_scaling": config.rope_scaling,
        "tie_word_embeddings": config.tie_word_embeddings,
    }
    if family == "llama":
        return exported | {"attention_bias": config.bias, "mlp_bias": config.bias}
    exported["sliding_window"] = config.attention_sliding_window_size if any(windows) else None
    if family == "mistral":
        return exported
    layer_types = ["sliding_attention" if window else "full_attention" for window in windows]
    return exported | {"use_sliding_window": any(windows), "layer_types": layer_types}


def import_model(
    folder: Path, settings: dict[str, Any], theirs: dict[str, StoredTensor]
) -> tuple[GPTConfig, Processor, dict[str, StoredTensor]]:
    config = import_config(settings, str(folder / "config.json"))
    entries = {our_name(name): entry for name, entry in theirs.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tie_word_embeddings and "heads.text.weight" in entries:
        head = entries["heads.text.weight"]
        if torch.equal(head.read(), entries.setdefault("embeddings.text.weight", head).read()):
            del entries["heads.text.weight"]
        else:  # transformers keeps both
            config = replace(config, tie_word_embeddings=False)
    return config, Processor.load(folder), entries


def export_model(
    folder: Path, weights: dict[str, Tensor], config: GPTConfig, processor: Processor
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Write the processor's files, and return the config and the weights."""
    if config.embed_scale_factor != 1:  # transformers has no such factor, so it goes into the embedding
        embedding = weights["embeddings.text.weight"]
        weights = (
            {"heads.text.weight": embedding}
            | weights
            | {"embeddings.text.weight": embedding * config.embed_scale_factor}
        )
        config = replace(config, tie_word_embeddings=False)
    settings = export_config(config)
    tokenizer = processor.tokenizer
    if tokenizer is None:
        raise UserError("This model has no tokenizer, which transformers needs. Export it with --format=pt.")
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.end_id, "pad_token_id": None}
    tokenizer.settings["chat_template"] = tokenizer.template_source
    processor.save(folder)
    ends = cast(Text, layout_of(config, processor)).ends
    generation = ids | {"pad_token_id": tokenizer.end_id} | tokenizer.generation | {"eos_token_id": ends}
    write_json(folder / "generation_config.json", generation)
    unpadded = {
        name: w[: config.text_codebook_size] if name.endswith(".text.weight") else w for name, w in weights.items()
    }
    return settings | ids, funcy.walk_keys(their_name, unpadded)

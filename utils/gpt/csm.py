"""Sesame's CSM as transformers stores it, to and from ours: its config, its weights and its processor."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import funcy
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.processor import Processor
from ..errors import UserError
from ..files import write_json
from ..layouts.csm import csm_format
from ..model_files import StoredTensor
from ..nn.lora import FOR_CSM
from ..text.tokenizer_files import load_tokenizer
from . import GPTConfig, llama

CLASS = "CsmForConditionalGeneration"
ADAPTER_SETTINGS = FOR_CSM
_CODEC = "codec_model."
_TABLE = "backbone_model.embed_tokens.embed_audio_tokens.weight"
_DEPTH_TABLE = "depth_decoder.model.embed_tokens.weight"
_DEPTH_HEADS = "depth_decoder.codebooks_head.weight"
_PREFIXES = {  # ours -> theirs; the first match counts
    "embeddings.text.": "embed_text_tokens.",
    "heads.semantic_0.": "lm_head.",
    "depth.in_proj.": "depth_decoder.model.inputs_embeds_projector.",
    "depth.": "depth_decoder.model.",
    "": "backbone_model.",
}
# What transformers takes for a key that a config leaves out: the published sizes.
_SHARED = {"num_codebooks": 32, "vocab_size": 2051, "intermediate_size": 8192, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
_BACKBONE = _SHARED | {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32}
_BACKBONE |= {"num_key_value_heads": 8, "text_vocab_size": 128256}
_DEPTH = _SHARED | {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8}
_DEPTH |= {"num_key_value_heads": 2, "max_position_embeddings": 33}
_OF_A_STACK = "n_layer n_head n_kv_head d_head n_embd d_mlp activation_f bias norm_eps rope_theta rope_scaling".split()  # noqa: SIM905
_CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ bos_token }}[{{ turn.role }}]"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }}{% endfor %}{{ eos_token }}"
    "{% for part in turn.content if part.type == 'audio' %}<|AUDIO|><|audio_eos|>{% endfor %}{% endfor %}"
)


def their_name(name: str) -> str:
    return next(theirs + name.removeprefix(ours) for ours, theirs in _PREFIXES.items() if name.startswith(ours))


def our_name(name: str) -> str:
    return next(
        (ours + name.removeprefix(theirs) for ours, theirs in _PREFIXES.items() if name.startswith(theirs)), name
    )


def import_model(
    folder: Path, settings: dict[str, Any], theirs: dict[str, StoredTensor]
) -> tuple[GPTConfig, Processor, dict[str, StoredTensor]]:
    origin, settings = str(folder / "config.json"), _BACKBONE | settings
    if settings.get("codebook_eos_token_id", 0) != 0:
        raise UserError(f"{origin} has another codebook_eos_token_id than 0, which nanopref doesn't implement.")
    n_streams, n_ids = settings["num_codebooks"], settings["vocab_size"]
    sound = {name.removeprefix(_CODEC): entry.read() for name, entry in theirs.items() if name.startswith(_CODEC)}
    if not sound:
        raise UserError(f"{folder} lacks the weights of CSM's codec. Save the whole {CLASS}.")
    from ..audio.neural_codecs import NeuralCodec  # which a job on text doesn't need

    codec = NeuralCodec.of_weights({"model_type": "mimi"} | (settings.get("codec_config") or {}), sound, n_streams)
    tokenizer = load_tokenizer(folder)
    speech = csm_format(tokenizer)

    def stack(stored: dict[str, Any]) -> GPTConfig:
        return llama.import_config(stored | {"model_type": "llama", "architectures": None}, origin)

    backbone, depth = stack(settings), stack(_DEPTH | (settings.get("depth_decoder_config") or {}))
    config = replace(
        backbone,
        **cast(Any, codec.streams),
        text_codebook_size=settings["text_vocab_size"],
        t_text=backbone.block_size // 2,
        t_audio=backbone.block_size // 2,
        tie_word_embeddings=True,  # it has no text head
        depth_decoder=funcy.project(vars(depth), _OF_A_STACK),
        turn_ids=speech.turn_ids,
        n_spare_ids=n_ids - codec.streams["semantic_codebook_size"],
    )
    tables = [theirs[name] for name in (_TABLE, _DEPTH_TABLE) if name in theirs]
    if len(tables) == 2 and not torch.equal(tables[0].read(), tables[1].read()):
        raise UserError(f"The two decoders of {folder} have different code embeddings, and ours share theirs.")
    if not tables or _DEPTH_HEADS not in theirs:
        raise UserError(f"{folder} lacks CSM's code embeddings or heads. Restore its weights.")
    joined = (_CODEC, _TABLE, _DEPTH_TABLE, _DEPTH_HEADS)
    entries = {our_name(name): entry for name, entry in theirs.items() if not name.startswith(joined)}
    for i, stream in enumerate(config.audio_streams):
        rows = partial(tables[0].read, slice(i * n_ids, (i + 1) * n_ids))
        entries[f"embeddings.{stream}.weight"] = _padded(StoredTensor((n_ids, config.n_embd), rows), config, stream)
        own = StoredTensor((n_ids, depth.n_embd), partial(_head, theirs[_DEPTH_HEADS], i - 1))
        entries[f"heads.{stream}.weight"] = _padded(own if i else theirs["lm_head.weight"], config, stream)
    return config, Processor(tokenizer, codec, speech), entries


def _head(stacked: StoredTensor, i: int) -> Tensor:
    return stacked.read(slice(i, i + 1))[0].T


def _padded(entry: StoredTensor, config: GPTConfig, stream: str) -> StoredTensor:
    n_rows = config.table_size(stream)
    return StoredTensor((n_rows, entry.shape[1]), lambda: F.pad(entry.read(), (0, 0, 0, n_rows - entry.shape[0])))


def export_model(
    folder: Path, weights: Mapping[str, Tensor], config: GPTConfig, processor: Processor
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Write the processor's files, and return the config and the weights."""
    tokenizer, speech = processor.tokenizer, processor.speech_format
    network = processor.codec.network if processor.codec else None
    backbone, depth = (_stack_settings(stack) for stack in (config, config.depth_config))
    if not (tokenizer and speech and network and network.config["model_type"] == "mimi"):
        raise UserError("CSM's codec is Mimi, and this model has another. Export it with --format=pt.")
    assert config.turn_ids
    streams = list(config.audio_streams)
    n_ids = config.n_ids[streams[0]]
    sizes = {"num_codebooks": len(streams), "vocab_size": n_ids}
    settings = backbone | sizes | {
        "model_type": "csm",
        "architectures": [CLASS],
        "text_vocab_size": config.text_codebook_size,
        "tie_codebooks_embeddings": True,
        "bos_token_id": speech.before_text[0],
        "pad_token_id": None,
        "audio_token_id": config.turn_ids[0],
        "audio_eos_token_id": config.turn_ids[1],
        "codebook_eos_token_id": 0,
        "codebook_pad_token_id": n_ids - 1,
        "depth_decoder_config": depth | sizes | {"backbone_hidden_size": config.n_embd, "max_position_embeddings": 33},
        "codec_config": network.config | {"num_quantizers": len(streams)},
    }  # fmt: skip
    tables, heads = ([f"{kind}.{stream}.weight" for stream in streams] for kind in ("embeddings", "heads"))
    exported = {their_name(name): weight for name, weight in funcy.omit(dict(weights), tables + heads).items()}
    exported["embed_text_tokens.weight"] = weights["embeddings.text.weight"][: config.text_codebook_size]
    exported[_TABLE] = torch.cat([weights[name][:n_ids] for name in tables])
    exported[_DEPTH_TABLE] = exported[_TABLE].clone()  # some releases of transformers don't tie the two
    exported["lm_head.weight"] = weights[heads[0]][:n_ids]
    exported[_DEPTH_HEADS] = torch.stack([weights[name][:n_ids].T for name in heads[1:]]).contiguous()
    for name, weight in network.weights.tensors.items():
        layer = funcy.re_find(r"acoustic_residual_vector_quantizer\.layers\.(\d+)", name)
        if int(layer or 0) < len(streams) - 1:
            exported[_CODEC + name] = weight.clone()

    kind = {"processor_class": "CsmProcessor"}
    tokenizer.settings |= kind | {"pad_token": tokenizer.settings.get("pad_token") or tokenizer.settings["eos_token"]}
    tokenizer.settings.pop("chat_template", None)
    tokenizer.save(folder)
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
    extractor = {"feature_extractor_type": "EncodecFeatureExtractor", "sampling_rate": network.config["sampling_rate"]}
    write_json(folder / "preprocessor_config.json", kind | extractor)
    drawing = {"do_sample": True, "max_new_tokens": config.max_frames, "depth_decoder_do_sample": True}
    write_json(folder / "generation_config.json", tokenizer.generation or drawing)
    return settings, exported


def _stack_settings(stack: GPTConfig) -> dict[str, Any]:
    settings = llama.export_config(replace(stack, semantic_n_codebooks=0, coarse_n_codebooks=0))
    if settings["model_type"] != "llama" or stack.embed_scale_factor != 1:
        raise UserError("CSM has no use_qk_norm, sliding window or embed_scale_factor. Export this with --format=pt.")
    return funcy.omit(settings, ["model_type", "architectures", "tie_word_embeddings"])

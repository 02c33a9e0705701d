"""How would listeners rate a clip? Audiobox Aesthetics' "content enjoyment", from 1 to 10 (Tjandra et al. 2025).

It is WavLM with a small head. The weights are read into transformers' WavLM, since Meta's package needs torchaudio.
"""

import re
from collections.abc import Sequence

import funcy
import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.samples import Sample
from ..errors import UserError, require
from ..files import read_json
from ..hub import transformers_folder
from .judge import SAMPLE_RATE, Judge, Setup, wave_of

_AXIS = "CE"
_WINDOW = 10 * SAMPLE_RATE  # the most that it was trained on
_SHORTEST = SAMPLE_RATE // 10
_WINDOWS_AT_ONCE = 8
_RENAMES = {  # fairseq's names, and transformers'
    r"(conv_layers\.\d)\.0\.": r"\1.conv.",
    r"(conv_layers\.0)\.2\.": r"\1.layer_norm.",
    r"^layer_norm": "feature_projection.layer_norm",
    r"post_extract_proj": "feature_projection.projection",
    r"pos_conv\.0": "pos_conv_embed.conv",
    r"weight_g": "parametrizations.weight.original0",
    r"weight_v": "parametrizations.weight.original1",
    r"self_attn_layer_norm": "layer_norm",
    r"self_attn": "attention",
    r"grep_a": "gru_rel_pos_const",
    r"grep_linear": "gru_rel_pos_linear",
    r"relative_attention_bias": "rel_attn_embed",
    r"fc1": "feed_forward.intermediate_dense",
    r"fc2": "feed_forward.output_dense",
    r"mask_emb": "masked_spec_embed",
}


def predicted_quality(name: str, setup: Setup) -> Judge:
    encoder, layer_shares, head, scale = _load(name, setup.device)

    @torch.inference_mode()
    def rate(windows: list[np.ndarray]) -> list[float]:
        outputs = encoder(torch.tensor(np.stack(windows), device=setup.device), output_hidden_states=True)
        layers = torch.stack([states.mean(dim=1) for states in outputs.hidden_states], dim=2)  # (windows, width, 13)
        scores = head(F.normalize(layers @ layer_shares))[:, 0]
        return (scores * scale["std"] + scale["mean"]).clamp(1, 10).tolist()

    def judge(samples: Sequence[Sample]) -> list[float]:
        clips = [_windows_of(wave_of(sample)) for sample in samples]
        windows = funcy.lcat(clips)
        scores = np.zeros(len(windows))
        # The encoder normalises over time, so only windows of one length can share a batch.
        for same_length in funcy.group_by(lambda i: len(windows[i]), range(len(windows))).values():
            for batch in funcy.chunks(_WINDOWS_AT_ONCE, same_length):
                scores[batch] = rate([windows[i] for i in batch])
        ends = np.cumsum([len(clip) for clip in clips])
        return [float(own.mean()) for own in np.split(scores, ends[:-1])]

    return judge


def _windows_of(wave: np.ndarray) -> list[np.ndarray]:
    long_enough = np.pad(wave, (0, max(0, _SHORTEST - len(wave))))
    return np.array_split(long_enough, -(-len(long_enough) // _WINDOW))


def _load(name: str, device: torch.device) -> tuple[nn.Module, Tensor, nn.Module, dict[str, float]]:
    """The encoder, the share of each of its layers, the head, and the mean and spread of the head's targets."""
    transformers = require("transformers", "reward=quality")
    folder = transformers_folder(name, "reward")
    stored = read_json(folder / "config.json")
    if _AXIS not in stored.get("target_transform", {}) or not (folder / "model.safetensors").is_file():
        raise UserError(f"reward=quality:{name} is no model of the Audiobox Aesthetics kind. Write plain quality.")
    weights = safetensors.torch.load_file(folder / "model.safetensors")

    def part(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}

    with torch.device("meta"):
        encoder = transformers.WavLMModel(transformers.WavLMConfig())
        width = encoder.config.hidden_size
        blocks = [
            (nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(stored["proj_num_layer"] - 1)
        ]
        head = nn.Sequential(*funcy.cat(blocks), nn.Linear(width, 1))
    try:
        encoder.load_state_dict(funcy.walk_keys(_renamed, part("wavlm_model.")), assign=True)
        head.load_state_dict(part(f"proj_layer.{_AXIS}."), assign=True)
    except RuntimeError:
        raise UserError(f"reward=quality:{name} has other layers than Meta's model. Write plain quality.") from None
    layer_shares = weights[f"layer_weights.{_AXIS}"].softmax(dim=0)
    return encoder.to(device).eval(), layer_shares.to(device), head.to(device), stored["target_transform"][_AXIS]


def _renamed(key: str) -> str:
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key

"""DINOv2, which keeps each layer's keys and values so that later queries can look at a frame for little work.

F counts frames, G the glances at each, and P the patches, with the class token before them.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError
from ..files import read_json
from ..model_files import WEIGHTS, read_tensors

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_THEIR_NAMES = {
    r"^layers": "encoder.layer",
    r"\.(query|key|value)\.": r".attention.attention.\1.",
    r"\.output\.": ".attention.output.dense.",
    r"\.(fc\d)\.": r".mlp.\1.",
    r"\.scale(\d)": r".layer_scale\1.lambda1",
    r"^patches": "embeddings.patch_embeddings.projection",
    r"^(cls_token|position_embeddings)": r"embeddings.\1",
    r"^norm": "layernorm",
}


@dataclass(frozen=True)
class EncoderConfig:
    n_layer: int
    n_head: int
    width: int
    d_mlp: int
    patch_size: int
    norm_eps: float
    image_size: int

    @classmethod
    def of_dinov2(cls, folder: Path, image_size: int) -> "EncoderConfig":
        theirs = read_json(folder / "config.json")
        if theirs.get("model_type") != "dinov2":
            raise UserError(f"dino names {folder}, which holds no DINOv2. Try facebook/dinov2-small.")
        plain = {"use_swiglu_ffn": False, "hidden_act": "gelu", "qkv_bias": True}
        if name := next((name for name, value in plain.items() if theirs.get(name, value) != value), None):
            raise UserError(f"dino has {name}={theirs[name]!r}, which isn't implemented. Try facebook/dinov2-small.")
        if image_size % theirs["patch_size"]:
            raise UserError(f"image_size={image_size} must be a multiple of the patch size, {theirs['patch_size']}.")
        shape = (theirs[name] for name in ("num_hidden_layers", "num_attention_heads", "hidden_size"))
        d_mlp = int(theirs["hidden_size"] * theirs["mlp_ratio"])
        return cls(*shape, d_mlp, theirs["patch_size"], theirs["layer_norm_eps"], image_size)  # type: ignore[call-arg]

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size


class Encoding(NamedTuple):
    memory: list[tuple[Tensor, Tensor]]  # keys and values of the layers that a query passes: (F, heads, P, d_head)
    start: Tensor  # (F, 1, width): the class token as it enters the first of them


class _Layer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, self.n_head = config.width, config.n_head
        self.norm1, self.norm2 = (nn.LayerNorm(width, config.norm_eps) for _ in range(2))
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(width, config.d_mlp), nn.Linear(config.d_mlp, width)
        self.scale1, self.scale2 = (nn.Parameter(torch.empty(width)) for _ in range(2))

    def forward(self, x: Tensor, memory: tuple[Tensor, Tensor] | None, is_last: bool = False) -> tuple[Tensor, ...]:
        """Patches give their next state, keys and values. Queries, given `memory`, give theirs and their attention."""
        normed = self.norm1(x)
        if memory:
            weights = (self._heads(self.query(normed)) @ memory[0].mT * memory[0].shape[-1] ** -0.5).softmax(dim=-1)
            return self._finish(x, weights @ memory[1]), weights.detach()
        keys, values = self._heads(self.key(normed)).contiguous(), self._heads(self.value(normed)).contiguous()
        if not is_last:  # whose patch states nothing reads
            x = self._finish(x, F.scaled_dot_product_attention(self._heads(self.query(normed)), keys, values))
        return x, keys, values

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.n_head, -1)).transpose(1, 2)

    def _finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.scale1 * self.output(attended.transpose(1, 2).flatten(2))
        return x + self.scale2 * self.fc2(F.gelu(self.fc1(self.norm2(x))))


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig, deep_query: bool) -> None:
        super().__init__()
        self.config, self._first_queried = config, 0 if deep_query else config.n_layer - 1
        self.patches = nn.Conv2d(3, config.width, config.patch_size, config.patch_size)
        self.cls_token = nn.Parameter(torch.empty(1, 1, config.width))
        self.position_embeddings = nn.Parameter(torch.empty(1, 1 + config.grid**2, config.width))
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.n_layer))
        self.norm = nn.LayerNorm(config.width, config.norm_eps)

    def encode(self, pixels: Tensor) -> Encoding:
        """`pixels` are bytes, (F, image_size, image_size, 3)."""
        x, memory, starts = self._embed(pixels), [], []
        for i, layer in enumerate(self.layers):
            starts.append(x[:, :1].clone())
            x, keys, values = layer(x, None, i == len(self.layers) - 1)
            if i >= self._first_queried:
                memory.append((keys, values))
        return Encoding(memory, starts[self._first_queried])

    def patch_states(self, pixels: Tensor) -> Tensor:
        """DINOv2's own output, (F, patches, width)."""
        x = self._embed(pixels)
        for layer in self.layers:
            x = layer(x, None)[0]
        return self.norm(x[:, 1:])

    def _embed(self, pixels: Tensor) -> Tensor:
        colours = [(plane / 255 - mean) / std for plane, mean, std in zip(pixels.unbind(3), _MEAN, _STD, strict=True)]
        patches = self.patches(torch.stack(colours, dim=1)).flatten(2).mT
        return torch.cat([self.cls_token.expand(len(pixels), -1, -1), patches], dim=1) + self.position_embeddings

    def look(self, encoding: Encoding, queries: Tensor) -> tuple[Tensor, Tensor]:
        """(F, G, width) -> what each glance saw, (F, G, width), and its last layer's attention, (F, G, patches).

        A query is an offset from the class token, in units of its size. So a query of zero sees what DINOv2 itself
        would report, and training starts from that.
        """
        x = encoding.start + queries * encoding.start.detach().std(dim=-1, keepdim=True)
        for layer, memory in zip(list(self.layers)[self._first_queried :], encoding.memory, strict=True):
            x, weights = layer(x, memory)
        return self.norm(x), F.normalize(weights.float().mean(dim=1)[..., 1:], p=1, dim=-1)

    def flops(self, n_frames: int) -> float:
        """Of a forward pass."""
        config, n_tokens = self.config, 1 + self.config.grid**2
        per_token = config.width * (4 * config.width + 2 * (config.d_mlp + n_tokens))  # in a layer
        return 2.0 * n_frames * n_tokens * config.n_layer * per_token


def dinov2_weight(folder: Path, config: EncoderConfig, name: str, shape: torch.Size) -> Tensor:
    """From a transformers folder. Position embeddings are resized once, here, as transformers does in each pass."""
    theirs = name
    for pattern, replacement in _THEIR_NAMES.items():
        theirs = re.sub(pattern, replacement, theirs)
    if name != "position_embeddings":
        return read_tensors(folder / WEIGHTS)(theirs, shape)
    table = read_tensors(folder / WEIGHTS)(theirs, None).float()
    square = table[:, 1:].mT.unflatten(2, (round((table.shape[1] - 1) ** 0.5), -1))
    return torch.cat([table[:, :1], F.interpolate(square, config.grid, mode="bicubic").flatten(2).mT], dim=1)

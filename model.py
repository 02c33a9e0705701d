"""A GPT that reads a text prompt and writes parallel streams of audio codes. With no audio streams, it writes text.

The blocks are a superset of Llama's, with the same parameter names. A batch is one flat run of positions
(utils/data/batch.py), so tensors here have no batch dimension: T counts positions, and C is n_embd.
"""

import math
from collections.abc import Callable
from dataclasses import MISSING, asdict, dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import funcy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

if TYPE_CHECKING or not __package__:
    from utils.nn import Attend, Attention, Batch, Head, RMSNorm, RowShape, Segment, SegmentAttention, costs, scoring
else:  # in a program that imports nanopref, and may have a `utils` of its own
    from .utils.nn import Attend, Attention, Batch, Head, RMSNorm, RowShape, Segment, SegmentAttention, costs, scoring

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
_WORTH_RECOMPUTING = 1 << 19  # values in an MLP's hidden layer


@dataclass(frozen=True, kw_only=True)
class GPTConfig(RowShape):
    """Stored with every model. train_pretrain.py explains most fields. A default here must never change."""

    n_layer: int
    n_head: int
    n_kv_head: int
    d_head: int
    n_embd: int
    d_mlp: int
    activation_f: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"
    bias: bool = False
    qkv_bias: bool = False  # on queries, keys and values alone, as in Qwen2
    dropout: float = 0.0
    norm_eps: float = 1e-5
    use_qk_norm: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None  # as transformers gives it: linear or llama3
    embed_scale_factor: float = 1.0
    tie_word_embeddings: bool = True
    attention_sliding_window_size: int | None = None
    global_every_n_layers: int = 0
    stage: int = 0  # how often pretraining has been continued

    def window(self, layer: int) -> int | None:
        is_global = self.global_every_n_layers and (layer + 1) % self.global_every_n_layers == 0
        return None if is_global else self.attention_sliding_window_size

    @cached_property
    def depth_config(self) -> "GPTConfig":
        """The shape of the depth decoder's blocks."""
        return replace(self, attention_sliding_window_size=None, **self.depth_decoder or {})

    def essentials(self) -> dict[str, Any]:
        """The fields that aren't at their default: a field added later then leaves fingerprints as they were."""
        values = asdict(self)
        return {f.name: values[f.name] for f in fields(self) if f.default is MISSING or values[f.name] != f.default}


def _rope_tables(config: GPTConfig, position_ids: Tensor) -> Tensor:
    """(2, T, 1, d_head): cosines, and sines with the sign that `_rotate` needs."""
    frequencies = 1 / config.rope_theta ** (
        torch.arange(0, config.d_head, 2, device=position_ids.device) / config.d_head
    )
    if scaling := config.rope_scaling:
        slowed = frequencies / scaling["factor"]
        if scaling["rope_type"] == "llama3":  # waves that turned often in the first context stay as they were
            turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            slowed = slowed.lerp(frequencies, ((turns - low) / (high - low)).clamp(0, 1))
        frequencies = slowed
    angles = position_ids[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn each pair of features (i, i + d_head / 2) by its position's angle."""
    return torch.addcmul(x * rope[0], x.roll(x.shape[-1] // 2, dims=-1), rope[1]).type_as(x)


class _Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.d_head = config.d_head
        qkv_bias = config.bias or config.qkv_bias
        self.q_proj = nn.Linear(config.n_embd, config.n_head * config.d_head, qkv_bias)
        self.k_proj = nn.Linear(config.n_embd, config.n_kv_head * config.d_head, qkv_bias)
        self.v_proj = nn.Linear(config.n_embd, config.n_kv_head * config.d_head, qkv_bias)
        self.o_proj = nn.Linear(config.n_head * config.d_head, config.n_embd, config.bias)
        self.q_norm = RMSNorm(config.d_head, config.norm_eps) if config.use_qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.d_head, config.norm_eps) if config.use_qk_norm else nn.Identity()

    def forward(self, x: Tensor, rope: Tensor, attend: Attend) -> Tensor:
        q, k, v = (part.unflatten(1, (-1, self.d_head)) for part in self.project(x))  # (T, heads, d_head)
        q, k = _rotate(self.q_norm(q), rope), _rotate(self.k_norm(k), rope)
        return self.o_proj(attend(q, k, v).flatten(1))

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """A copy for sampling replaces this, and the MLP's, with one product."""
        x = x.to(scoring.product_dtype(x))  # once, and not for each projection
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)


class _MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[config.activation_f]
        self.gate_proj = nn.Linear(config.n_embd, config.d_mlp, config.bias)
        self.up_proj = nn.Linear(config.n_embd, config.d_mlp, config.bias)
        self.down_proj = nn.Linear(config.d_mlp, config.n_embd, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.project(x)
        if not torch.is_grad_enabled() or torch.compiler.is_compiling() or gate.numel() < _WORTH_RECOMPUTING:
            return self._gated(gate, up)
        # Halves what the MLP keeps. The backward pass repeats only the gating: it stops before down_proj.
        return checkpoint(self._gated, gate, up, use_reentrant=False)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x.to(scoring.product_dtype(x))
        return self.gate_proj(x), self.up_proj(x)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down_proj(self.activation(gate) * up)


class _Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.n_embd, config.norm_eps)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = RMSNorm(config.n_embd, config.norm_eps)
        self.mlp = _MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rope: Tensor, attend: Attend) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), rope, attend))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


def _through(blocks: nn.ModuleList, config: GPTConfig, x: Tensor, position_ids: Tensor, attention: Attention) -> Tensor:
    rope = _rope_tables(config, position_ids)
    for layer, block in enumerate(blocks):
        x = block(x, rope, attention.of_layer(layer, config.window(layer), config.d_head, x.device))
    return x


class _DepthDecoder(nn.Module):
    """A small transformer along one frame. It reads the main one's output, and then each code, to predict the next."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = own = config.depth_config
        self.in_proj = nn.Linear(config.n_embd, own.n_embd, bias=False)
        self.layers = nn.ModuleList(_Block(own) for _ in range(own.n_layer))
        self.norm = RMSNorm(own.n_embd, own.norm_eps)

    def forward(self, x: Tensor, position_ids: Tensor, attention: Attention) -> Tensor:
        return self.norm(_through(self.layers, self.config, self.in_proj(x).float(), position_ids, attention))


def _embedding(n_ids: int, width: int) -> nn.Embedding:
    """Its usual normal start would import the compiler on the meta device, which takes seconds."""
    return nn.Embedding.from_pretrained(torch.empty(n_ids, width).uniform_(-1, 1), freeze=False)


class GPT(nn.Module):
    """Trainers build it on the meta device, and fill each parameter from a file or from `initial_weight`."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        sizes = {stream: config.table_size(stream) for stream in config.input_streams}
        self.embeddings = nn.ModuleDict({s: _embedding(size, config.n_embd) for s, size in sizes.items()})
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(_Block(config) for _ in range(config.n_layer))
        self.norm = RMSNorm(config.n_embd, config.norm_eps)
        self.depth = _DepthDecoder(config) if config.depth_decoder else None
        untied = [s for s in config.scored_streams if s != "text" or not config.tie_word_embeddings]
        widths = {s: (config.depth_config if s in config.depth_streams[1:] else config).n_embd for s in untied}
        self.heads = nn.ModuleDict({s: nn.Linear(widths[s], sizes[s], bias=False) for s in untied})

    @property
    def blocks(self) -> list[nn.Module]:
        return [*self.layers, *(self.depth.layers if self.depth else ())]

    def forward(self, batch: Batch, z_loss_scale: float = 0.0) -> Tensor:
        """Summed cross-entropy, (rows, streams)."""
        losses = self.target_losses(batch, {stream: self.head(stream) for stream in batch.targets}, z_loss_scale)
        return scoring.summed_by_row(losses, batch.targets, batch.n_rows)

    def target_losses(self, batch: Batch, heads: dict[str, Head], z_loss_scale: float = 0.0) -> Tensor:
        """(targets,), stream after stream."""
        hidden = self.hidden(batch.tokens, batch.position_ids, SegmentAttention(batch.segments))
        if batch.frames is None:
            return scoring.cross_entropies(hidden, heads, batch.targets, z_loss_scale)
        later = self.config.depth_streams[1:]
        first_losses = scoring.cross_entropies(hidden, heads, funcy.omit(batch.targets, later), z_loss_scale)
        deep = self._along_frames(hidden, batch.frames)
        return torch.cat(
            [first_losses, scoring.cross_entropies(deep, heads, funcy.project(batch.targets, later), z_loss_scale)]
        )

    def hidden(self, tokens: Tensor, position_ids: Tensor, attention: Attention, seen: Tensor | None = None) -> Tensor:
        """(T, input streams) -> (T, C). A negative token adds nothing; given `seen`, text token -1 - i adds seen[i]."""
        x = torch.zeros(len(tokens), self.config.n_embd, device=tokens.device)
        if seen is not None:
            x = x + F.embedding((-1 - tokens[:, 0]).clamp(min=0), seen) * (tokens[:, :1] < 0)
        for ids, embedding in zip(tokens.T, self.embeddings.values(), strict=True):
            x = x.addcmul_(embedding(ids.clamp(min=0)), (ids >= 0)[:, None].float())
        x = self.dropout(x * self.config.embed_scale_factor)
        return self.norm(_through(self.layers, self.config, x, position_ids, attention))

    def _along_frames(self, hidden: Tensor, frames: Tensor) -> Tensor:
        """The depth decoder's outputs, (frames x depth streams, its width). See `Batch.frames`."""
        assert self.depth
        positions, *codes = frames.T
        embedded = [self.embeddings[s](ids) for s, ids in zip(self.config.depth_streams[:-1], codes, strict=False)]
        x = torch.stack([hidden[positions], *embedded], dim=1)  # (frames, depth streams, C)
        position_ids = torch.arange(len(codes), device=x.device).repeat(len(frames))
        return self.depth(x.flatten(0, 1), position_ids, SegmentAttention((Segment(len(codes)),) * len(frames)))

    def head(self, stream: str) -> Head:
        owner = self.heads if stream in self.heads else self.embeddings
        return Head(owner[stream].weight, self.config.n_ids[stream])  # type: ignore[arg-type]

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        std = 0.02 if name.startswith(("embeddings", "heads")) else math.sqrt(0.4 / shape[1])
        if "o_proj" in name or "down_proj" in name:  # so that the residual stream doesn't grow with depth
            std /= math.sqrt(2 * self.config.n_layer)
        return torch.randn(shape, generator=generator) * std

    def flops(self, batch: Batch) -> float:
        return costs.flops(self.config, batch)

    def activation_bytes(self, batch: Batch, bytes_per_value: int, grad_checkpointing: bool) -> int:
        return costs.activation_bytes(self.config, batch, bytes_per_value, grad_checkpointing)

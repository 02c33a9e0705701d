"""An encoder, a head that scores each option's marker, and a head that says whether the top answer is right."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .batch import DecisionBatch, DecisionConfig
from .questions import TYPES

NO_OPTION = -1e4  # padding's logit: finite, so that a target of 0 times it is 0
_D_HEAD = 32
_SIMILARITY_SCALE = 20.0  # as sentence encoders are trained, so that one starts with sensible answers
_FIRST_POSITION = {"bert": 0, "distilbert": 0, "modernbert": 0, "mpnet": 2, "roberta": 2, "xlm-roberta": 2}
ENCODER_TYPES = tuple(_FIRST_POSITION)


class _Reading(nn.Module):
    """Markers attend to the question's sequence and the state's chunks, and not to each other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.query, self.output = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)
        self.keys_and_values = nn.Linear(width, 2 * width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, markers: Tensor, tokens: Tensor, memory: Tensor) -> Tensor:
        parts = (
            self.query(self.norm(markers)),
            *F.embedding(memory.clamp(min=0), self.keys_and_values(tokens)).chunk(2, -1),
        )
        q, k, v = (x.unflatten(2, (-1, _D_HEAD)).transpose(1, 2) for x in parts)
        read = F.scaled_dot_product_attention(q, k, v, (memory >= 0)[:, None, None])
        markers = markers + self.output(read.transpose(1, 2).flatten(2))
        return markers + self.mlp(markers)


def _best_match(options: Tensor, hidden: Tensor, batch: DecisionBatch) -> Tensor:
    """A soft maximum of each option's similarity to the chunks' tokens, (R, K), or 0 with no chunks.

    New attention starts even, and so drowns one telling word among thousands. This finds it from the first step.
    """
    places = batch.memory.clamp(min=0)
    similarities = options @ F.embedding(places, F.normalize(hidden)).mT  # (R, K, M)
    is_chunk = (batch.memory >= 0) & (batch.chunks.flatten()[places] > 0)
    return F.pad(similarities.float().masked_fill(~is_chunk[:, None], -torch.inf), (0, 1)).logsumexp(dim=-1)


class _Heads(nn.Module):
    def __init__(self, config: DecisionConfig, n_embd: int) -> None:
        super().__init__()
        width, n_places = config.head_width, 1 + config.max_state_chunks
        self.token_in, self.option_in, self.question_in = (
            nn.Sequential(nn.LayerNorm(n_embd), nn.Linear(n_embd, width)) for _ in range(3)
        )
        angles = torch.arange(n_places)[:, None] / 100 ** torch.linspace(0, 1, width // 2)
        is_learned = config.chunk_positions == "learned"
        places = 0.1 * torch.randn(n_places, width) if is_learned else 0.5 * torch.cat([angles.sin(), angles.cos()], 1)
        self.chunk_positions = nn.Parameter(places, requires_grad=is_learned)
        self.types, self.rank = nn.Parameter(torch.zeros(len(TYPES), width)), nn.Parameter(torch.randn(width))
        self.layers = nn.ModuleList(_Reading(width) for _ in range(config.head_layers))
        self.norm, self.score = nn.LayerNorm(width, bias=False), nn.Linear(width, 1, bias=False)
        self.confidence = nn.Sequential(nn.Linear(width + 3, width), nn.GELU(), nn.Linear(width, 1))
        nn.init.zeros_(self.score.weight)
        nn.init.zeros_(self.confidence[-1].weight)  # type: ignore[arg-type]

    def forward(self, hidden: Tensor, batch: DecisionBatch) -> tuple[Tensor, Tensor]:
        """`hidden` is (positions, n_embd). A marker's state is the mean over it and its option's words."""
        sums = hidden.new_zeros(len(batch.slot_sizes), hidden.shape[1]).index_add(0, batch.slots.flatten(), hidden)
        means, is_option = sums / batch.slot_sizes.clamp(min=1)[:, None], batch.option_slots > 0
        asked = means.index_select(0, batch.question_slots)
        # Where an ordered option lies, from -1 to 1.
        ranks = 2 * (is_option.cumsum(dim=1) - 1) / (is_option.sum(dim=1, keepdim=True) - 1) - 1
        markers = F.embedding(batch.option_slots, self.option_in(means))  # (R, K, width)
        markers = markers + (self.question_in(asked) + F.embedding(batch.types, self.types))[:, None]
        markers = markers + (ranks * (batch.types == TYPES.index("score"))[:, None])[..., None] * self.rank
        tokens = self.token_in(hidden) + F.embedding(batch.chunks.flatten(), self.chunk_positions)
        for layer in self.layers:
            markers = layer(markers, tokens, batch.memory)
        markers = self.norm(markers)
        options = _SIMILARITY_SCALE * F.embedding(batch.option_slots, F.normalize(means))
        logits = (options * F.normalize(asked)[:, None]).sum(dim=-1) + self.score(markers)[..., 0]
        logits = (logits + _best_match(options, hidden, batch)).float().masked_fill(~is_option, NO_OPTION)
        return logits, self._confidence(logits.detach(), markers.detach())

    def _confidence(self, logits: Tensor, markers: Tensor) -> Tensor:
        """A correction to the top answer's own log-odds."""
        ranked, order = logits.sort(dim=1, descending=True)
        odds = (ranked[:, 0] - ranked[:, 1:].logsumexp(dim=1)).clamp(-15, 15)
        spread = [odds / 5, (ranked[:, 0] - ranked[:, 1]) / 5, torch.special.entr(logits.softmax(dim=1)).sum(dim=1)]
        top = markers.take_along_dim(order[:, :1, None], dim=1)[:, 0]
        return odds + self.confidence(torch.cat([top, torch.stack(spread, dim=1)], dim=1))[:, 0].float()


def _mpnet_states(encoder: Any, tokens: Tensor, positions: Tensor, is_seen: Tensor) -> Tensor:
    """Its own pass takes distances from places in the row, by which the options' order would count."""
    stack = encoder.encoder
    buckets = stack.relative_position_bucket(positions[:, None] - positions[:, :, None])
    bias = stack.relative_attention_bias(buckets).permute(0, 3, 1, 2).masked_fill(~is_seen[:, None], -torch.inf)
    hidden = encoder.embeddings(input_ids=tokens, position_ids=positions)
    for layer in stack.layer:
        hidden = layer(hidden, bias)[0]
    return hidden


class DecisionModel(nn.Module):
    def __init__(self, config: DecisionConfig, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self._theirs = encoder, vars(encoder)["config"]
        self.heads = _Heads(config, self._theirs.hidden_size)

    def forward(self, batch: DecisionBatch) -> dict[str, Tensor]:
        """Logits of the options, (rows, K), and of the top one's being right, (rows,)."""
        sequences, branches, positions = batch.sequences, batch.branches, batch.positions
        is_seen = (sequences[:, :, None] == sequences[:, None]) & (
            (branches[:, :, None] == branches[:, None]) | (branches[:, None] == 0)
        )
        mask: Tensor | dict[str, Tensor] = is_seen[:, None]
        if self._theirs.model_type == "modernbert":  # most of whose layers see only a window
            is_near = (positions[:, :, None] - positions[:, None]).abs() <= self._theirs.sliding_window
            mask = {"full_attention": is_seen[:, None], "sliding_attention": (is_seen & is_near)[:, None]}
        positions = positions + _FIRST_POSITION[self._theirs.model_type]
        if self._theirs.model_type == "mpnet":
            hidden = _mpnet_states(self.encoder, batch.tokens, positions, is_seen)
        else:
            hidden = self.encoder(input_ids=batch.tokens, attention_mask=mask, position_ids=positions).last_hidden_state
        logits, confidence = self.heads(hidden.flatten(0, 1).float(), batch)
        return {"logits": logits[: batch.n_targets], "confidence": confidence[: batch.n_targets]}

    @property
    def longest_sequence(self) -> int:
        return self._theirs.max_position_embeddings - _FIRST_POSITION[self._theirs.model_type]

    def flops(self, batch: DecisionBatch) -> float:
        """Of the encoder, counting its MLP as four times its width."""
        width, n_layers = self._theirs.hidden_size, self._theirs.num_hidden_layers
        n_passes = 3 if next(self.encoder.parameters()).requires_grad else 1
        per_position = width * (12 * width + 2 * batch.tokens.shape[1])  # in a layer
        return 2.0 * n_passes * batch.n_positions * n_layers * per_position

    def activation_bytes(self, batch: DecisionBatch, bytes_per_value: int, grad_checkpointing: bool) -> int:
        values = self._theirs.num_hidden_layers * self._theirs.hidden_size * (1 if grad_checkpointing else 18)
        return batch.n_positions * values * bytes_per_value


def is_right(logits: Tensor, targets: Tensor) -> Tensor:
    """Whether the top answer is the target's, or one of several that tie there."""
    return targets.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0] == targets.amax(dim=1)


def loss_terms(logits: Tensor, confidence: Tensor, targets: Tensor, is_ordered: Tensor) -> dict[str, Tensor]:
    """`logits` and `targets` are (rows, options). Options that tie for the target's top share the hard label."""
    log_p = logits.log_softmax(dim=1)
    p, hard = log_p.exp(), F.normalize((targets == targets.amax(dim=1, keepdim=True)).to(log_p.dtype), p=1)
    places = torch.arange(logits.shape[1], device=logits.device, dtype=log_p.dtype)
    distances = hard @ (places[:, None] - places).abs()  # of each option from the hard label
    return {
        "soft": -(targets * log_p).sum(dim=1),
        "hard": -(hard * log_p).sum(dim=1),
        "brier": (p - targets).square().sum(dim=1),
        "ord": (p * distances).sum(dim=1) * is_ordered,
        "conf": F.binary_cross_entropy_with_logits(
            confidence, is_right(logits, targets).to(confidence.dtype), reduction="none"
        ),
    }

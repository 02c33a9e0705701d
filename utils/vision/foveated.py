"""A language model that spends one token on each glance at a frame, and chooses where the next glance looks.

Glance g at frame f has the slot f x G + g, and stands in a row as the token -1 - slot. The frames come after the first
question and before any answer, so causal attention keeps answers and later frames from a query.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batch import NOTHING, Batch, Row, RowShape, pack
from ..gpt import GPT
from ..nn.attention import SegmentAttention
from ..nn.scoring import summed_cross_entropy
from ..text.chat import as_pieces, exchanges_of
from ..text.tokenizer import Tokenizer
from .encoder import Encoder, EncoderConfig, Encoding
from .examples import Collator, Encoded, VisionBatch
from .scenes import Scene

_FRAMES = "\ue000frames\ue001"  # holds their place while the chat template is applied
_LIKENESS_GAIN = 2.0  # a new query's features are about 0.1, so this leads until training finds a reason


@dataclass(frozen=True)
class FoveatedConfig:
    """Stored with the model. train_vlm.py explains the fields."""

    query_dim: int = 384
    deep_query: bool = True
    visual_scale: float = 0.14
    coarse_only: bool = False
    replicate_image_frames: int = 1
    tracking: bool = False


class Glances(NamedTuple):
    tokens: Tensor  # (slots, n_embd)
    attention: Tensor  # (F, G, patches)
    coarse_attention: Tensor
    coarse_hidden: Tensor | None


class _Connector(nn.Module):
    def __init__(self, config: FoveatedConfig, width: int, n_embd: int) -> None:
        super().__init__()
        self.static_query = nn.Parameter(torch.empty(config.query_dim))
        self.next_query = nn.Linear(n_embd, config.query_dim, bias=False)
        self.query_in = nn.Linear(config.query_dim, width, bias=False)
        self.projection = nn.Linear(width, n_embd)


class Foveated(nn.Module):
    def __init__(self, config: FoveatedConfig, encoder: EncoderConfig, llm: GPT) -> None:
        super().__init__()
        self.config, self.llm = config, llm
        self.dino = Encoder(encoder, config.deep_query)
        self.connector = _Connector(config, encoder.width, llm.config.n_embd)
        self.connector.next_query.requires_grad_(not config.coarse_only)

    def forward(self, batch: VisionBatch, with_coarse: bool = False) -> dict[str, Tensor]:
        """Summed cross-entropy of the fine pass, (rows, 1). `with_coarse` adds the coarse pass's, and entropies."""
        glances = self.glance(batch, whole_rows=with_coarse)
        outputs = {"fine": self._score(batch, self._hidden(batch, glances.tokens))}
        if with_coarse:
            hidden = glances.coarse_hidden
            outputs["coarse"] = outputs["fine"] if hidden is None else self._score(batch, hidden)
            for name, weights in (("entropy", glances.attention), ("coarse_entropy", glances.coarse_attention)):
                outputs[name] = (torch.special.entr(weights).sum(dim=-1) * batch.visual[0]["is_glance"]).sum()
        return outputs

    def glance(self, batch: VisionBatch, whole_rows: bool = False) -> Glances:
        """Encode the frames, and run the coarse pass: up to each row's last frame, or over `whole_rows`."""
        visual, connector = batch.visual[0], self.connector
        n_frames, n_glances = visual["is_glance"].shape
        encoding = (self.dino.patch_states if self.config.tracking else self.dino.encode)(visual["pixels"])

        def look(queries: Tensor, is_fine: bool) -> tuple[Tensor, Tensor]:
            if isinstance(encoding, Encoding):
                features, weights = self.dino.look(encoding, connector.query_in(queries))
            else:
                places, follows = self.dino.position_embeddings[0, 1:], visual["follows"] & is_fine
                features, weights = track(encoding, places, connector.query_in(queries), follows)
            tokens = self.config.visual_scale * connector.projection(F.rms_norm(features, features.shape[-1:]))
            return tokens.expand(-1, n_glances, -1).flatten(0, 1), weights.expand(-1, n_glances, -1)

        tokens, attention = look(connector.static_query.expand(n_frames, 1, -1), is_fine=False)
        if self.config.coarse_only:
            return Glances(tokens, attention, attention, None)
        coarse = batch if whole_rows else batch.openings
        assert coarse
        hidden = self._hidden(coarse, tokens)
        # A query comes from the state just before its slot: at the frame before, or for the first, at the question.
        slots = (-coarse.tokens[:, 0]).clamp(min=0)  # 1 + slot, and 0 for text
        before = slots.new_zeros(1 + len(tokens)).scatter(0, slots, torch.arange(len(slots), device=slots.device) - 1)
        state = F.normalize(hidden.index_select(0, before[1:]), dim=-1).unflatten(0, (n_frames, n_glances))
        return Glances(*look(connector.static_query + connector.next_query(state), is_fine=True), attention, hidden)

    def _score(self, batch: Batch, hidden: Tensor) -> Tensor:
        return summed_cross_entropy(hidden, {"text": self.llm.head("text")}, batch.targets, batch.n_rows, 0.0)

    def _hidden(self, batch: Batch, seen: Tensor) -> Tensor:
        return self.llm.hidden(batch.tokens, batch.position_ids, SegmentAttention(batch.segments), seen)

    def flops(self, batch: VisionBatch) -> float:
        """A frozen language model still passes gradients back. A frozen encoder's patches don't."""
        assert batch.openings
        passes = [batch] if self.config.coarse_only else [batch, batch.openings]
        llm = sum(map(self.llm.flops, passes)) * (1 if self.llm.norm.weight.requires_grad else 2 / 3)
        return llm + self.dino.flops(batch.n_frames) * (3 if self.dino.cls_token.requires_grad else 1)

    def activation_bytes(self, batch: VisionBatch, bytes_per_value: int, grad_checkpointing: bool) -> int:
        config, is_kept = self.dino.config, self.dino.cls_token.requires_grad and not grad_checkpointing
        values = 8 * config.width + 2 * config.d_mlp if is_kept else 3 * config.width
        encoder = batch.n_frames * config.grid**2 * config.n_layer * values * bytes_per_value
        assert batch.openings
        passes = (batch, batch.openings)
        return encoder + sum(self.llm.activation_bytes(one, bytes_per_value, grad_checkpointing) for one in passes)


@dataclass(frozen=True)
class FoveatedCollator(Collator):
    tokenizer: Tokenizer
    image_size: int
    glances_at_a_still: int

    def _encode(self, scene: Scene) -> Encoded:
        frames = self.framing.frames(scene.media, lambda image: image.resize((self.image_size,) * 2, reducing_gap=3))
        is_still = len(scene.media) == 1 and not scene.media[0].is_video
        tokenizer, prompt = self.tokenizer, [dict(turn) for turn in scene.prompt]
        if frames:
            next(turn for turn in prompt if turn["role"] == "user")["content"] += _FRAMES
        sides = [as_pieces(exchanges_of(tokenizer.template, prompt, side, set())) for side in scene.sides]
        context = sides[0][0][0] if sides else tokenizer.template.render(prompt, add_generation_prompt=True)
        before, _, after = context.partition(_FRAMES)
        glances = [NOTHING] * (self.glances_at_a_still if is_still else len(frames))
        ids = (tokenizer.encode_start(before) or [tokenizer.end_id]) + glances + tokenizer.encode_continuation(after)
        replies = []
        for pieces, has_end in sides:
            *earlier, last = map(tokenizer.encode_continuation, pieces[1:])
            replies.append([*earlier, last if has_end else tokenizer.ended(last)])
        return Encoded(ids, replies, {"pixels": torch.from_numpy(np.stack(frames))} if frames else {}, len(frames))

    def place(self, scenes: Sequence[Encoded]) -> tuple[list[Encoded], Tensor]:
        """The scenes with slots in their prompts, and which slots are in use, (F, G)."""
        counts = [scene.prompt.count(NOTHING) // scene.n_frames for scene in scenes for _ in range(scene.n_frames)]
        is_glance = torch.arange(max(counts, default=1)) < torch.tensor(counts or [0])[:, None]
        slots = iter(is_glance.flatten().nonzero()[:, 0].tolist())
        return [s._replace(prompt=[-1 - next(slots) if i < 0 else i for i in s.prompt]) for s in scenes], is_glance

    def collate(self, scenes: Sequence[Encoded], numbers: Sequence[int], split: str) -> VisionBatch:
        scenes, is_glance = self.place(scenes)
        layout = RowShape(text_codebook_size=self.tokenizer.size, block_size=self.block_size)
        rows = [row for scene, number in zip(scenes, numbers, strict=True) for row in self._rows(scene, number)]
        openings, pixels = [], []
        for scene in (scene for scene in scenes if scene.n_frames):
            ids = np.array(scene.prompt)[:, None]
            ids = ids[: np.flatnonzero(ids < 0)[-1] + 1]
            openings.append(Row(0, ids, np.full_like(ids, NOTHING)))
            pixels.append(scene.visual["pixels"])
        # With no frames, a blank one that no row reads keeps every rank running the same layers.
        blank = torch.zeros(1, self.image_size, self.image_size, 3, dtype=torch.uint8)
        follows = torch.cat([torch.arange(len(own)) > 0 for own in pixels or [blank]])
        visual = [{"pixels": torch.cat(pixels or [blank]), "is_glance": is_glance, "follows": follows}]
        batch = pack(rows, layout, group_size=2 if len(rows) > len(scenes) else 1, split=split)
        n_frames = sum(map(len, pixels))
        return VisionBatch(**vars(batch), visual=visual, n_frames=n_frames, openings=pack(openings, layout))


def track(patches: Tensor, places: Tensor, queries: Tensor, follows: Tensor) -> tuple[Tensor, Tensor]:
    """What each glance saw and where, (F, G, width), and its attention, (F, G, P), over P patches.

    A glance starts from what the one before it saw. A query that starts at random seldom learns to follow a thing: it
    gets a gradient only once the language model reads the glance, which has a reason to only once the query is right.

    patches: (F, P, width). places: their position embeddings, (P, width). queries: (F, G, width).
    follows: (F,), whether a frame's glance goes on from the one before it.
    """
    width = patches.shape[-1:]
    patches, places = F.layer_norm(patches, width), F.layer_norm(places - places.mean(dim=0), width)
    last_seen, attention = patches.new_zeros(width), []
    for own, query, goes_on in zip(patches, queries, follows, strict=True):
        sought = query + goes_on * _LIKENESS_GAIN * F.rms_norm(last_seen, width)
        attention.append((sought @ own.T * width[0] ** -0.5).softmax(dim=-1))
        last_seen = (attention[-1][0] @ own).detach()
    weights = torch.stack(attention)
    return weights @ (patches + places), weights.detach().float()

"""A public image-text model with a LoRA adapter on its language layers, fed by its own processor and template."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batch import NOTHING, Row, RowShape, pack
from ..errors import UserError
from ..nn.scoring import Head, product_dtype, summed_cross_entropy
from ..text.chat import as_pieces, exchanges_of
from ..text.template import ChatTemplate, Conversation
from .examples import Collator, Encoded, VisionBatch
from .scenes import Image, Scene

MODEL_TYPES = ("qwen2_5_vl", "idefics3")
_VISUAL_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


class Adapted(nn.Module):
    def __init__(self, tuned: Any) -> None:
        """`tuned` is a peft model, or for sampling, a plain one."""
        super().__init__()
        self.tuned = tuned
        in_blocks = set(tuned.get_decoder().layers.modules())
        for module in set(tuned.modules()) - in_blocks:
            _widen_at_use(module)

    def forward(self, batch: VisionBatch, with_coarse: bool = False) -> dict[str, Tensor]:
        """Summed cross-entropy, (rows, 1). The frozen tower sees a scene alone, and once for both sides of a pair."""
        model, n_sides = self.tuned.get_base_model(), batch.n_rows // max(1, len(batch.visual))
        ids = batch.tokens.view(max(1, batch.n_rows), -1)
        is_real, ids = ids >= 0, ids.clamp(min=0)
        is_image = is_real & (ids == model.config.image_token_id)
        embedded, options = model.get_input_embeddings()(ids).float(), {}
        if visual := [inputs for inputs in batch.visual if inputs]:
            with torch.no_grad():
                features = [torch.cat(list(model.get_image_features(**inputs).pooler_output)) for inputs in visual]
            repeated = torch.cat([one for one in features for _ in range(n_sides)])
            embedded = embedded.masked_scatter(is_image[..., None], repeated.to(embedded.dtype))
            if "image_grid_thw" in visual[0]:  # Qwen gives each patch a time, a row and a column
                grids = torch.cat([inputs["image_grid_thw"] for inputs in visual for _ in range(n_sides)])
                options["position_ids"] = model.model.get_rope_index(
                    ids, mm_token_type_ids=is_image.int(), image_grid_thw=grids
                )[0]
        # Padding is at the end, where causal attention keeps it from every real position.
        hidden = model.get_decoder()(inputs_embeds=embedded, use_cache=False, **options).last_hidden_state
        weight = model.get_output_embeddings().weight
        heads = {"text": Head(weight, len(weight))}
        return {"fine": summed_cross_entropy(hidden.flatten(0, 1), heads, batch.targets, batch.n_rows, 0.0)}

    def flops(self, batch: VisionBatch) -> float:
        """Of the language layers alone."""
        return 4.0 * batch.n_positions * sum(weight.numel() for weight in self.tuned.get_decoder().layers.parameters())

    def activation_bytes(self, batch: VisionBatch, bytes_per_value: int, grad_checkpointing: bool) -> int:
        config = self.tuned.config.get_text_config()
        values = config.hidden_size if grad_checkpointing else 4 * config.intermediate_size + 10 * config.hidden_size
        return batch.n_positions * config.num_hidden_layers * values * bytes_per_value


def _widen_at_use(module: nn.Module) -> None:
    """Every rank has the tower, the embeddings and the head whole, so matrices that came in 16 bits stay so."""
    for weight in module.parameters(recurse=False):
        if weight.ndim != 2:
            weight.data = weight.data.float()
    if isinstance(module, nn.Linear):
        module.forward = lambda input: F.linear(input, module.weight.to(product_dtype(input)), module.bias)  # type: ignore[method-assign]


@dataclass(frozen=True)
class AdaptedCollator(Collator):
    processor: Any
    model_config: Any
    max_pixels_single: int
    max_pixels_sequence: int  # for each frame

    def inputs(self, scene: Scene) -> tuple[Any, list[list[str]], int]:
        """What the processor makes of the prompt and frames; each side's later pieces; and the number of frames."""
        is_sequence = len(scene.media) > 1 or any(one.is_video for one in scene.media)
        budget = self.max_pixels_sequence if is_sequence else self.max_pixels_single
        frames = self.framing.frames(scene.media, lambda image: _within(image, budget))

        first = next(turn for turn in scene.prompt if turn["role"] == "user")
        prompt = [turn | {"n_images": len(frames)} if turn is first else turn for turn in scene.prompt]
        for turn in (turn for turns in (scene.prompt, *scene.sides) for turn in turns):
            if self.processor.image_token in turn["content"]:
                raise UserError(f"its text holds {self.processor.image_token}, which stands for an image. Remove it.")
        sides = [as_pieces(exchanges_of(self._template, prompt, side, set()))[0] for side in scene.sides]
        processor, options = self._sized_for(budget)
        visual = {"images": [frames], **options} if frames else {}
        text = sides[0][0] if sides else self._template.render(prompt, add_generation_prompt=True)
        try:
            inputs = processor(text=[text], add_special_tokens=False, return_tensors="pt", **visual)
        except ValueError as error:
            raise UserError(f"the model's processor refuses it ({error!s:.200}). Correct or remove it.") from None
        return inputs, [side[1:] for side in sides], len(frames)

    @cached_property
    def _template(self) -> ChatTemplate:
        def with_parts(turn: dict[str, Any]) -> dict[str, Any]:
            images = [{"type": "image"} for _ in range(turn.get("n_images", 0))]
            is_text = isinstance(turn.get("content"), str)
            return turn | {"content": [*images, {"type": "text", "text": turn["content"]}]} if is_text else turn

        def write(turns: Conversation, add_generation_prompt: bool, options: dict[str, Any]) -> str:
            messages = list(map(with_parts, turns))
            try:
                return self.processor.apply_chat_template(
                    messages, add_generation_prompt=add_generation_prompt, **options
                )
            except (jinja2.TemplateError, TypeError) as error:
                raise UserError(f"the chat template refuses this conversation ({error}). Correct its turns.") from None

        tokenizer = self.processor.tokenizer
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        return ChatTemplate(write, specials, [tokenizer.eos_token])

    def _encode(self, scene: Scene) -> Encoded:
        inputs, sides, n_frames = self.inputs(scene)
        replies = [self.processor.tokenizer(pieces, add_special_tokens=False)["input_ids"] for pieces in sides]
        visual = {name: inputs[name] for name in _VISUAL_INPUTS if name in inputs}
        return Encoded(inputs["input_ids"][0].tolist(), replies, visual, n_frames)

    def collate(self, scenes: Sequence[Encoded], numbers: Sequence[int], split: str) -> VisionBatch:
        rows = [row for scene, number in zip(scenes, numbers, strict=True) for row in self._rows(scene, number)]
        length = max((len(row.tokens) for row in rows), default=0)

        def padded(row: Row) -> Row:
            tokens, targets = (np.pad(x, ((0, length - len(x)), (0, 0)), constant_values=NOTHING) for x in row[1:3])
            return row._replace(tokens=tokens, targets=targets)

        layout = RowShape(text_codebook_size=len(self.processor.tokenizer), block_size=self.block_size)
        batch = pack([padded(row) for row in rows], layout, split=split)
        n_frames = sum(scene.n_frames for scene in scenes)
        return VisionBatch(**vars(batch), visual=[scene.visual for scene in scenes], n_frames=n_frames)

    def _sized_for(self, budget: int) -> tuple[Any, dict[str, Any]]:
        """Left alone, Qwen's processor rounds past the budget, and SmolVLM's enlarges any image to 17 tiles."""
        images, vision = self.processor.image_processor, self.model_config.vision_config
        if self.model_config.model_type != "idefics3":
            return self.processor, {
                "size": {"shortest_edge": min(budget, images.size["shortest_edge"]), "longest_edge": budget}
            }
        edge, tile = math.isqrt(budget), images.max_image_size["longest_edge"]
        if edge >= 2 * tile:
            return self.processor, {"size": {"longest_edge": min(edge // tile * tile, images.size["longest_edge"])}}
        per_token = vision.patch_size * self.model_config.scale_factor
        n_across, processor = max(1, min(edge, tile) // per_token), copy.copy(self.processor)
        processor.image_seq_len, size = n_across**2, {"longest_edge": n_across * per_token}
        return processor, {"do_image_splitting": False, "size": size, "max_image_size": size}


def _within(image: Image, n_pixels: int) -> Image:
    scale = math.sqrt(n_pixels / (image.width * image.height))
    return image if scale >= 1 else image.resize([max(1, int(side * scale)) for side in image.size], reducing_gap=3)

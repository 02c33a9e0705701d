"""How ids are drawn from logits."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from utils.data.row_layout import RowLayout
from utils.errors import UserError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    guidance_scale: float = 1.0
    max_new_tokens: int | None = None  # or frames; None: as many as fit
    coarse_temperature: float | None = None  # None: temperature

    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, settings: Mapping[str, Any], published: Mapping[str, Any]) -> "Sampling":
        """A setting that is None is the model's `published` one, if it has that."""
        given = {field.name: settings[field.name] for field in fields(cls) if settings.get(field.name) is not None}
        follows_temperature = {"coarse_temperature": None} if "temperature" in given else {}
        return cls(**{**published, **follows_temperature, **given})

    def check(self, layout: RowLayout) -> None:
        if self.repetition_penalty != 1 and layout.audio_streams:
            raise UserError("repetition_penalty is for models that write one stream of ids. Leave it out.")
        if self.coarse_temperature is not None and not layout.coarse_n_codebooks:
            raise UserError("coarse_temperature has no effect on a model without coarse streams. Leave it out.")
        if self.guidance_scale != 1 and layout.turn_ids:
            raise UserError("CSM has no empty prompt to steer away from. Leave out guidance_scale.")

    def temperatures(self, layout: RowLayout) -> dict[str, float]:
        """Of each stream that the model writes."""
        usual = self.temperature if layout.hears_itself else 0.0  # draws that nothing follows up on are just noise
        coarse = usual if self.coarse_temperature is None else self.coarse_temperature
        streams = layout.audio_streams or ["text"]
        return {stream: coarse if stream.startswith("coarse") else self.temperature for stream in streams}


def published_sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    """What a generation_config.json states. As in transformers, the settings of a draw count only with do_sample."""
    names = {"repetition_penalty": "repetition_penalty"}
    if generation.get("do_sample"):
        names |= {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p"}
        names["coarse_temperature"] = "depth_decoder_temperature"
    return {ours: generation[theirs] for ours, theirs in names.items() if generation.get(theirs) is not None}


def penalised(logits: Tensor, is_seen: Tensor, penalty: float) -> Tensor:
    """Keskar et al. 2019: the logit of an id that the row holds already moves down by that factor."""
    return torch.where(is_seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def draw(logits: Tensor, uniforms: Tensor, temperatures: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """(rows, streams, ids), and a number from [0, 1) for each row and stream -> (rows, streams).

    `temperatures` is (streams,), and where it is 0 the likeliest id is taken. That one always survives the filters.
    Logits that aren't finite give -1.
    """
    highest, likeliest = logits.max(dim=2, keepdim=True)
    is_greedy = temperatures == 0
    logits = (logits - highest).div_((temperatures + is_greedy)[:, None])
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(min(top_k or logits.shape[2], logits.shape[2]))
    probabilities = logits.softmax(dim=2)
    if top_p < 1:
        probabilities *= probabilities.cumsum(dim=2) - probabilities < top_p
    cumulative = probabilities.cumsum_(dim=2)
    # Never the total itself, which would land on a trailing id of no probability.
    thresholds = uniforms[..., None].clamp(max=1 - 1e-6) * cumulative[..., -1:]
    picks = torch.searchsorted(cumulative, thresholds, right=True).clamp_(max=cumulative.shape[2] - 1)
    picks = picks if ids is None else ids.gather(2, picks)
    return torch.where(is_greedy, likeliest[..., 0], picks[..., 0]).masked_fill_(~highest[..., 0].isfinite(), -1)

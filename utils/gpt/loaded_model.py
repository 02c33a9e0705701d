"""A GPT, whole on one device, to score batches and to make samples. Every script samples and judges through it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import funcy
import torch
from torch import Tensor

from ..data.batch import Batch
from ..data.processor import Processor
from ..data.samples import Job, Sample, sample_id
from ..errors import UserError
from ..layouts import layout_of
from ..layouts.flattened import as_flattened
from ..layouts.layout import Layout, Request
from ..model_files import hash_weights
from ..nn.frozen import FrozenLinear
from ..nn.generation import Sampler, Sampling, published_for
from ..nn.layers import rounded
from ..train.compiling import compiled
from . import GPT, GPTConfig
from .storage import StoredModel, open_whole_model

if TYPE_CHECKING:
    from ..rewards.judges import Rewards

_OF_ONE_INPUT = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}


def frozen_copy(
    model: GPT, weight_of: Callable[[str], Tensor], device: torch.device, dtype: torch.dtype, pack: bool = True
) -> GPT:
    """Fill a model on the meta device for inference. Weights are cast once: autocast would do it at each step."""

    def as_one(layers: list[str]) -> FrozenLinear:
        weight = torch.cat([weight_of(f"{name}.weight") for name in layers])
        has_bias = model.get_submodule(layers[0]).bias is not None
        bias = torch.cat([weight_of(f"{name}.bias") for name in layers]) if has_bias else None
        return FrozenLinear(weight, bias, device, dtype, pack)

    weights = {}
    for name, _ in model.named_parameters():
        if "_proj." not in name:
            precision = dtype if name.startswith("heads.") and dtype.is_floating_point else torch.float32
            weights[name] = weight_of(name).to(device, precision, copy=True)
    for name, owner in list(model.named_modules()):
        if parts := _OF_ONE_INPUT.get(name.rpartition(".")[2]):
            joint = as_one([f"{name}.{part}" for part in parts])
            owner.project = partial(_split, joint, [getattr(owner, part).out_features for part in parts])
            for part in parts:
                delattr(owner, part)
    for name, _ in list(model.named_modules()):
        if name.endswith("_proj"):
            model.set_submodule(name, as_one([name]))
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def _split(joint: FrozenLinear, widths: list[int], x: Tensor) -> Sequence[Tensor]:
    return joint(x).split_with_sizes(widths, dim=1)


class LoadedModel:
    def __init__(
        self,
        config: GPTConfig,
        weight_of: Callable[[str], Tensor],
        layout: Layout,
        device: torch.device,
        dtype: torch.dtype,
        compile: bool = False,
    ) -> None:
        self.config, self.layout = config, layout
        self.path = Path()  # where it is stored, if it is
        self.published_sampling = published_for(layout)
        with torch.device("meta"):
            model = GPT(config)
        frozen_copy(model, weight_of, device, dtype, pack=not compile)
        if compile:
            for block in model.blocks:
                block.forward = compiled(block.forward)
        self.sampler = Sampler(model, layout, dtype, is_compiled=compile)
        if layout.processor.codec:
            layout.processor.codec.move_to(device)

    @classmethod
    def open(
        cls,
        path: Path,
        device: torch.device,
        dtype: str,
        compile: bool = False,
        layout: Layout | None = None,
        *,
        speech_format: str | None = None,
        decoder: str | None = None,
    ) -> "LoadedModel":
        """`layout` takes the place of the model's own. A converted checkpoint has no processor."""
        if dtype == "int8" and (device.type != "cpu" or compile):
            raise UserError("dtype=int8 works only on a CPU, uncompiled. Use --device=cpu --compile=False, or float16.")
        stored, precision = open_whole_model(path), getattr(torch, dtype)
        shape = replace(stored.config, block_size=stored.config.context)
        layout = layout or layout_of(shape, processor_for(stored, speech_format=speech_format, decoder=decoder))

        def weight_of(name: str) -> Tensor:
            weight = stored.tensor(name)
            return rounded(weight, precision) if weight.ndim == 2 and precision.is_floating_point else weight

        model = cls(stored.config, weight_of, layout, device, precision, compile)
        model.path = path
        return model

    @torch.no_grad()
    def losses(self, batch: Batch) -> Tensor:
        """Summed cross-entropy, (rows, streams)."""
        with self.sampler.autocast(), self.sampler.uncompiled():
            return self.sampler.model(batch.to(self.sampler.device))

    @property
    def source(self) -> dict[str, str]:
        """What a folder of samples records, so that their ids can be prepared unchanged."""
        return {"sampled_from": str(self.path.resolve()), "coding": self.layout.processor.fingerprint}

    def sample(
        self,
        requests: Sequence[Request],
        jobs: Sequence[Job],
        sampling: Sampling,
        seed: int,
        batch_size: int | None = None,
        folder: Path | None = None,
        rewards: "Rewards | None" = None,
        step: int | None = None,
    ) -> list[Sample]:
        """Given a `folder`, clips are written there; given `rewards`, they judge. Each `step` has other draws."""
        own_draws = [] if step is None else [step + 1]
        parts = [sentences_of(requests[i], [seed, i, k, *own_draws]) for i, k in jobs]
        drawn = iter(self.sampler.generate(funcy.lcat(parts), sampling, batch_size))
        samples = []
        for (i, k), own in zip(jobs, parts, strict=True):
            sentences = [self.layout.sample(part, next(drawn), sampling.max_new_tokens) for part in own]
            samples.append({"id": sample_id(i, k), **requests[i].fields, **_joined(sentences)})
        return self.write_and_score(samples, folder, rewards)

    def write_and_score(self, samples: list[Sample], folder: Path | None, rewards: "Rewards | None") -> list[Sample]:
        if folder and self.layout.holds_recordings and "file_name" not in samples[0]:
            from ..audio.clips import write_clips  # which a job on text doesn't need

            samples = list(write_clips(samples, self.layout.player, folder))
        return rewards.score(samples, folder or Path(), self.layout.player) if rewards else samples

    def hash_weights(self) -> str:
        return hash_weights(self.path)


def processor_for(stored: StoredModel, *, speech_format: str | None, decoder: str | None) -> Processor:
    processor = as_flattened(stored.processor, speech_format) if speech_format else stored.processor
    return processor.with_decoder(decoder, len(stored.config.audio_streams))


def sentences_of(request: Request, seed: list[int]) -> list[Request]:
    later = [request._replace(prompt=ids, seed=[*seed, 0, n]) for n, ids in enumerate(request.later_prompts, 1)]
    return [request._replace(seed=seed), *later]


def _joined(sentences: list[Sample]) -> Sample:
    if len(sentences) == 1:
        return sentences[0]
    return funcy.omit(sentences[0], ["token_frames", "new_frames", "prompt_ids", "ids", "n_stray_ids"]) | {
        "is_cut": any(one["is_cut"] for one in sentences),
        "sentence_frames": [len(one["codes"]) for one in sentences],
        "codes": funcy.lcat(one["codes"] for one in sentences),
    }

"""A stored model, loaded whole on one device, to score batches and to turn prompts into samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import funcy
import numpy as np
import torch
from torch import Tensor

from model import GPT, GPTConfig
from utils.data.batch import Batch
from utils.data.processor import Processor
from utils.gpt.initialization import new_parameters
from utils.gpt.prompter import Job, Prompter, joined
from utils.gpt.storage import open_model
from utils.nn.drafts import Request
from utils.nn.generation import Sampler
from utils.nn.linear import FrozenLinear
from utils.nn.model_files import hash_weights
from utils.nn.rounding import rounded
from utils.nn.sampling import Sampling
from utils.prepare.prompts import Prompt
from utils.rewards.samples import Sample
from utils.train.parallel import compiled


def frozen_copy(
    model: GPT, weight_of: Callable[[str], Tensor], device: torch.device, dtype: torch.dtype, pack: bool = True
) -> GPT:
    """Fill a model on the meta device for inference. Weights are cast once: autocast would do it at each step."""
    weights = {}
    for name, _ in model.named_parameters():
        if "_proj." not in name:
            precision = dtype if name.startswith("heads.") else torch.float32
            weights[name] = weight_of(name).to(device, precision, copy=True)
    for name, layer in list(model.named_modules()):
        if name.endswith("_proj"):
            bias = None if layer.bias is None else weight_of(f"{name}.bias")
            model.set_submodule(name, FrozenLinear(weight_of(f"{name}.weight"), bias, device, dtype, pack))
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def sampler_of(
    config: GPTConfig, weight_of: Callable[[str], Tensor], device: torch.device, dtype: torch.dtype, compile: bool
) -> Sampler:
    with torch.device("meta"):
        model = GPT(config)
    frozen_copy(model, weight_of, device, dtype, pack=not compile)
    if compile:
        for block in model.blocks:
            block.forward = compiled(block.forward)
    return Sampler(model, dtype, is_compiled=compile)


class LoadedModel(Prompter):
    def __init__(
        self,
        path: Path,
        device: torch.device,
        dtype: str,
        processor: Processor | None = None,
        compile: bool = False,
        config: GPTConfig | None = None,
        speech_format: str | None = None,
        decoder: str | None = None,
    ) -> None:
        """`processor` and `config` take the place of the model's own. A converted checkpoint has no processor."""
        stored = open_model(path).merged()
        with torch.device("meta"):
            new_parameters(GPT(stored.config), stored, strict=True, say=print)
        processor = (processor or stored.processor).flattened_as(speech_format)
        processor = processor.with_decoder(decoder, len(stored.config.audio_streams))
        super().__init__(path, config or stored.config, processor, device)
        self.device = device
        self.n_positions = config.block_size if config else stored.config.context
        precision = getattr(torch, dtype)

        def weight_of(name: str) -> Tensor:
            weight = stored.tensor(name)
            return rounded(weight, precision) if weight.ndim == 2 else weight

        self._sampler = sampler_of(
            replace(self.config, block_size=self.n_positions), weight_of, device, precision, compile
        )

    @torch.no_grad()
    def losses(self, batch: Batch) -> Tensor:
        """Summed cross-entropy, (rows, streams), on the CPU."""
        with self._sampler.autocast(), self._sampler.uncompiled():
            return self._sampler.model(batch.to(self.device)).cpu()

    @property
    def source(self) -> dict[str, str]:
        """What a folder of samples records, so that their ids can be prepared unchanged."""
        return {"sampled_from": str(self.path.resolve()), "coding": self.processor.fingerprint}

    def hash_weights(self) -> str:
        return hash_weights(self.path)

    def sample(
        self,
        prompts: Sequence[Prompt],
        requests: Sequence[Request],
        jobs: Sequence[Job],
        sampling: Sampling,
        seed: int,
        batch_size: int | None = None,
    ) -> list[Sample]:
        parts = [_parts(requests[i], [seed, i, k]) for i, k in jobs]
        results = iter(self._sampler.generate(funcy.lcat(parts), sampling, self.ends, batch_size))
        return [
            joined([self.as_sample(prompts[job[0]], part, job, next(results), sampling.max_new_tokens) for part in own])
            for job, own in zip(jobs, parts, strict=True)
        ]

    def draw(self, request: Request, sampling: Sampling, seed: int) -> Iterator[Iterator[np.ndarray]]:
        """For each sentence of a lone prompt's first sample, its ids as they come."""
        return (self._sampler.stream(part, sampling, self.ends) for part in _parts(request, [seed, 0, 0]))


def _parts(request: Request, seed: list[int]) -> list[Request]:
    later = [request._replace(prompt=ids, seed=[*seed, 0, n]) for n, ids in enumerate(request.later_prompts, 1)]
    return [request._replace(seed=seed), *later]

"""Groups of samples from the live model, scored, as batches to train on; and the policy that scores their ids."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import funcy
import numpy as np
import torch
from torch import Tensor

from ..data.batch import Batch, pack, to_device
from ..data.samples import Sample, copies, first_stream, variety
from ..layouts.layout import Layout, Prompt, Request
from ..nn.attention import SegmentAttention
from ..nn.generation import Sampling
from ..nn.lora import Adapter, stored_name
from ..nn.scoring import Head
from ..preference.pairing import pair_by_score
from ..rewards.judges import Rewards
from ..rewards.words import language_of, words_of
from ..train.parallel import whole
from ..train.run import Run
from ..train.task import Mean, Task
from . import GPT, GPTConfig
from .loaded_model import LoadedModel
from .storage import StoredModel

_WORTH_SHARING = 16  # positions of a prompt; a shorter one costs less than the attention calls of its branches


class Policy(GPT):
    """The GPT as online tuning sees it: the log-probability of each id that the sampler has drawn."""

    def __init__(
        self, config: GPTConfig, layout: Layout, sampling: Sampling, n_slots: int, has_reference: bool
    ) -> None:
        """The last two are for the memory estimate."""
        super().__init__(config)
        self.temperatures = layout.temperatures(sampling.temperature, sampling.coarse_temperature)
        self._n_ids = layout.n_drawn_ids
        self._n_slots = n_slots
        self._has_reference = has_reference

    def forward(self, batch: Batch, of_all_ids: bool = False) -> Any:  # type: ignore[override]
        """(targets,), stream after stream, each at its stream's temperature; or for each stream, (targets, ids)."""
        heads = {}
        for stream, temperature in self.temperatures.items():
            weight = self.head(stream).weight
            heads[stream] = Head(weight if temperature in (0, 1) else weight / temperature, self._n_ids[stream])
        if not of_all_ids:
            return -self.target_losses(batch, heads)
        hidden = self.hidden(batch.tokens, batch.position_ids, SegmentAttention(batch.segments))
        return [
            head.logits(hidden[batch.targets[stream][0]])[:, : head.n_ids].log_softmax(dim=1)
            for stream, head in heads.items()
        ]

    def activation_bytes(self, batch: Batch, bytes_per_value: int, grad_checkpointing: bool) -> int:
        """The sampler's copy of the weights and its cache are gone by the backward pass. A reference stays."""
        config = self.config
        copy = bytes_per_value * sum(weight.numel() for weight in self.parameters())
        n_keys = self._n_slots * config.n_layer * config.n_kv_head * (int(batch.position_ids.max()) + 1)
        sampling = copy + 2 * n_keys * config.d_head * bytes_per_value
        training = super().activation_bytes(batch, bytes_per_value, grad_checkpointing)
        return max(sampling, training) + copy * self._has_reference


@dataclass(frozen=True)
class PromptBatch(Batch):
    """It has no rows yet: it names the prompts to sample from."""

    prompt_numbers: list[int]


@dataclass(frozen=True)
class PromptSet:
    """What the data order counts in an online run."""

    split: str
    prompts: list[Prompt]
    requests: list[Request]
    layout: Layout
    group_size: int
    max_new_tokens: int | None

    def __len__(self) -> int:
        return len(self.prompts)

    def batch(self, indices: Iterable[int], epoch: int = 0) -> PromptBatch:
        return PromptBatch(
            **vars(pack([], self.layout.shape, split=self.split)), prompt_numbers=list(map(int, indices))
        )

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return np.array([len(self.requests[i].prompt) for i in indices], np.int64)

    def largest_batch(self, n: int, n_positions: int = 0) -> Batch:
        """The longest prompts, with samples that all reach the limit."""
        longest = sorted(range(len(self)), key=lambda i: -len(self.requests[i].prompt))[:n]
        layout, rng, groups = self.layout, np.random.default_rng(0), []
        for request in map(self.requests.__getitem__, longest):
            room = layout.room_after(request)
            drawn = rng.integers(
                2, size=(self.group_size, min(room, self.max_new_tokens or room), len(layout.n_drawn_ids))
            )
            groups.append([layout.sample(request, ids, None) | {"is_cut": True} for ids in drawn])
        return self.packed(longest, groups)

    def packed(self, numbers: list[int], groups: list[list[Sample]]) -> Batch:
        """Of these prompts' samples. A group's rows share its prompt and context."""
        rows = [
            self.layout.drawn_row(i, self.requests[i], one)
            for i, own in zip(numbers, groups, strict=True)
            for one in own
        ]
        n_shared = sum(len(self.requests[i].prompt) + self.requests[i].n_context for i in numbers)
        is_worth_it = rows and n_shared >= _WORTH_SHARING * len(numbers)
        return pack(rows, self.layout.shape, self.group_size if is_worth_it else 1, self.split)


@dataclass(frozen=True)
class Rollouts(Batch):
    rewards: np.ndarray  # (groups, group size), with the penalties; row i is the i-th of them
    samples: list[Sample]
    target_rows: Tensor  # (targets,), in the order of the policy's output
    target_streams: Tensor
    target_weights: Tensor  # their streams' weights
    metrics: dict[str, Mean]

    def pairs(self, most: int | None) -> Tensor:
        """(pairs, 2) of rows, rejected and chosen: in each group the worst with the best, and so on. Ties make none."""
        groups = funcy.chunks(self.rewards.shape[1], range(self.rewards.size))
        pairs = [pair[::-1] for group in groups for pair in pair_by_score(self.rewards.ravel(), group)[:most]]
        return to_device(np.array(pairs, np.int64).reshape(-1, 2), self.counts.device)

    def by_row(self, logp: Tensor, reduction: str) -> Tensor:
        """(targets,) -> (rows,): the weighted sum of each stream's mean, or of its sum."""
        counts = self.counts[self.target_rows, self.target_streams] if reduction == "mean" else 1
        values = logp * self.target_weights / counts
        return values.new_zeros(self.n_rows).index_add(0, self.target_rows, values)


class OnlineInputs(NamedTuple):
    task: Task
    stored: StoredModel
    adapter: Adapter | None
    layout: Layout
    sets: dict[str, PromptSet]
    sampling: Sampling
    n_slots: int  # samples at once
    stream_weights: Tensor
    new_policy: Callable[[GPTConfig], GPT]


@dataclass(frozen=True)
class RolloutMaker:
    run: Run
    inputs: OnlineInputs
    rewards: Rewards
    eval_rewards: Rewards | None
    compares_samples: bool  # if not, only those of validation are played and scored
    _: KW_ONLY
    seed: int
    cut_penalty: float
    repeat_penalty: float

    def make(self, batches: Sequence[PromptBatch], step: int | None = None) -> list[Rollouts]:
        """Every rank must call this together. With no `step`, the draws are those of sample.py."""
        inputs, prompts, model = self.inputs, self.inputs.sets[batches[0].split], self._live_model()
        jobs = [(i, k) for batch in batches for i in batch.prompt_numbers for k in range(prompts.group_size)]
        rewards = self.rewards if self.compares_samples or step is None else None
        eval_rewards = self.eval_rewards if step is None else None
        samples: list[Sample] = []

        def draw_and_score() -> None:
            drawn = model.sample(prompts.requests, jobs, inputs.sampling, self.seed, inputs.n_slots, step=step)
            samples.extend(rewards.score(drawn, codec=inputs.layout.player) if rewards else drawn)
            if rewards:
                rewards.dock_early_stops(samples)
            if eval_rewards:
                for sample, scored in zip(samples, eval_rewards.score(drawn, codec=inputs.layout.player), strict=True):
                    sample["eval_reward"] = scored["reward"]

        self.run.unless_stopped(draw_and_score)
        names = [*(["reward"] if rewards else []), *(["eval_reward"] if eval_rewards else [])]
        groups = funcy.chunks(prompts.group_size, iter(samples))
        return [
            self._rollouts(prompts, one.prompt_numbers, funcy.take(len(one.prompt_numbers), groups), names)
            for one in batches
        ]

    def _live_model(self) -> LoadedModel:
        """A whole copy of the weights as they are now, so that ranks needn't keep in step while they sample."""
        model, adapter = self.run.model, self.inputs.adapter
        live = {stored_name(name): weight.detach() for name, weight in model.parameters.items()}

        def weight_of(name: str) -> Tensor:
            if adapter and name.removesuffix(".weight") + ".lora_A.weight" in live:
                return adapter.merge(lambda part: whole(live[part]), name)
            return whole(live[name])

        dtype = getattr(torch, self.run.plan.dtype)
        return LoadedModel(
            model.module.config, weight_of, self.inputs.layout, model.ranks.device, dtype, model.is_compiled
        )

    def _rollouts(
        self, prompts: PromptSet, numbers: list[int], groups: list[list[Sample]], scores: list[str]
    ) -> Rollouts:
        samples, parts = funcy.lcat(groups), list(self.rewards.weights)
        metrics = {name: _mean([sample[name] for sample in samples]) for name in scores} | _metrics(groups)
        if scores and parts[1:]:
            metrics |= {f"reward/{name}": _mean([sample["rewards"][name] for sample in samples]) for name in parts}
        rewards = np.zeros((len(groups), prompts.group_size))
        if self.compares_samples:
            for g, group in enumerate(groups):
                rewards[g] = [sample["reward"] - self.cut_penalty * sample["is_cut"] for sample in group]
                rewards[g] -= self.repeat_penalty * (copies(group) > 1)
            metrics["no_signal_share"] = _mean(np.ptp(rewards, axis=1) == 0)
        batch = prompts.packed(numbers, groups).to(self.run.ranks.device)
        rows = [listed[2] for listed in batch.targets.values()]
        streams = torch.cat([torch.full_like(own, s) for s, own in enumerate(rows)])
        return Rollouts(
            **vars(batch),
            rewards=rewards,
            samples=samples,
            target_rows=torch.cat(rows),
            target_streams=streams,
            target_weights=self.inputs.stream_weights[streams],
            metrics=metrics,
        )


def _metrics(groups: list[list[Sample]]) -> dict[str, Mean]:
    samples = funcy.lcat(groups)
    return {
        "length": _mean([len(first_stream(sample)) for sample in samples]),
        "unfinished_share": _mean([sample["is_cut"] for sample in samples]),
        "distinct": _mean([1 / n for group in groups for n in copies(group)]),
        "variety": _mean(funcy.lmap(variety, groups)),
    }


def _mean(values: Any) -> Mean:
    return Mean(float(np.sum(values)), len(values))


def heard_likelihoods(maker: RolloutMaker, logps: Sequence[Tensor], rows: Rollouts) -> Tensor:
    """(rows,): the asr reward with a gradient, for each word. No wave is made in between.

    Whisper hears the drawn codes, and the gradient goes to the mean of the likely ones.
    """
    codec, (recogniser,) = maker.inputs.layout.player, maker.rewards.setup.loaded.values()
    assert codec
    if rows.samples:
        recogniser.listen_for(language_of(rows.samples[0], maker.rewards.setup))
    tables, parts = codec.code_vectors().to(logps[0].device), []  # (streams, codes, features)
    streams = list(zip(logps, rows.targets.values(), strict=True))[codec.n_silent_streams :]
    for table, (logp, (_, ids, owners)) in zip(tables, streams, strict=True):
        is_code = ids < len(table)  # and not the end
        mean, owners = logp[is_code, : len(table)].softmax(dim=1) @ table, owners[is_code]
        parts.append(table[ids[is_code]] + (mean - mean.detach()))
    clips = torch.stack(parts).sum(dim=0).split(owners.bincount(minlength=rows.n_rows).tolist()) if rows.n_rows else []
    texts = [words_of(sample) for sample in rows.samples]
    logp = recogniser.spectra_likelihoods([codec.spectra(clip) for clip in clips], texts)
    return logp / logp.new_tensor([max(1, len(text.split())) for text in texts])

"""Groups of samples from the live model, scored, as batches to train on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import funcy
import numpy as np
import torch
from torch import Tensor

from utils.data.batch import Batch, pack, to_device
from utils.data.row_layout import Row, RowLayout
from utils.gpt.loaded_model import sampler_of
from utils.gpt.policy import drawn_row, pack_groups
from utils.gpt.prompter import Prompter, with_audio
from utils.nn.drafts import Request
from utils.nn.generation import Sampler
from utils.nn.lora import Adapter, stored_name
from utils.nn.sampling import Sampling
from utils.prepare.prompts import Prompt
from utils.prepare.splitting import pair_by_score
from utils.rewards.judges import Rewards
from utils.rewards.samples import Sample
from utils.rewards.variety import copies, first_stream, variety
from utils.train.interfaces import Mean
from utils.train.parallel import ParallelModel, whole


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
    layout: RowLayout
    group_size: int
    max_new_tokens: int | None

    def __len__(self) -> int:
        return len(self.prompts)

    def batch(self, indices: Iterable[int], epoch: int = 0) -> PromptBatch:
        return PromptBatch(**vars(pack([], self.layout, split=self.split)), prompt_numbers=list(map(int, indices)))

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return np.array([len(self.requests[i].prompt) for i in indices], np.int64)

    def largest_batch(self, n: int, n_positions: int = 0) -> Batch:
        """The longest prompts, with samples that all reach the limit."""
        longest = sorted(self.requests, key=lambda request: -len(request.prompt))[:n]
        layout, rng, rows = self.layout, np.random.default_rng(0), []
        for request in longest:
            room = layout.block_size + 1 - len(request.prompt)
            if layout.audio_streams:
                room = layout.max_frames - (len(request.given.context) if request.given else 0)
            shape = (self.group_size, min(room, self.max_new_tokens or room), len(layout.scored_streams))
            rows += [drawn_row(layout, 0, request, ids, True) for ids in rng.integers(2, size=shape)]
        return pack_groups(rows, longest, layout, self.split)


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
        size = self.rewards.shape[1]
        pairs = [
            (g * size + worse, g * size + better)
            for g, rewards in enumerate(self.rewards.tolist())
            for better, worse in pair_by_score(rewards)[:most]
        ]
        return to_device(np.array(pairs, np.int64).reshape(-1, 2), self.counts.device)

    def by_row(self, logp: Tensor, reduction: str) -> Tensor:
        """(targets,) -> (rows,): the weighted sum of each stream's mean, or of its sum."""
        counts = self.counts[self.target_rows, self.target_streams] if reduction == "mean" else 1
        values = logp * self.target_weights / counts
        return values.new_zeros(self.n_rows).index_add(0, self.target_rows, values)


@dataclass(frozen=True, kw_only=True)
class RolloutMaker:
    model: ParallelModel
    unless_stopped: Callable[[Callable[[], None]], None]  # the run's
    adapter: Adapter | None
    prompter: Prompter
    sets: dict[str, PromptSet]
    stream_weights: Tensor
    sampling: Sampling
    n_slots: int
    dtype: torch.dtype
    compile: bool
    seed: int
    rewards: Rewards
    eval_rewards: Rewards | None
    cut_penalty: float
    repeat_penalty: float
    compares_samples: bool  # if not, only those of validation are played and scored

    def make(self, batches: Sequence[PromptBatch], step: int | None = None) -> list[Rollouts]:
        """Every rank must call this together. With no `step`, the draws are those of sample.py."""
        prompts = self.sets[batches[0].split]
        size = prompts.group_size
        jobs = [(i, k) for batch in batches for i in batch.prompt_numbers for k in range(size)]
        own_draws = [] if step is None else [step + 1]
        requests = [prompts.requests[i]._replace(seed=[self.seed, i, k, *own_draws]) for i, k in jobs]
        eval_rewards = self.eval_rewards if step is None else None
        is_scored = self.compares_samples or step is None
        sampler = self._sampler()
        samples: list[Sample] = []
        rows: list[Row] = []

        def draw_and_score() -> None:
            drawn = sampler.generate(requests, self.sampling, self.prompter.ends, self.n_slots)
            for job, request, ids in zip(jobs, requests, drawn, strict=True):
                sample = self.prompter.as_sample(prompts.prompts[job[0]], request, job, ids, prompts.max_new_tokens)
                samples.append(sample)
                rows.append(drawn_row(prompts.layout, job[0], request, ids, sample["is_cut"]))
            if is_scored:
                self._score(samples, eval_rewards)

        self.unless_stopped(draw_and_score)
        rollouts, start = [], 0
        for batch in batches:
            own = slice(start, start + size * len(batch.prompt_numbers))
            groups = funcy.lchunks(size, samples[own])
            scores = _scores(samples[own], list(self.rewards.weights), bool(eval_rewards)) if is_scored else {}
            packed = pack_groups(rows[own], requests[own][::size], prompts.layout, batch.split)
            rollouts.append(self._rollouts(packed, groups, size, scores | _metrics(groups)))
            start = own.stop
        return rollouts

    def _sampler(self) -> Sampler:
        """With a whole copy of the weights as they are now, so that ranks needn't keep in step while they sample."""
        live = {stored_name(name): weight.detach() for name, weight in self.model.parameters.items()}

        def weight_of(name: str) -> Tensor:
            halves = [name.replace(".weight", f".lora_{half}.weight") for half in "AB"]
            if self.adapter and name.endswith(".weight") and halves[0] in live:
                return self.adapter.merge(*(whole(live[part]) for part in (name, *halves)))
            return whole(live[name])

        return sampler_of(self.prompter.config, weight_of, self.model.ranks.device, self.dtype, self.compile)

    def _score(self, samples: list[Sample], eval_rewards: Rewards | None) -> None:
        for batch in funcy.chunks(self.n_slots, samples):
            played = with_audio(batch, self.prompter.codec)
            for sample, scored in zip(batch, self.rewards.score(played), strict=True):
                sample |= funcy.project(scored, ["reward", "rewards"])
            for sample, scored in zip(batch, eval_rewards.score(played) if eval_rewards else (), strict=False):
                sample["eval_reward"] = scored["reward"]

    def _rollouts(self, batch: Batch, groups: list[list[Sample]], size: int, metrics: dict[str, Mean]) -> Rollouts:
        rewards = np.zeros((len(groups), size))
        for g, group in enumerate(groups if self.compares_samples else ()):
            rewards[g] = [sample["reward"] - self.cut_penalty * sample["is_cut"] for sample in group]
            rewards[g] -= self.repeat_penalty * (copies(group) > 1)
        if self.compares_samples:
            metrics["no_signal_share"] = _mean(np.ptp(rewards, axis=1) == 0)
        batch = batch.to(self.model.ranks.device)
        rows = [listed[2] for listed in batch.targets.values()]
        streams = torch.cat([torch.full_like(own, s) for s, own in enumerate(rows)])
        return Rollouts(
            **vars(batch),
            rewards=rewards,
            samples=funcy.lcat(groups),
            target_rows=torch.cat(rows),
            target_streams=streams,
            target_weights=self.stream_weights[streams],
            metrics=metrics,
        )


def _scores(samples: list[Sample], names: list[str], has_eval_reward: bool) -> dict[str, Mean]:
    metrics = {"reward": _mean([sample["reward"] for sample in samples])}
    if len(names) > 1:
        metrics |= {f"reward/{name}": _mean([sample["rewards"][name] for sample in samples]) for name in names}
    if has_eval_reward:
        metrics["eval_reward"] = _mean([sample["eval_reward"] for sample in samples])
    return metrics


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

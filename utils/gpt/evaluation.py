"""The measures that evaluate.py prints."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import funcy
import torch
from torch import Tensor

from utils.data.batch import Batch
from utils.data.examples import Rows
from utils.data.folder import Data
from utils.data.processor import Processor
from utils.data.windows import Windows
from utils.gpt.loaded_model import LoadedModel
from utils.gpt.reranking import reranking_benchmark
from utils.preference.losses import ScoredPairs
from utils.rewards.comparison import share_with_interval
from utils.train.interfaces import Mean
from utils.train.ranks import Ranks


def data_measures(
    models: list[LoadedModel],
    data: Data,
    every: Rows | Windows,
    weights: list[float],
    batch_size: int,
    ranks: Ranks,
) -> dict[str, Any]:
    """For the whole split, and for each data set. A second model is the baseline for reward accuracy."""
    sets = {name: every.only(every.split.index["dataset"] == i) for i, name in enumerate(data.datasets)}
    measure = funcy.partial(_measure, models, data, weights, batch_size, ranks)
    by_set = {name: measure(examples) for name, examples in sets.items() if len(sets) > 1 and len(examples)}
    return measure(every) | ({"datasets": by_set} if by_set else {})


def _measure(
    models: list[LoadedModel], data: Data, weights: list[float], batch_size: int, ranks: Ranks, examples: Rows | Windows
) -> dict[str, Any]:
    def score(indices: list[int]) -> tuple[Tensor, Tensor, list[int]]:
        batch = examples.batch(indices)
        return torch.stack([model.losses(batch) for model in models]), batch.counts, _characters(batch, data.processor)

    per_batch = max(1, batch_size // (1 + examples.is_paired))
    parts = ranks.map(score, list(funcy.chunks(per_batch, range(len(examples)))))
    summed, counts = torch.cat([part[0] for part in parts], dim=1), torch.cat([part[1] for part in parts])
    n_characters = torch.tensor(funcy.lcat(part[2] for part in parts))
    shares, rows = summed.new_tensor(weights), slice(1, None, 2) if examples.is_paired else slice(None)
    totals, n_targets = summed[0, rows].sum(dim=0), counts[rows].sum(dim=0)  # of pairs, the chosen sides
    loss = ((totals * shares).sum() / (n_targets * shares).sum()).item()
    streams = dict(zip(examples.layout.scored_streams, (totals / n_targets.clamp(min=1)).tolist(), strict=True))
    result: dict[str, Any] = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "streams": streams}
    if models[1:]:
        result["baseline_loss"] = ((summed[1, rows].sum(dim=0) * shares).sum() / (n_targets * shares).sum()).item()
    if not data.holds_recordings:
        result["bits_per_character"] = totals.item() / math.log(2) / max(1, int(n_characters[rows].sum()))
    if examples.is_paired:
        means = summed / counts.clamp(min=1)
        for reduction in ("mean", "sum"):
            pairs = ScoredPairs.of(means[0], means[-1], counts, shares, reduction)
            wins = {"preference_accuracy": pairs.is_likelier()}
            if models[1:]:
                wins["reward_accuracy"] = pairs.is_rewarded_more()
            result |= {f"{name}_{reduction}": share_with_interval(int(x.sum()), len(x)) for name, x in wins.items()}
    return result


def bits_per_character(summed: Tensor, batch: Batch, processor: Processor) -> dict[str, Mean]:
    """Nothing for audio."""
    if processor.tokenizer is None or processor.flattened or list(batch.targets) != ["text"]:
        return {}
    return {"bits_per_character": Mean(summed.sum() / math.log(2), sum(_characters(batch, processor)))}


def _characters(batch: Batch, processor: Processor) -> list[int]:
    """In each row's scored text. The end token costs bits, and is no character."""
    if processor.tokenizer is None or processor.flattened or list(batch.targets) != ["text"]:
        return [0] * batch.n_rows
    _, ids, rows = batch.targets["text"].cpu()
    return [processor.tokenizer.count_characters(ids[rows == row].tolist()) for row in range(batch.n_rows)]


def reranking_measures(model: LoadedModel, path: Path, reduction: str, batch_size: int, ranks: Ranks) -> dict[str, Any]:
    tasks, per_batch, measure = reranking_benchmark(path, model.config, model.processor, reduction, batch_size)

    def score(indices: list[int]) -> Mapping[str, Mean]:
        batch = tasks.batch(indices)
        return measure(model.losses(batch), batch)

    parts = ranks.map(score, list(funcy.chunks(per_batch, range(len(tasks)))))
    n_first, reciprocals = (sum(float(part[name].total) for part in parts) for name in parts[0])
    return {"top_1": share_with_interval(n_first, len(tasks)), "mean_reciprocal_rank": reciprocals / len(tasks)}

"""The measures that evaluate.py prints."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import funcy
import numpy as np
import torch
from torch import Tensor

from utils.data.batch import Batch, pack
from utils.data.examples import Rows, Windows, examples_of
from utils.data.folder import Data
from utils.data.layout import Layout, text_rows
from utils.data.prepare.layouts import reranking_task
from utils.data.prepare.tables import read_table
from utils.data.shards import StoredRow
from utils.errors import UserError
from utils.nn.loaded_model import LoadedModel
from utils.train.ranks import Ranks


def share_with_interval(n_right: float, n: int) -> dict[str, Any]:
    """Wilson's 95% interval, which takes the trials to be independent."""
    share, z2 = n_right / n, 1.96**2
    centre, spread = share + z2 / (2 * n), math.sqrt(z2 * (share * (1 - share) + z2 / (4 * n)) / n)
    return {"value": share, "interval": [(centre + sign * spread) / (1 + z2 / n) for sign in (-1, 1)], "n": n}


def data_measures(
    models: list[LoadedModel],
    data: Data,
    split: str,
    layout: Layout,
    weights: list[float],
    batch_size: int,
    ranks: Ranks,
) -> dict[str, Any]:
    """For the whole split, and for each data set. A second model is the baseline for reward accuracy."""
    every = examples_of(data, split, layout, paired=data.kind == "pairs").scorable()
    if not len(every):
        raise UserError(f"{data.path} has no {split} rows. Choose the other split.")
    sets = {name: every.only(every.split.index["dataset"] == i) for i, name in enumerate(data.datasets)}
    measure = funcy.partial(_measure, models, data, weights, batch_size, ranks)
    by_set = {name: measure(examples) for name, examples in sets.items() if len(sets) > 1 and len(examples)}
    return measure(every) | ({"datasets": by_set} if by_set else {})


def _measure(
    models: list[LoadedModel], data: Data, weights: list[float], batch_size: int, ranks: Ranks, examples: Rows | Windows
) -> dict[str, Any]:
    def score(indices: list[int]) -> tuple[Tensor, Tensor, list[int]]:
        batch = examples.batch(indices)
        return torch.stack([model.losses(batch) for model in models]), batch.counts, _characters(batch, data)

    per_batch = max(1, batch_size // (1 + examples.is_paired))
    parts = ranks.map(score, list(funcy.chunks(per_batch, range(len(examples)))))
    summed, counts = torch.cat([part[0] for part in parts], dim=1), torch.cat([part[1] for part in parts])
    n_characters = torch.tensor(funcy.lcat(part[2] for part in parts))
    shares, rows = summed.new_tensor(weights), slice(1, None, 2) if examples.is_paired else slice(None)
    totals, n_targets = summed[0, rows].sum(dim=0), counts[rows].sum(dim=0)  # of pairs, the chosen sides
    loss = ((totals * shares).sum() / (n_targets * shares).sum()).item()
    streams = dict(zip(examples.layout.scored_streams, (totals / n_targets.clamp(min=1)).tolist(), strict=True))
    result: dict[str, Any] = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "streams": streams}
    if not examples.layout.audio_streams:
        result["bits_per_character"] = totals.item() / math.log(2) / max(1, int(n_characters[rows].sum()))
    if examples.is_paired:
        for reduction, losses in (("mean", summed / counts.clamp(min=1)), ("sum", summed)):
            margins = -(losses @ shares).view(len(models), -1, 2).diff(dim=2)[..., 0]  # (models, pairs)
            wins = {"preference_accuracy": margins[0]} | (
                {"reward_accuracy": margins[0] - margins[1]} if models[1:] else {}
            )
            result |= {f"{k}_{reduction}": share_with_interval(int((x > 0).sum()), len(x)) for k, x in wins.items()}
    return result


def _characters(batch: Batch, data: Data) -> list[int]:
    """In each row's scored text. The end token costs bits, and is no character."""
    tokenizer = data.coding.tokenizer
    if tokenizer is None or list(batch.targets) != ["text"]:
        return [0] * batch.n_rows
    _, ids, rows = batch.targets["text"]
    return [tokenizer.count_characters(ids[rows == row].tolist()) for row in range(batch.n_rows)]


def reranking_measures(model: LoadedModel, path: Path, reduction: str, batch_size: int, ranks: Ranks) -> dict[str, Any]:
    """Rank each context's candidates by their log-probability. A tie counts against the right one."""
    if model.config.audio_streams:
        raise UserError("eval_tasks are texts, and this is an audio model. Evaluate it on a folder of pairs.")
    tasks = []
    for origin, fields in read_table(path, None, ("context", "candidates", "answer", "label")):
        try:
            if isinstance(fields, UserError):
                raise fields
            context, candidates, answer = reranking_task(fields)
            tasks.append(
                (
                    model.tokenizer.encode_start(context),
                    funcy.lmap(model.tokenizer.encode_continuation, candidates),
                    answer,
                )
            )
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
    if not tasks:
        raise UserError(f"{path} holds no rows. Check the path.")

    def rank_of_answer(task: tuple[list[int], list[list[int]], int]) -> int:
        context, candidates, answer = task
        tokenizer, layout = model.tokenizer, replace(model.config, use_text_loss=False)
        stored = [
            StoredRow(0, np.array(context + ids)[:, None], np.zeros(0), np.array([[len(context), len(context + ids)]]))
            for ids in candidates
        ]
        batches = [
            pack(rows, layout, paired=len(rows) % 2 == 0)
            for rows in funcy.chunks(
                batch_size, text_rows(stored, layout.block_size, tokenizer.end_id, tokenizer.bos_id)
            )
        ]
        divide: Callable[[Batch], Any] = lambda batch: batch.counts if reduction == "mean" else 1  # noqa: E731
        losses = torch.cat([model.losses(batch) / divide(batch) for batch in batches])[:, 0]
        return int((losses <= losses[answer]).sum())

    places = np.array(ranks.map(rank_of_answer, tasks))
    return {
        "top_1": share_with_interval(int((places == 1).sum()), len(places)),
        "mean_reciprocal_rank": (1 / places).mean(),
    }


def side_by_side(ours: list[float], theirs: list[float]) -> dict[str, Any]:
    """Rewards of samples with the same prompts and draws. A tie is half a win."""
    signs = np.sign(np.subtract(ours, theirs))
    return {
        "mean_reward": np.mean(ours),
        "baseline_mean_reward": np.mean(theirs),
        "win_rate": share_with_interval((signs.sum() + len(signs)) / 2, len(signs)),
        "ties": int((signs == 0).sum()),
    }

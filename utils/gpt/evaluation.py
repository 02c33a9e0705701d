"""Measures of a GPT besides its training loss: on a data folder, on its samples, and on tasks of reranking."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import funcy
import numpy as np
import torch
from torch import Tensor

from ..data.batch import Batch, Row, RowShape, StoredRow, pack
from ..data.examples import Rows, Windows
from ..data.samples import FORMAT, Job, Sample, in_batches, sample_id
from ..data.tables import sound_rows, take
from ..errors import UserError, at
from ..files import write_json
from ..layouts.layout import Layout
from ..preference.comparison import share_with_interval
from ..preference.losses import ScoredPairs
from ..preference.reference import mean_losses
from ..resuming import read_lines, work_off
from ..text.reading import Fields, compose_accents, text_of
from ..train.ranks import Ranks
from ..train.task import Benchmark, Mean
from ..train.validation import summed_metrics


def data_measures(
    models: Sequence[Callable[[Batch], Tensor]],
    examples: Rows | Windows,
    weights: list[float],
    batch_size: int,
    ranks: Ranks,
) -> dict[str, Any]:
    """Each model gives summed cross-entropies. A second one is the baseline. Of pairs, losses are the chosen sides'."""
    layout, rows = cast(Layout, examples.layout), slice(1, None, 2) if examples.is_paired else slice(None)

    def measure(batch: Batch) -> dict[str, Mean]:
        summed = torch.stack([model(batch) for model in models])  # (models, rows, streams)
        shares, totals, counts = summed.new_tensor(weights), summed[:, rows].sum(dim=1), batch.counts[rows].sum(dim=0)
        names = zip(("loss", "baseline_loss"), totals, strict=False)
        means = {name: Mean(total @ shares, (counts * shares).sum()) for name, total in names}
        means |= {stream: Mean(totals[0, i], counts[i]) for i, stream in enumerate(batch.targets)}
        losses = mean_losses(summed, batch)
        for reduction in ("mean", "sum") if examples.is_paired else ():
            pairs = ScoredPairs.of(losses[0], losses[-1], batch.counts, shares, reduction)
            means[f"preference_accuracy_{reduction}"] = Mean.of(pairs.is_likelier())
            if models[1:]:
                means[f"reward_accuracy_{reduction}"] = Mean.of(pairs.is_rewarded_more())
        return means | bits_per_character(summed[0], batch, layout, rows)

    result: dict[str, Any] = {"streams": {}}
    per_batch = max(1, batch_size // (1 + examples.is_paired))
    for name, (total, weight) in summed_metrics(measure, examples, per_batch, ranks).items():
        value = share_with_interval(total, int(weight)) if "accuracy" in name else total / (weight or 1)
        (result["streams"] if name in layout.shape.scored_streams else result)[name] = value
    return {"loss": result["loss"], "perplexity": math.exp(min(result["loss"], 700)), **result}


def pair_margins(
    models: Sequence[Callable[[Batch], Tensor]],
    examples: Rows | Windows,
    weights: list[float],
    batch_size: int,
    ranks: Ranks,
) -> dict[int, float]:
    """By rejected row: the chosen side's mean log-probability minus that row's, less the same under a second model."""

    def margins_of(indices: range) -> list[tuple[int, float]]:
        batch = examples.batch(indices).to(ranks.device)
        losses = [mean_losses(model(batch), batch) for model in models]
        pairs = ScoredPairs.of(losses[0], losses[-1], batch.counts, losses[0].new_tensor(weights), "mean")
        ratios = pairs.logp - pairs.ref_logp if models[1:] else pairs.logp
        return list(zip(batch.numbers[::2], ratios.diff(dim=1)[:, 0].tolist(), strict=True))

    return dict(funcy.cat(ranks.map(margins_of, funcy.lchunks(max(1, batch_size // 2), range(len(examples))))))


def bits_per_character(summed: Tensor, batch: Batch, layout: Layout, rows: slice = slice(None)) -> dict[str, Mean]:
    """Of text alone. The end token costs bits, and is no character."""
    if layout.holds_recordings or layout.processor.tokenizer is None:
        return {}
    _, ids, owners = batch.targets["text"].cpu()
    n_characters = sum(
        layout.tokenizer.count_characters(ids[owners == row].tolist()) for row in range(batch.n_rows)[rows]
    )
    return {"bits_per_character": Mean(summed[rows].sum() / math.log(2), n_characters)}


def judged_samples(
    folder: Path,
    settings: dict[str, Any],
    make: Callable[..., list[Sample]],
    jobs: list[Job],
    batch_size: int,
    ranks: Ranks,
) -> list[Sample]:
    """`make` writes and scores the samples of some jobs. Those that the folder holds already are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    ranks.on_main(partial(write_json, folder / "config.json", {"format": FORMAT, **settings}))
    done = ranks.on_main(lambda: {row["id"]: row for row in read_lines(folder / "samples.jsonl")})
    batches = in_batches([job for job in jobs if sample_id(*job) not in done], batch_size, ranks.size)
    for samples in work_off(folder / "samples.jsonl", batches, partial(make, folder=folder), ranks, "judging"):
        done |= {sample["id"]: sample for sample in samples}
    return [done[sample_id(*job)] for job in jobs]


def reranking_measures(model: Callable[[Batch], Tensor], benchmark: Benchmark, ranks: Ranks) -> dict[str, Any]:
    tasks, per_batch, measure = benchmark
    sums = summed_metrics(lambda batch: measure(model(batch), batch), tasks, per_batch, ranks)
    top_1 = share_with_interval(sums["top_1"][0], len(tasks))
    return {"top_1": top_1, "mean_reciprocal_rank": sums["mean_reciprocal_rank"][0] / len(tasks)}


@dataclass(frozen=True)
class _Tasks:
    """Each is a row for each candidate, with the right one first. Rows carry their task's number."""

    tasks: list[list[Row]]
    shape: RowShape

    def __len__(self) -> int:
        return len(self.tasks)

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return np.array([sum(len(row.tokens) for row in self.tasks[i]) for i in indices])

    def batch(self, indices: Iterable[int], epoch: int = 0) -> Batch:
        rows = funcy.lcat(self.tasks[i] for i in indices)
        return pack(rows, self.shape, group_size=1 if len(rows) % 2 else 2)  # neighbours then share their context


def reranking_benchmark(path: Path, layout: Layout, reduction: str, batch_size: int) -> Benchmark:
    """Rank each context's candidates by their log-probability."""
    tokenizer, tasks = layout.processor.tokenizer, list[list[Row]]()
    if layout.shape.audio_streams or tokenizer is None:
        raise UserError("eval_tasks are texts, for a text model with a tokenizer. Evaluate audio on a folder of pairs.")
    for origin, fields in sound_rows(path, None, ("context", "candidates", "answer", "label")):
        with at(origin):
            context, candidates, answer = _reranking_task(fields)
            start = tokenizer.encode_start(context)
            texts = [start + tokenizer.encode_continuation(text) for text in (candidates.pop(answer), *candidates)]
        spans = (np.array([[len(start), len(ids)]]) for ids in texts)
        tasks.append(
            layout.rows([StoredRow(len(tasks), np.array(ids)[:, None], np.zeros(0), next(spans)) for ids in texts])
        )
    if not tasks:
        raise UserError(f"{path} holds no rows. Check the path.")
    per_batch = max(1, batch_size // max(map(len, tasks)))
    return Benchmark(_Tasks(tasks, layout.shape), per_batch, partial(_places, reduction))


def _places(reduction: str, summed: Tensor, batch: Batch) -> dict[str, Mean]:
    """A tie counts against the right candidate."""
    losses = (summed / batch.counts if reduction == "mean" else summed)[:, 0].cpu()
    sizes = torch.tensor(batch.numbers).unique_consecutive(return_counts=True)[1].tolist()
    places = [int((~(group > group[0])).sum()) for group in losses.split(sizes)]
    return {
        "top_1": Mean(places.count(1), len(places)),
        "mean_reciprocal_rank": Mean(sum(1 / place for place in places), len(places)),
    }


def _reranking_task(fields: Fields) -> tuple[str, list[str], int]:
    """A context, its candidates, and the place of the right one, which the row gives by place or by text."""
    context, listed = text_of(take(fields, "context"), "context"), take(fields, "candidates")
    candidates = [text_of(one, "candidates") for one in listed] if isinstance(listed, list) else []
    if len(candidates) < 2 or "" in candidates:
        raise UserError("'candidates' must be a list of two or more texts, none of them empty. Correct it.")
    answer = take(fields, "label" if "label" in fields else "answer")
    if isinstance(answer, str) and compose_accents(answer) in candidates:
        return context, candidates, candidates.index(compose_accents(answer))
    place = str(answer).removesuffix(".0")  # as pandas may write a whole number
    if not place.isdecimal() or int(place) >= len(candidates):
        raise UserError(
            f"the answer {answer!r:.40} is neither a candidate nor a place from 0 to {len(candidates) - 1}."
        )
    return context, candidates, int(place)

"""Training steps of an audio model on uneven random rows, our way and the usual padded way.

$ python -m bench.audio_steps padded|small [ROUNDS]
$ python -m bench.audio_steps full_size [float32 | bfloat16]
"""

import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.common import matmul_rate, spread
from model import GPT, GPTConfig
from utils.data.batch import NOTHING, Batch, Row, StoredRow, pack
from utils.data.processor import Processor
from utils.gpt.starting_model import starting_weight
from utils.layouts import layout_of
from utils.train import hardware
from utils.train.optimizer import Optimizer, adamw
from utils.train.parallel import ParallelModel
from utils.train.ranks import Ranks
from utils.train.task import TaskModel

FULL_SIZE = GPTConfig(  # config/pretrain_music.py
    text_codebook_size=60_001,
    semantic_n_codebooks=1,
    semantic_codebook_size=4_000,
    coarse_n_codebooks=12,
    coarse_codebook_size=2_048,
    semantic_shift_factor=50,
    coarse_shift_factor=5,
    t_text=1152,
    t_audio=3136,
    block_size=4288,
    n_layer=24,
    n_head=16,
    n_kv_head=4,
    d_head=64,
    n_embd=1024,
    d_mlp=2752,
    rope_theta=500_000,
)
SHORT_ROWS = replace(
    FULL_SIZE, t_text=288, t_audio=784, block_size=1072, semantic_shift_factor=12, coarse_shift_factor=1
)
CPU_SIZE = replace(SHORT_ROWS, n_layer=4, n_head=4, n_kv_head=1, n_embd=256, d_mlp=704)
_SMALL = replace(  # 1.2M parameters, and rows of 50 positions on average
    CPU_SIZE,
    text_codebook_size=257,
    semantic_codebook_size=256,
    coarse_codebook_size=256,
    coarse_n_codebooks=3,
    semantic_shift_factor=1,
    t_text=16,
    t_audio=64,
    block_size=80,
    n_kv_head=4,
    d_head=32,
    n_embd=128,
    d_mlp=352,
)


def random_rows(config: GPTConfig, n_rows: int, paired: bool, rng: np.random.Generator) -> list[StoredRow]:
    """Prompts fill a tenth to all of their room, and recordings a quarter to all of theirs."""
    rows, sizes = list[StoredRow](), list(config.audio_streams.values())
    for i in range(n_rows):
        prompt = rng.integers(config.text_codebook_size, size=rng.integers(config.t_text // 10, config.t_text + 1))
        frames = rng.integers(sizes, size=(rng.integers(config.max_frames // 4, config.max_frames), len(sizes)))
        rows.append(StoredRow(i, frames, rows[-1].prompt if paired and i % 2 else prompt, np.array([[0, len(frames)]])))
    return rows


class _Padded(GPT):
    """The same blocks on (rows, length) positions, with every logit."""

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:  # type: ignore[override]
        n_rows, length, _ = tokens.shape

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (x.unflatten(0, (n_rows, length)).transpose(1, 2) for x in (q, k, v))
            return (
                F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(0, 1)
            )

        position_ids = torch.arange(length, device=tokens.device).repeat(n_rows)
        hidden = self.hidden(tokens.flatten(0, 1), position_ids, SimpleNamespace(of_layer=lambda *_: attend))
        losses = [
            F.cross_entropy(self.head(stream).logits(hidden), ids, ignore_index=NOTHING, reduction="none")
            for stream, ids in zip(self.config.audio_streams, targets.flatten(0, 1).T[1:], strict=True)
        ]
        return torch.stack(losses, dim=1).view(n_rows, length, -1).sum(dim=1)


def _pad(rows: list[Row], length: int) -> list[Tensor]:
    parts = ([row.tokens for row in rows], [row.targets for row in rows])
    padded = (
        np.stack([np.pad(x, ((0, length - len(x)), (0, 0)), constant_values=NOTHING) for x in part]) for part in parts
    )
    return [torch.from_numpy(array) for array in padded]


def build(config: GPTConfig, way: str, device: torch.device, dtype: str) -> ParallelModel:
    """`way` is "eager", "compiled", or starts with "padded"."""
    with torch.device("meta"):
        model = _Padded(config) if way.startswith("padded") else GPT(config)
    hardware.tune(device, dtype)
    weight_of = partial(starting_weight, model, None, 0)
    unstored: Any = {"write": None, "read": None, "identity": {}}
    task = TaskModel(module=model, blocks=list(model.layers), weight_of=weight_of, **unstored)
    return ParallelModel(task, Ranks(device), getattr(torch, dtype), 1, compile=way == "compiled")


def _objective(summed: Tensor, batch: Batch, paired: bool) -> Tensor:
    """IPO against a reference that prefers neither side, or the mean cross-entropy."""
    if not paired:
        return summed.sum() / batch.n_targets
    return ((summed / batch.counts).mean(dim=1).view(-1, 2).diff(dim=1) + 0.1).square().mean()


def measure(
    config: GPTConfig, way: str, paired: bool, device: torch.device, dtype: str, n_steps: int, n_rows: int = 8
) -> dict[str, float]:
    """Every way gets the same rows, and is credited with the same needed work. A first step warms up."""
    model, rng = build(config, way, device, dtype), np.random.default_rng(0)
    optimizer = Optimizer(model.parameters, adamw(0.9, 0.9), weight_decay=0.1, grad_clip=1.0)
    assert isinstance(model.module, GPT)
    seconds, n_positions, flops, losses = [], [], [], []
    for _ in range(1 + n_steps):
        rows = layout_of(config, Processor()).rows(random_rows(config, n_rows, paired, rng))
        batch = pack(rows, config, 2 if paired else 1).to(device)
        length = config.block_size if way == "padded to the block" else max(len(row.tokens) for row in rows)
        inputs = [x.to(device) for x in _pad(rows, length)] if way.startswith("padded") else [batch]
        start = time.perf_counter()
        loss = _objective(model(*inputs), batch, paired)
        loss.backward()
        optimizer.step(1.0, optimizer.gradient_norm().item(), 1e-5)
        losses.append(loss.item())
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        n_positions.append(batch.n_positions)
        flops.append(model.module.flops(batch))
    rates: dict[str, Sequence[float]] = {"tokens_per_second": n_positions, "flops_per_second": flops}
    medians = {name: statistics.median(np.divide(amounts, seconds)[1:]) for name, amounts in rates.items()}
    return medians | hardware.memory_figures(device) | {"last_loss": losses[-1]}


def _beside_padded_rows(config: GPTConfig, paired: bool, n_steps: int, n_rows: int, n_rounds: str = "3") -> None:
    """Both sides have our malloc settings."""
    results = defaultdict[str, list[dict[str, float]]](list)
    for way in ("eager", "padded to the longest row") * int(n_rounds):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:  # so that each has its own peak memory
            job = (config, way, paired, torch.device("cpu"), "float32", n_steps, n_rows)
            results[way].append(fresh.apply(measure, job))
    for way, runs in results.items():
        speed, memory = ([run[name] for run in runs] for name in ("tokens_per_second", "peak_memory_gb"))
        print(f"{way}: {spread(speed, 0)} tokens/s, {spread(memory, 2)} GB, last loss {runs[0]['last_loss']:.6f}")


def _full_size(dtype: str = "float32") -> None:
    """On this CPU and shorter rows, as a share of the best rate of matrix products."""
    best = matmul_rate(dtype)
    for job in ("pretraining", "DPO"):
        result = measure(SHORT_ROWS, "eager", job == "DPO", torch.device("cpu"), dtype, n_steps=2, n_rows=2)
        best = max(best, matmul_rate(dtype))
        print(
            f"{job}: {result['tokens_per_second']:.0f} tokens/s, {result['flops_per_second'] / best:.0%} of "
            f"{best / 1e9:.0f} GFLOP/s, {result['peak_memory_gb']:.1f} GB",
            flush=True,
        )


if __name__ == "__main__":
    jobs: dict[str, Any] = {
        "padded": partial(_beside_padded_rows, CPU_SIZE, True, 3, 8),
        "small": partial(_beside_padded_rows, _SMALL, False, 20, 32),
        "full_size": _full_size,
    }
    jobs[sys.argv[1]](*sys.argv[2:])

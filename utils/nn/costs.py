"""What a GPT's batch costs, in arithmetic and in memory. `config` is its GPTConfig."""

from collections import Counter
from typing import Any

from ..data.batch import Batch, Segment
from .scoring import MAX_LOGITS


def flops(config: Any, batch: Batch) -> float:
    """Of the matrix products that a forward and backward pass needs."""
    multiplies = sum(_multiplies(*stack) for stack in _stacks(config, batch))
    for stream, listed in batch.targets.items():
        width = (config.depth_config if stream in config.depth_streams[1:] else config).n_embd
        multiplies += listed.shape[1] * config.n_ids[stream] * width
    return 6.0 * multiplies


def activation_bytes(config: Any, batch: Batch, bytes_per_value: int, grad_checkpointing: bool) -> int:
    """A rough count of what the backward pass keeps."""
    n_logits = sum(listed.shape[1] * config.n_ids[stream] for stream, listed in batch.targets.items())
    total = batch.n_targets * config.n_embd * 4 + 4 * min(n_logits, MAX_LOGITS)
    for own, segments in _stacks(config, batch):
        values = 2 * own.d_mlp + (3 * own.n_head + 2 * own.n_kv_head) * own.d_head + 2 * own.n_embd
        block = values * bytes_per_value + 4 * own.n_embd * 4
        kept = own.n_layer * own.n_embd * 4 + block if grad_checkpointing else own.n_layer * block
        kept += block  # the gradients of the one that it is in
        total += kept * sum(segment.n_positions * n for segment, n in segments.items())
    return total


def _stacks(config: Any, batch: Batch) -> list[tuple[Any, Counter[Segment]]]:
    """The main blocks and the depth decoder's, each with what it reads."""
    stacks = [(config, Counter(batch.segments))]
    if batch.frames is not None:
        stacks.append((config.depth_config, Counter({Segment(len(config.depth_streams)): len(batch.frames)})))
    return stacks


def _multiplies(config: Any, segments: Counter[Segment]) -> int:
    projections = 2 * (config.n_head + config.n_kv_head) * config.d_head + 3 * config.d_mlp
    windows = Counter(config.window(layer) for layer in range(config.n_layer))
    total = 0
    for segment, n in segments.items():
        total += n * config.n_layer * segment.n_positions * config.n_embd * projections
        for shared, start, stop in segment.runs():
            for window, n_layers in windows.items():
                seen = _keys_seen(shared + stop - start, window) - _keys_seen(shared, window)
                total += n * n_layers * seen * 2 * config.n_head * config.d_head
    return total


def _keys_seen(length: int, window: int | None) -> int:
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach

"""Build the coming micro-batches in a thread, while the device works on this one."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from utils.train.interfaces import Task

_AHEAD = 2


class Feeder:
    def __init__(
        self, task: Task, hands: Iterator[tuple[int, np.ndarray]], per_step: int, device: torch.device
    ) -> None:
        """`hands` never ends. It gives the epoch and the examples of each of this rank's micro-batches."""
        self._task, self._hands, self.per_step, self._device = task, hands, per_step, device
        self._pool = ThreadPoolExecutor(1)
        self._coming = deque(self._pool.submit(self._build, *next(hands)) for _ in range(_AHEAD))

    def take(self) -> tuple[Any, float]:
        """The next batch, on the device, and its FLOPs."""
        batch, flops = self._coming.popleft().result()
        batch = batch.to(self._device)
        self._coming.append(self._pool.submit(self._build, *next(self._hands)))
        return batch, flops

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _build(self, epoch: int, examples: np.ndarray) -> tuple[Any, float]:
        batch, is_cuda = self._task.train.batch(examples, epoch), self._device.type == "cuda"
        with torch.cuda.device(self._device) if is_cuda else nullcontext():  # a new thread would claim GPU 0
            return batch.pinned() if is_cuda else batch, self._task.flops(batch)

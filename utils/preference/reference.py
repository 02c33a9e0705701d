"""The reference model's losses: scored once, before training, and kept in a cache that runs share."""

import json
import math
import os
import time
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import funcy
import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from ..data.batch import Batch, to_device
from ..errors import UserError
from ..files import atomic, check_format, fingerprint
from ..nn.scoring import sum_dtype
from ..resuming import read_lines, work_off
from ..train.ranks import Ranks
from ..train.run import Run
from ..train.task import ExampleSource

_FORMAT = 1
_HEADER_BYTES = 24  # of the copy: the format, and the size and time of the record that it was made from
_NOISE = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}  # in a stream's mean loss, from batching alone


class CacheFiles:
    """A JSON record, and a binary copy that can be mapped: (rows, streams) of float64, with training rows first."""

    def __init__(self, record: Path, fingerprint: dict[str, Any], n_rows: dict[str, int], streams: list[str]) -> None:
        self.record, self._copy = record, record.with_suffix(".bin")
        self._fingerprint, self._n_rows, self._streams = fingerprint, n_rows, streams
        self.shape = (sum(n_rows.values()), len(streams))

    def read_copy(self) -> np.ndarray | None:
        """None unless the copy is whole, and made from the record as it is now."""
        if not (self.record.exists() and self._copy.exists()):
            return None
        n_bytes = _HEADER_BYTES + 8 * math.prod(self.shape)
        with self._copy.open("rb") as file:
            if file.read(_HEADER_BYTES) != self._header() or file.seek(0, os.SEEK_END) != n_bytes:
                return None
        return np.asarray(np.memmap(self._copy, "<f8", "r", _HEADER_BYTES, self.shape))

    def write_copy(self, losses: np.ndarray) -> None:
        with atomic(self._copy) as draft, draft.open("wb") as file:
            file.write(self._header())
            file.write(losses.data)

    def read_record(self) -> np.ndarray | None:
        """None if the record is missing, damaged or of something else."""
        if not self.record.exists():
            return None
        values = array("d")

        def collapse(pairs: list[tuple[str, Any]]) -> Any:
            """Put a row's losses in `values` and keep just its place: millions of dicts would take gigabytes."""
            row = dict(pairs)
            if row.keys() != set(self._streams):
                return row
            values.extend(row[stream] for stream in self._streams)
            return len(values) // len(self._streams) - 1

        try:
            with self.record.open(encoding="utf-8") as file:
                cache = json.load(file, object_pairs_hook=collapse)
            check_format(self.record, cache["format"], _FORMAT)
            places = [cache[split][str(row)] for split, n in self._n_rows.items() for row in range(n)]
            losses = np.frombuffer(values).reshape(-1, len(self._streams))[places]
        except (ValueError, KeyError, TypeError, IndexError):
            return None
        return losses if cache.get("fingerprint") == self._fingerprint and np.isfinite(losses).all() else None

    def write_record(self, losses: np.ndarray) -> None:
        rows = iter(losses)
        with atomic(self.record) as draft, draft.open("w", encoding="utf-8") as file:
            file.write(f'{{"format": {_FORMAT},\n"fingerprint": {json.dumps(self._fingerprint)}')
            for split, n in self._n_rows.items():
                file.write(f',\n"{split}": {{')
                for i in range(n):
                    row = dict(zip(self._streams, next(rows).tolist(), strict=True))
                    file.write(f'{"," if i else ""}\n"{i}": {json.dumps(row)}')
                file.write("\n}")
            file.write("}\n")

    def _header(self) -> bytes:
        stat = self.record.stat()
        return np.array([_FORMAT, stat.st_size, stat.st_mtime_ns], "<i8").tobytes()


class Reference:
    def __init__(self, losses: np.ndarray, n_train_rows: int, record: Path, ranks: Ranks, dtype: str) -> None:
        self._losses = {"train": losses[:n_train_rows], "val": losses[n_train_rows:]}
        self._record, self._ranks, self._dtype = record, ranks, dtype

    def losses(self, batch: Batch) -> Tensor:
        """Mean cross-entropy, (rows, streams), on the batch's device."""
        device = batch.counts.device
        losses = self._losses[batch.split][batch.numbers]
        return to_device(losses if sum_dtype(device) == torch.float64 else losses.astype(np.float32), device)

    def check(self, batch: Batch, policy_losses: Tensor) -> None:
        """Stop unless the untrained policy agrees with the cache. Every rank must call this together."""
        gaps = (policy_losses.detach() - self.losses(batch)).abs().cpu().numpy()
        worst = np.max(self._ranks.gather(gaps.max(initial=0)))
        if not worst <= _NOISE[self._dtype]:
            raise UserError(
                f"The model doesn't reproduce the reference cache {self._record}: a loss differs by {worst:.3g}, "
                f"and {self._dtype} explains {_NOISE[self._dtype]}. Delete that file, and run again."
            )


class NoReference:
    """Stands in for the reference of a loss that has none."""

    def losses(self, batch: Batch) -> Tensor:
        return torch.zeros_like(batch.counts, dtype=sum_dtype(batch.counts.device))

    def check(self, batch: Batch, policy_losses: Tensor) -> None:
        pass


def mean_losses(summed: Tensor, batch: Batch) -> Tensor:
    return summed / batch.counts.clamp(min=1)


def load_reference(
    run: Run,
    pairs: Mapping[str, ExampleSource],
    streams: list[str],
    summed_losses: Callable[[Any], Tensor],
    depends_on: dict[str, Any],
    folder: Path,
    name: str,
    batch_size: int,
) -> Reference:
    """Open the cache, or make it. Call this before `run.steps`, while the model is still the reference."""
    ranks = run.ranks
    if Path(name).name != name:
        raise UserError(f"model_cache_loss_name={name!r} must be a plain name. Give its folder as cache_dir.")
    depends_on = depends_on | {"dtype": run.plan.dtype}
    record = folder / f"{name}_{fingerprint(depends_on)}_cached_loss.json"
    n_rows = {split: 2 * len(examples) for split, examples in pairs.items()}
    files = CacheFiles(record, depends_on, n_rows, streams)
    if ranks.on_main(lambda: files.read_copy() is not None or _is_whole_but_read_only(files)):
        ranks.say(f"reusing the reference cache {record}")
    else:
        with _sole_writer(record, run):
            if ranks.on_main(lambda: _rebuild_copy(files)):  # perhaps by the run that we waited for
                ranks.say(f"reusing the reference cache {record}")
            else:
                _score(files, pairs, summed_losses, batch_size // 2, run)
    losses = files.read_copy()
    if losses is None:
        losses = files.read_record()
    if losses is None:
        raise UserError(f"Rank {ranks.rank} can't read {record}. Put cache_dir on a disk that all nodes share.")
    return Reference(losses, n_rows["train"], record, ranks, run.plan.dtype)


def _is_whole_but_read_only(files: CacheFiles) -> bool:
    return not os.access(files.record.parent, os.W_OK) and files.read_record() is not None


def _rebuild_copy(files: CacheFiles) -> bool:
    """Whether there is a whole cache."""
    if files.read_copy() is not None:
        return True
    losses = files.read_record()
    if losses is not None:
        files.write_copy(losses)
    elif files.record.exists():
        print(f"warning: {files.record} is damaged, so the reference is scored again", flush=True)
    return losses is not None


@contextmanager
def _sole_writer(record: Path, run: Run) -> Iterator[None]:
    lock = FileLock(record.with_name(f".{record.stem}.lock"))  # the system frees it when its holder dies

    def try_lock() -> bool:
        try:
            record.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)
        except Timeout:
            return False
        except OSError as error:
            raise UserError(f"Can't write the cache in {record.parent}: {error.strerror}. Set cache_dir.") from None
        return True

    try:
        if not run.ranks.on_main(try_lock):
            run.ranks.say("another run is scoring this reference; waiting for it")
            while not run.ranks.on_main(try_lock):
                run.stop_if_asked()
        yield
    finally:
        lock.release()


def _n_rows_in(journal: Path) -> int:
    try:
        return sum(map(len, read_lines(journal)))
    except UserError:  # rows are known by their place, so none after a damaged line can be trusted
        journal.unlink()
        return 0


def _score(
    files: CacheFiles,
    pairs: Mapping[str, ExampleSource],
    summed_losses: Callable[[Any], Tensor],
    per_batch: int,
    run: Run,
) -> None:
    """A batch is a line of the journal. So it keeps its bounds on any rank count and after any kill, and its bits."""
    ranks, started = run.ranks, time.monotonic()
    journal = files.record.with_name(f".{files.record.stem}.v2.unfinished")
    n_done = ranks.on_main(partial(_n_rows_in, journal))
    ranks.say(f"scoring the reference: {files.shape[0]:,} rows" + (f", {n_done:,} done before" if n_done else ""))

    def score(examples: ExampleSource, indices: range) -> list[Any]:
        batch = examples.batch(indices).to(ranks.device)
        losses = mean_losses(summed_losses(batch), batch)
        if not losses.isfinite().all():
            raise UserError("The reference model gives losses that aren't finite. Check its weights, or change dtype.")
        return [losses.tolist()] if indices else []

    with run.model.inference():
        for split, examples in pairs.items():
            batches = funcy.lchunks(per_batch, range(n_done // 2, len(examples)))
            batches += [range(0)] * (-len(batches) % ranks.size)  # under FSDP, no rank may sit out
            for _ in work_off(journal, batches, partial(score, examples), ranks, f"reference, {split}"):
                run.stop_if_asked()
            n_done = max(0, n_done - 2 * len(examples))

    def finish() -> None:
        losses = np.fromiter(funcy.cat(read_lines(journal)), ("<f8", (files.shape[1],)), files.shape[0])
        files.write_record(losses)
        files.write_copy(losses)
        journal.unlink()

    ranks.on_main(finish)
    ranks.say(f"wrote {files.record} in {time.monotonic() - started:.1f} s")

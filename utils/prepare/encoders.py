"""Encode batches of takes on all ranks, into a journal that outlasts a kill.

The first rank reads the input and writes the data folder. The others only take their share of each round of batches.
A batch's takes are fixed by their place in the input, so no byte depends on who encodes it, or when.
"""

import itertools
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import funcy
import numpy as np
import torch

from ..audio.codec import Codec, checked_codes, codes_of
from ..audio.codec_table import load_codec
from ..errors import UserError
from ..files import Spool, fingerprint
from ..resuming import append_lines, read_lines
from ..train.hardware import tune
from ..train.ranks import Ranks
from .records import Take

_FORMAT = 2  # part of each batch's key
_BATCHES_IN_A_ROUND = 16  # for each worker
_T = TypeVar("_T")
_work: Callable[[Any], Any]


class Codes(NamedTuple):
    frames: list[list[int]]
    n_context: int = 0
    problem: str = ""  # which makes it a bad row


class _Round(NamedTuple):
    codec_folder: Path
    sizes: list[int]  # of the streams' codebooks
    batches: list[list[Take]]


class Encoders:
    """This rank's workers, and through it those of all ranks."""

    def __init__(self, ranks: Ranks, n_workers: int) -> None:
        self._ranks = ranks
        self.device = ranks.device
        self._n_workers = n_workers
        self._codec_in = cache(self._load_codec)
        self._device_lock = threading.Lock()
        self.n_reused = 0  # takes that an earlier run had encoded

    def serve(self) -> None:
        """For every rank but the first."""
        while work := self._ranks.on_main(lambda: None):
            with suppress(UserError, OSError):  # the first rank has it too, and ends the job
                self._ranks.each(partial(self._do_share, work))

    @contextmanager
    def leading(self) -> Iterator[None]:
        """For the first rank: lets the others go when it has done."""
        try:
            yield
        except (UserError, OSError) as error:
            self._ranks.on_main(funcy.raiser(error))  # on every rank
        self._ranks.on_main(lambda: None)

    def encode(
        self, batches: Iterable[list[Take]], codec_folder: Path, journal: Path, sizes: list[int]
    ) -> Iterator[Codes]:
        """In order. All ranks must see `codec_folder`. What went wrong before is tried again: the cause may be gone."""
        codec, earlier, n_ranks = self._codec_in(codec_folder), Spool(), self._ranks.size
        places = {key: earlier.add(rows) for key, rows in read_lines(journal) if not any(row[2] for row in rows)}
        for some in funcy.chunks(_BATCHES_IN_A_ROUND * self._n_workers * n_ranks, iter(batches)):
            keys = [_key([_FORMAT, codec and codec.fingerprint, sizes], takes) for takes in some]
            to_do = {key: takes for key, takes in zip(keys, some, strict=True) if key not in places}
            work = self._ranks.on_main(partial(_Round, codec_folder, sizes, list(to_do.values())))
            shares = self._ranks.each(partial(self._do_share, work))
            new = {key: shares[i % n_ranks][i // n_ranks] for i, key in enumerate(to_do)}
            journal.parent.mkdir(exist_ok=True)
            append_lines(journal, new.items())
            self.n_reused += sum(map(len, some)) - sum(map(len, new.values()))
            for key in keys:
                yield from new.get(key) or itertools.starmap(Codes, earlier[places[key]])

    def _load_codec(self, folder: Path) -> Codec | None:
        tune(torch.device("cpu"), "float32")
        if codec := load_codec(folder):
            codec.move_to(self._ranks.device)
            codec.encode(np.zeros(1, np.float32))  # builds it now, for all workers
        return codec

    def _do_share(self, work: _Round) -> list[list[Codes]]:
        if not work.codec_folder.is_dir():
            raise UserError(f"rank {self._ranks.rank} can't see {work.codec_folder.parent}. Use a shared out_dir.")
        share, codec = work.batches[self._ranks.rank :: self._ranks.size], self._codec_in(work.codec_folder)
        is_on_gpu = codec is not None and codec.device.type != "cpu"
        encode = partial(funcy.lmap, partial(self._encode, codec, work.sizes))
        return list(in_workers(encode, share, max(1, min(self._n_workers, len(share))), as_threads=is_on_gpu))

    def _encode(self, codec: Codec | None, sizes: list[int], take: Take) -> Codes:
        try:
            wave = take.read(codec.sample_rate) if codec and not take.clip.is_codes else None
            with self._device_lock:
                codes = codec.encode(wave) if codec and wave is not None else codes_of(take.clip, codec, sizes)
                frames = checked_codes(codes, take.clip, codec, sizes).tolist()
                context = take.context.encode(codec, sizes).context.tolist() if take.context else []
        except UserError as error:
            return Codes([], problem=str(error))
        return Codes(context + frames, len(context))


def _key(coding: object, takes: list[Take]) -> str:
    """Of all that the codes depend on, so that a recording that has changed since is encoded again."""
    files = [file for take in takes for file in (take.clip.path, *(take.context.files if take.context else ()))]
    stats = map(Path.stat, funcy.distinct(files))
    return fingerprint([coding, repr(takes), [(stat.st_size, stat.st_mtime_ns) for stat in stats]])


def in_workers(
    work: Callable[[Any], _T], tasks: Iterable[Any], n_workers: int, as_threads: bool = False
) -> Iterator[_T]:
    """The results, in order. A forked process can't use its parent's GPU, and threads can."""
    pool: Executor
    if as_threads:
        pool = ThreadPoolExecutor(n_workers)
    else:  # fork hands the workers `work`, models included, without pickling it
        pool = ProcessPoolExecutor(n_workers, multiprocessing.get_context("fork"), _start_worker, (work,))
        work = _do_work
    caller = threading.current_thread()
    try:
        pending: deque[Future[_T]] = deque()
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > 3 * n_workers:  # Executor.map would read the whole input first
                yield pending.popleft().result()
        yield from map(Future.result, pending)
    finally:  # if the caller has failed, the garbage collector may get here on the pool's own thread
        pool.shutdown(wait=threading.current_thread() is caller, cancel_futures=True)


@contextmanager
def one_thread() -> Iterator[None]:
    """For torch in the main process: launchers set its number of threads, and sums round by that number."""
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(n_threads)


def cores_of_a_rank(n_ranks_here: int) -> int:
    n_cores = os.cpu_count() or 1
    n_allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else n_cores
    return max(1, min(n_allowed, n_cores // n_ranks_here))


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker that outlived a kill would wait for ever, and keep the folder's lock from the next run."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _do_work(task: Any) -> Any:
    return _work(task)

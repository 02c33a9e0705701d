"""Find this process's place under python, torchrun or srun, and let the ranks talk, and stop together."""

import os
import re
import selectors
import signal
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from types import FrameType
from typing import Any, TextIO, TypeVar

import funcy
import torch
import torch.distributed as dist

from ..errors import UserError

_T = TypeVar("_T")
_STEP_TIMEOUT = timedelta(minutes=30)
_CONTROL_TIMEOUT = timedelta(hours=24)  # ranks wait here while one hashes or copies; a dead one is noticed at once
LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe")
_GRACE_SECONDS = 10  # for a rank to notice by itself, and record how the run ended
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_ECHO_SECONDS = 0.3  # a launcher passes on a Ctrl-C that the terminal has already sent


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    nodes: list[int] = field(default_factory=lambda: [0])  # of each rank
    _control: Callable[[], Any] = lambda: None  # a weak reference, so that destroying the group ends its threads

    @property
    def control(self) -> Any:
        """A gloo group, for all but tensors of the model."""
        return self._control()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def node(self) -> int:
        return self.nodes[self.rank]

    @property
    def n_nodes(self) -> int:
        return max(self.nodes) + 1

    @property
    def on_this_node(self) -> list[int]:
        return [rank for rank, node in enumerate(self.nodes) if node == self.node]

    def say(self, message: str, file: TextIO | None = None) -> None:
        if self.is_main:
            print(message, file=file, flush=True)

    def sum_on_device(self, values: torch.Tensor) -> torch.Tensor:
        """In place. Unlike `gather`, this doesn't wait for a GPU."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def each(self, work: Callable[[], _T], only: bool = True) -> list[_T]:
        """Do `work` on the ranks where `only` holds, and give all their results, or a user's error, to all."""
        outcome: Any = None
        try:
            outcome = work() if only else None
        except (UserError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        if failures := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            raise failures[0]
        return outcomes

    def map(self, work: Callable[[Any], _T], items: Sequence[Any]) -> list[_T]:
        """Share `items` among the ranks, and give every rank all the results, in order."""
        shares = self.each(lambda: [work(item) for item in items[self.rank :: self.size]])
        return [shares[i % self.size][i // self.size] for i in range(len(items))]

    def on_main(self, work: Callable[[], _T]) -> _T:
        return self.each(work, only=self.is_main)[0]

    def on_each_node(self, work: Callable[[], _T]) -> _T:
        leader = self.on_this_node[0]
        return self.each(work, only=self.rank == leader)[leader]


@contextmanager
def join_ranks(
    *, device: str, master_addr: str | None, master_port: int | None, join_timeout_seconds: float
) -> Iterator[Ranks]:
    rank, size, local_rank, node = place()
    if size == 1:
        yield Ranks(pick_device(device, local_rank))
        return
    address = master_addr or os.environ.get("MASTER_ADDR") or _first_slurm_host()
    store = _meet(rank, size, address, master_port, join_timeout_seconds)
    is_srun = "RANK" not in os.environ  # torchrun ends a dead rank's fellows itself
    with end_with_the_others(store, address, rank, size) if is_srun else nullcontext():
        ranks = _form_groups(Ranks(pick_device(device, local_rank, size), rank, size), store, node)
        try:
            yield ranks
            ranks.gather(None)
        except RuntimeError as error:
            if not LOST_PEER.search(str(error)):
                raise
            # A traceback from every bystander would bury the one that matters.
            raise SystemExit(f"rank {rank} of {size} stops, because another rank failed or was killed") from None
        finally:  # a gloo thread that frees its last tensor while Python shuts down aborts the process
            dist.destroy_process_group(ranks.control)
    dist.destroy_process_group()


def _form_groups(ranks: Ranks, store: dist.Store, node: int) -> Ranks:
    dist.Backend.register_backend("serial_gloo", _serial_gloo, devices=["cpu"])
    backend = "nccl" if ranks.device.type == "cuda" else "serial_gloo"
    dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=_STEP_TIMEOUT)
    ranks = replace(ranks, _control=weakref.ref(dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)))
    ranks = replace(ranks, nodes=ranks.gather(node))
    if "OMP_NUM_THREADS" not in os.environ:  # as torchrun does; srun doesn't
        torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // len(ranks.on_this_node))))
    if backend == "nccl" and any(ranks.gather(torch.cuda.device_count() < len(ranks.on_this_node))):
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")  # before NCCL's first use, which would crash on a hidden GPU
        ranks.say(
            "warning: each rank sees only its own GPU, as srun's --gpus-per-task arranges, so NCCL can't use the "
            "direct links between them. Use --gpus-per-node in its place."
        )
    return ranks


def _serial_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """gloo's two workers write one string unlocked, which now and then corrupts the heap when FSDP gathers a weight."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo(dist.HashStore(), 0, 1, timeout).options  # the defaults, with GLOO_SOCKET_IFNAME
    options._threads = 1
    return gloo(store, rank, size, options)


def place() -> tuple[int, int, int, int]:
    """Rank, size, local rank and node. Under srun plus torchrun, torchrun's variables win."""
    if "RANK" in os.environ:
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK")
    elif "SLURM_STEP_ID" in os.environ:  # a batch script has the other variables too, but is one process
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID")
    else:
        return 0, 1, 0, 0
    rank, size, local_rank, node = (int(os.environ.get(name, 0)) for name in names)
    return rank, max(1, size), local_rank, node


def pick_device(name: str, local_rank: int = 0, size: int = 1) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and size == 1, "cpu": True}
    usable = [kind for kind, present in available.items() if present]
    kind, _, index = (usable[0] if name == "auto" else name).partition(":")
    if kind not in usable or (index and (kind != "cuda" or size > 1 or not index.isdigit())):
        raise UserError(f"device={name} can't be used here. Choose auto or {' or '.join(usable)}.")
    if kind != "cuda":
        return torch.device(kind)
    count = torch.cuda.device_count()
    sees_only_its_own = count == 1 and "TORCHELASTIC_RUN_ID" not in os.environ  # as srun may arrange
    number = int(index) if index else 0 if sees_only_its_own else local_rank
    if number >= count:
        raise UserError(f"This process needs GPU {number}, and the node shows {count}. Start one process for each GPU.")
    torch.cuda.set_device(number)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours change with every batch
    return torch.device("cuda", number)


def _meet(rank: int, size: int, address: str, master_port: int | None, timeout: float) -> dist.Store:
    """Wait for every rank. This has its own timeout, much shorter than that of a step."""
    job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    port = master_port or int(os.environ.get("MASTER_PORT", 20_000 + (job * 7 + step) % 10_000))
    # torchrun hosts a store at its own port.
    is_hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and str(port) == os.environ["MASTER_PORT"]
    wait, store = timedelta(seconds=timeout), None
    try:
        shared = dist.TCPStore(address, port, size, rank == 0 and not is_hosted, wait, wait_for_workers=False)
        store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
        store.set(f"joined{rank}", "")
        store.wait([f"joined{other}" for other in range(size)], wait)
    except dist.DistError as error:
        cause = "not every rank came" if store else str(error).splitlines()[0]
        raise UserError(
            f"rank {rank} of {size} timed out or failed while meeting the others at {address}:{port}, with a timeout "
            f"of {timeout:g} s: {cause}. Check that every rank starts and can reach that address, or set "
            "master_addr, master_port or join_timeout_seconds."
        ) from None
    store.set_timeout(_STEP_TIMEOUT)
    return store


def _first_slurm_host() -> str:
    if "SLURM_STEP_NODELIST" not in os.environ:
        raise UserError("RANK is set, but not MASTER_ADDR. Start with torchrun or srun, or give --master_addr.")
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]


@contextmanager
def end_with_the_others(store: dist.Store, address: str, rank: int, size: int) -> Iterator[None]:
    """End this rank soon after one has died. Under a bare srun, it would wait inside NCCL until the timeout.

    Each rank holds an idle connection to rank 0, at `address`. The system closes it, however its process ends.
    """
    has_left = threading.Event()

    def watch(peers: selectors.BaseSelector) -> None:
        peers.select()  # nothing is ever sent, so this returns when one closes
        if not has_left.wait(_GRACE_SECONDS):
            os.write(2, f"rank {rank} of {size} stops, because another rank failed or was killed\n".encode())
            os._exit(1)

    with ExitStack() as cleanup:
        peers = selectors.DefaultSelector()
        for connection in _connections(store, address, rank, size):
            peers.register(cleanup.enter_context(connection), selectors.EVENT_READ)
        cleanup.callback(has_left.set)
        threading.Thread(target=watch, args=(peers,), daemon=True).start()
        yield


def _connections(store: dist.Store, address: str, rank: int, size: int) -> list[socket.socket]:
    if rank:
        return [socket.create_connection((address, int(store.get("watchdog port"))))]
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with socket.create_server(("", 0), family=family, backlog=size, dualstack_ipv6=both) as server:
        store.set("watchdog port", str(server.getsockname()[1]))
        server.settimeout(store.timeout.total_seconds())  # type: ignore[attr-defined]
        return [server.accept()[0] for _ in range(size - 1)]


class Interrupted(SystemExit):
    """Exits with the shell's status for that signal, so that `a && b` and job dependencies don't go on."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


class _Abandoned(BaseException):
    """Not an Exception, which a user's own code might catch."""


class StopSignals:
    """Turns a signal into a request to stop, which all ranks then heed together."""

    def __init__(self) -> None:
        self._received: set[int] = set()
        self._first_ctrl_c = 0.0
        self._may_abandon = False
        self._last_words: Callable[[int], None] | None = None

    @contextmanager
    def caught(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._handle) for number in _STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def unless_stopped(self, work: Callable[[], None]) -> None:
        """A signal breaks off this work, which may never end by itself. It mustn't talk to other ranks."""
        with suppress(_Abandoned):
            try:
                self._may_abandon = True
                if not self._received:
                    work()
            finally:
                self._may_abandon = False

    def exit_at_once(self, last_words: Callable[[int], None] | None) -> None:
        """From now on a signal calls `last_words` and ends the process, as does one that has come already."""
        self._last_words = last_words
        if last_words and self._received:
            self._exit(min(self._received))

    def requests(self) -> dict[str, bool]:
        """For each signal's name, whether this rank has had it."""
        return {number.name: number in self._received for number in _STOP_SIGNALS}

    def stop_if_among(self, requests: Collection[str]) -> None:
        if numbers := [number for number in _STOP_SIGNALS if number.name in requests]:
            raise Interrupted(numbers[0])

    def stop_if_asked(self, ranks: Ranks) -> None:
        """For long work outside a step. Every rank must call this together."""
        own = funcy.compact(self.requests())
        self.stop_if_among(funcy.merge(*ranks.gather(own)))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_repeat = number in self._received
        self._received.add(number)  # first, since another signal may interrupt this handler
        self._exit(number)
        if self._may_abandon:
            self._may_abandon = False
            raise _Abandoned
        if number != signal.SIGINT:  # Slurm can send TERM twice, which must not abort the save
            return
        if not is_repeat:
            self._first_ctrl_c = time.monotonic()
            os.write(2, b"\nFinishing this step and saving. Press Ctrl-C again to quit at once.\n")
        elif "RANK" not in os.environ or time.monotonic() - self._first_ctrl_c > _ECHO_SECONDS:
            os._exit(128 + number)

    def _exit(self, number: int) -> None:
        last_words, self._last_words = self._last_words, None
        if last_words:
            try:
                last_words(number)
            finally:
                os._exit(128 + number)

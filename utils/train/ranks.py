"""Find this process's place under python, torchrun or srun, and let the ranks talk."""

import os
import re
import subprocess
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TextIO, TypeVar

import torch
import torch.distributed as dist

from utils.errors import UserError
from utils.train.watchdog import end_with_the_others

_T = TypeVar("_T")
_STEP_TIMEOUT = timedelta(minutes=30)
_CONTROL_TIMEOUT = timedelta(hours=24)  # ranks wait here while one hashes or copies; a dead one is noticed at once
LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe")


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

    def sum(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self.control)
        return total.tolist()

    def sum_on_device(self, values: torch.Tensor) -> torch.Tensor:
        """In place. Unlike `sum`, this doesn't wait for a GPU."""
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
def join_ranks(device: str, master_addr: str | None, master_port: int | None, timeout: float) -> Iterator[Ranks]:
    rank, size, local_rank, node = place()
    if size == 1:
        yield Ranks(pick_device(device, local_rank))
        return
    address = master_addr or os.environ.get("MASTER_ADDR") or _first_slurm_host()
    store = _meet(rank, size, address, master_port, timeout)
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
    backend = "nccl" if ranks.device.type == "cuda" else "gloo"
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

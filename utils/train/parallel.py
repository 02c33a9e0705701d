"""Put a model on its ranks: plain, DDP or FSDP, with recomputation, compilation and mixed precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ..errors import UserError
from .compiling import compiled
from .ranks import Ranks
from .task import TaskModel, WeightOf


def shard_count(ranks: Ranks, strategy: str, group_size: int | None) -> int:
    """How many ranks share one copy of the model."""
    if group_size and strategy != "hybrid_shard":
        raise UserError("shard_group_size needs --fsdp=True --sharding_strategy=hybrid_shard. Add those, or drop it.")
    if strategy != "hybrid_shard":
        return 1 if strategy == "no_shard" else ranks.size
    sizes = set(ranks.gather(group_size or len(ranks.on_this_node)))
    if len(sizes) > 1 or ranks.size % min(sizes):
        raise UserError(
            f"{ranks.size} ranks can't form equal groups of {max(sizes)}. Set shard_group_size to a divisor."
        )
    return min(sizes)


def unsharded_weights(model: nn.Module, blocks: list[nn.Module]) -> set[nn.Parameter]:
    """The frozen ones outside the blocks. FSDP would hold them whole through each pass, and their shards besides."""
    inside = {weight for block in blocks for weight in block.parameters()}
    return {weight for weight in model.parameters() if not weight.requires_grad} - inside


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_like(value: Tensor, parameter: Tensor) -> Tensor:
    """This rank's part of a whole `value`."""
    if isinstance(parameter, DTensor):
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None).to_local()
    return value


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class ParallelModel:
    def __init__(
        self,
        task_model: TaskModel,
        ranks: Ranks,
        dtype: torch.dtype,
        n_shards: int = 1,
        compile: bool = False,
        *,
        sharding_strategy: str = "full_shard",
        grad_checkpointing: bool = False,
    ) -> None:
        model, blocks, weight_of = task_model.module, task_model.blocks, task_model.weight_of
        self.module, self.ranks, self._dtype = model, ranks, dtype
        self.is_compiled = compile
        for block in task_model.tuned_blocks or blocks:  # replacing `forward` leaves parameter names as they are
            if compile:
                block.forward = compiled(block.forward)
            if grad_checkpointing:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if n_shards == 1:
            for block in blocks:
                block.float()
        else:  # weights that come in 16 bits are widened a block at a time, so that no rank has them whole
            shape, names = (ranks.size // n_shards, n_shards), ("replicate", "shard")
            mesh = init_device_mesh(ranks.device.type, shape, mesh_dim_names=names)
            mesh = mesh["shard"] if n_shards == ranks.size else mesh
            policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            reshards = sharding_strategy != "shard_grad_op"
            for block in blocks:
                fully_shard(block.float(), mesh=mesh, mp_policy=policy, reshard_after_forward=reshards)
            fully_shard(model, mesh=mesh, ignored_params=unsharded_weights(model, blocks))
        if weight_of:
            model.to_empty(device=ranks.device)
        else:
            model.to(ranks.device)
        self.parameters = dict(model.named_parameters())  # under FSDP, the shards
        if weight_of:
            self.load(weight_of)
        model.train()
        self._wrapped = model
        if ranks.size > 1 and n_shards == 1:
            self._wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with torch.autocast(self.ranks.device.type, self._dtype) if self._dtype != torch.float32 else nullcontext():
            return self._wrapped(*arguments, **options)

    @torch.no_grad()
    def load(self, weight_of: WeightOf, with_frozen: bool = True) -> None:
        for name, parameter in self._named(with_frozen):
            local_part(parameter).copy_(shard_like(weight_of(name, parameter.shape), parameter))

    def gradient_sync(self, enabled: bool) -> AbstractContextManager[Any]:
        """Only DDP defers the sync. FSDP would have to keep whole gradients on every rank."""
        if isinstance(self._wrapped, DistributedDataParallel) and not enabled:
            return self._wrapped.no_sync()
        return nullcontext()

    @contextmanager
    def inference(self) -> Iterator[None]:
        self.module.eval()
        with torch.no_grad():
            yield
        if hasattr(self.module, "reshard"):  # with no backward pass, FSDP's root keeps whole weights, which go stale
            self.module.reshard()
        self.module.train()

    def weights_on_main(self, with_frozen: bool = True) -> dict[str, Tensor]:
        """Every rank must call this together. The others get nothing."""
        weights = ((name, whole(parameter.detach())) for name, parameter in self._named(with_frozen))
        return {name: weight.cpu().contiguous() for name, weight in weights if self.ranks.is_main}

    def _named(self, with_frozen: bool) -> list[tuple[str, nn.Parameter]]:
        return [(name, weight) for name, weight in self.parameters.items() if with_frozen or weight.requires_grad]

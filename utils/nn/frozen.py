"""Linear layers for inference. With few rows, a product costs what reading its weights does, so they are packed."""

import platform
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_Product = Callable[[Tensor], Tensor]  # (rows, inputs) -> (rows, outputs)
_HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
_LARGE = 1 << 16  # weights; below this, oneDNN's start on each call costs more than it saves
_USUAL_ROWS = 32  # oneDNN lays weights out for these, and takes any number
_GROUP = 64  # weights that share a scale and an offset in 8 bits
_FEW_ROWS = 16  # for more, it is quicker to widen 8-bit weights first


class FrozenLinear(nn.Module):
    def __init__(
        self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype, pack: bool = True
    ) -> None:
        """The compiler can't take weights that are packed."""
        super().__init__()
        precision = state_dtype(device, dtype, pack)
        weight = weight.detach().to(device, precision, copy=True)
        bias = None if bias is None else bias.detach().to(device, precision, copy=True)
        if dtype == torch.int8:
            self.forward = _in_8_bits(weight, bias)
        elif dtype != precision:
            self.forward = _in_16_bits(weight, bias)
        elif pack and _suits_onednn(weight):
            self.forward = _by_onednn(weight, bias)
        else:
            self.forward = lambda x: F.linear(x, weight, bias)


def state_dtype(device: torch.device, dtype: torch.dtype, pack: bool = True) -> torch.dtype:
    """Of what is multiplied with weights of `dtype`. On a CPU, torch's own float16 products are far too slow."""
    has_fbgemm = device.type == "cpu" and torch.backends.quantized.engine == "x86"
    return torch.float32 if dtype == torch.int8 or (dtype == torch.float16 and has_fbgemm and pack) else dtype


def _suits_onednn(weight: Tensor) -> bool:
    if not (_HAS_ONEDNN and weight.is_cpu and weight.numel() >= _LARGE):
        return False
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16)


def _by_onednn(weight: Tensor, bias: Tensor | None) -> _Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x.to(packed.dtype), packed, bias, "none", [], "")


def _in_16_bits(weight: Tensor, bias: Tensor | None) -> _Product:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16.default(x.float(), packed)


def _in_8_bits(weight: Tensor, bias: Tensor | None) -> _Product:
    """A group of outputs is a sum of short rows of weights, each times one input: a weighted bag of embeddings.

    That is the one quick kernel that torch has for 8-bit weights and float32 inputs.
    """
    n_outputs, n_inputs = weight.shape
    groups = F.pad(weight, (0, 0, 0, -n_outputs % _GROUP)).view(-1, _GROUP, n_inputs)
    table = torch.ops.quantized.embedding_bag_byte_prepack(groups.mT.reshape(-1, _GROUP))  # (groups x inputs, bytes)
    n_groups, sum_bags = len(groups), torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
    members, starts = _bags(n_groups, n_inputs)

    def of_row(row: Tensor) -> Tensor:
        return sum_bags(table, members, starts, per_sample_weights=row.expand(n_groups, -1).flatten()).view(1, -1)

    def product(x: Tensor) -> Tensor:
        if x.shape[0] == 1:
            outputs = of_row(x)
        elif 0 < len(x) <= _FEW_ROWS:
            outputs = torch.cat([of_row(row) for row in x])
        else:
            widened = torch.ops.quantized.embedding_bag_byte_unpack(table).view(n_groups, n_inputs, _GROUP)
            outputs = torch.bmm(x.expand(n_groups, -1, -1), widened).transpose(0, 1).flatten(1)
        return outputs[:, :n_outputs] if bias is None else outputs[:, :n_outputs] + bias

    return product


@cache
def _bags(n_bags: int, size: int) -> tuple[Tensor, Tensor]:
    members = torch.arange(n_bags * size, dtype=torch.int32)
    return members, members[::size].clone()

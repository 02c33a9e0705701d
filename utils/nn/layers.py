"""Where precision matters: RMSNorm in float32, a linear layer for inference, and weights rounded to 16 bits."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
_LARGE = 1 << 16  # weights; below this, oneDNN's start on each call costs more than it saves
_USUAL_ROWS = 32  # oneDNN lays weights out for these, and takes any number


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return _OnCPU.apply(x.float(), self.weight.float(), self.eps).type_as(x)
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps).type_as(x)


class _OnCPU(torch.autograd.Function):
    """torch has no fused kernel there. Autograd's backward pass takes three times as long, and keeps twice as much."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = x.square().mean(dim=-1, keepdim=True).add_(eps).rsqrt_()
        normed = x * scale
        ctx.save_for_backward(normed, scale, weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, scale, weight = ctx.saved_tensors
        products = d_output * normed
        along_x = (products @ weight)[..., None] / len(weight)  # the part of the gradient that the norm takes out
        d_x = (d_output * weight).addcmul_(normed, along_x, value=-1).mul_(scale)
        return d_x, products.flatten(0, -2).sum(dim=0), None


class FrozenLinear(nn.Module):
    """Its weights are cast once, and on a CPU packed: with few rows, rearranging them is most of a product."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype, pack: bool = True
    ) -> None:
        """The compiler can't take weights that are packed."""
        super().__init__()
        self._weight = weight.detach().to(device, dtype, copy=True)
        self._bias = None if bias is None else bias.detach().to(device, dtype, copy=True)
        self._is_widened = pack and widens_weights(device, dtype)
        if self._is_widened:
            bias = None if self._bias is None else self._bias.float()
            self._weight = torch.ops.quantized.linear_prepack_fp16(self._weight.float(), bias)
        elif pack and _can_pack(self._weight):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _USUAL_ROWS)

    def forward(self, x: Tensor) -> Tensor:
        if self._is_widened:
            return torch.ops.quantized.linear_dynamic_fp16.default(x.float(), self._weight)
        if self._weight.is_mkldnn:
            x = x.to(self._weight.dtype)
            return torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "none", [], "")
        return F.linear(x, self._weight, self._bias)


def widens_weights(device: torch.device, dtype: torch.dtype) -> bool:
    """On x86, FBGEMM reads float16 weights and multiplies in float32. torch's own float16 products are far slower."""
    return device.type == "cpu" and dtype == torch.float16 and torch.backends.quantized.engine == "x86"


def _can_pack(weight: Tensor) -> bool:
    if not (_HAS_ONEDNN and weight.is_cpu and weight.numel() >= _LARGE):
        return False
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16)


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """To one of the two nearest values of `dtype`, at random, so that the mean is the weight. Always the same one.

    Tuning moves most weights by less than a step of bfloat16, and rounding to the nearest would move them back.
    """
    nearest = weight.to(dtype)
    if torch.finfo(dtype).bits >= torch.finfo(weight.dtype).bits:
        return nearest
    error = weight - nearest.float()
    beyond = torch.nextafter(nearest, (error.sign() * torch.finfo(dtype).max).to(dtype))
    step = (beyond.float() - nearest.float()).abs()
    generator = torch.Generator().manual_seed(int(weight.flatten()[:64].view(torch.int32).sum()) % 2**31)
    return torch.where(torch.rand(weight.shape, generator=generator) * step < error.abs(), beyond, nearest)

"""Where precision matters: RMSNorm in float32, and weights rounded to 16 bits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_compiling():
            return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps).type_as(x)
        if torch.is_grad_enabled():
            return _OnCPU.apply(x.float(), self.weight.float(), self.eps).type_as(x)
        return (x * _inverse_rms(x.float(), self.eps)).mul_(self.weight).type_as(x)


def _inverse_rms(x: Tensor, eps: Any) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norms, eps).addcmul_(norms, norms, value=1 / x.shape[-1]).rsqrt_()


class _OnCPU(torch.autograd.Function):
    """torch has no fused kernel there. Autograd's backward pass takes three times as long, and keeps twice as much."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _inverse_rms(x, eps)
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

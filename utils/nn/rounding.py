"""Weights in 16 bits that still carry a small update."""

import torch
from torch import Tensor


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

"""Divide a step's summed gradients once, clip them, and hand them to any of torch's optimizers."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import funcy
import torch
from torch import Tensor, nn

from .parallel import local_part, shard_like, whole

MakeOptimizer = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]  # from parameter groups
_MOMENTUM = 0.95
_ROUNDS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # steep at 0, so that few rounds bring singular values near 1
_ADAMW_RMS = 0.2  # of its usual update. Matching it lets both share learning_rate (Liu et al. 2025)
_VALUES_AT_ONCE = 1 << 22


def adamw(beta1: float, beta2: float) -> MakeOptimizer:
    return lambda groups: torch.optim.AdamW(groups, betas=(beta1, beta2), fused=True)


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        make: MakeOptimizer,
        weight_decay: float,
        grad_clip: float,
        parts: Collection[str] = (),
    ) -> None:
        """`parts` names the model's children that have a learning rate of their own."""
        self._parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self._grad_clip = grad_clip
        groups: dict[tuple[str | None, bool], dict[str, Any]] = {}
        for name, parameter in self._parameters.items():
            child = name.partition(".")[0]
            part, is_matrix = child if child in parts else None, parameter.dim() > 1
            settings = {"part": part, "lr": 0.0, "weight_decay": weight_decay if is_matrix else 0.0}
            groups.setdefault((part, is_matrix), {"params": [], **settings})["params"].append(parameter)
        self._optimizer = make(list(groups.values()))
        # A step that changes nothing makes the state: its memory is then claimed early, and it can be loaded into.
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)
            self._optimizer.step()
            parameter.grad = None
            for tensor in self._optimizer.state[parameter].values():
                tensor.zero_()

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors, by parameter name."""
        return {name: self._optimizer.state[parameter] for name, parameter in self._parameters.items()}

    def gradient_norm(self, names: Collection[str] = ()) -> Tensor:
        """Of all the gradients as they are, or of those in `names`. It stays on the device."""
        return whole(nn.utils.get_total_norm(self._gradients(names or self._parameters)))

    def norms_by_layer(self) -> dict[str, Tensor]:
        layers = funcy.group_by(lambda name: re.match(r".*?\.\d+|[^.]+", name)[0], self._parameters)  # type: ignore[index]
        return {layer: self.gradient_norm(names) for layer, names in layers.items()}

    def step(self, scale: float, norm: float, learning_rate: float, part_rates: Mapping[str, float] = {}) -> None:
        """Apply `scale` times the gradients, which then have this `norm`. If it isn't finite, nothing changes."""
        if math.isfinite(norm):
            if self._grad_clip:
                scale *= min(1.0, self._grad_clip / (norm + 1e-6))
            torch._foreach_mul_(self._gradients(self._parameters), scale)
            for group in self._optimizer.param_groups:
                group["lr"] = part_rates.get(group["part"], learning_rate)
            self._optimizer.step()
        self.zero_grad()

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def _gradients(self, names: Collection[str]) -> list[Tensor]:
        return [grad for name in names if (grad := self._parameters[name].grad) is not None]


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for the matrices of the blocks, beside AdamW for all else.

    torch.optim.Muon gives the same update, but always in bfloat16, whose rounding makes a run depend on its layout of
    ranks, and which is very slow on most CPUs. Nor does it gather a matrix that FSDP has sharded.
    """

    def __init__(
        self, groups: list[dict[str, Any]], matrices: Collection[Tensor], betas: tuple[float, float], dtype: torch.dtype
    ) -> None:
        super().__init__(groups, betas=betas, fused=True)
        self._matrices = set(matrices)
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            ours = [weight for weight in group["params"] if weight in self._matrices and weight.grad is not None]
            for shape, alike in funcy.group_by(lambda weight: weight.shape, ours).items():
                for weights in funcy.chunks(max(1, _VALUES_AT_ONCE // shape.numel()), alike):
                    self._update(weights, group["lr"], group["weight_decay"])
        super().step()

    def _update(self, weights: list[Tensor], learning_rate: float, weight_decay: float) -> None:
        directions = torch.stack([whole(self._with_momentum(weight)).to(self._dtype) for weight in weights])
        rate = learning_rate * _ADAMW_RMS * math.sqrt(max(weights[0].shape))
        for weight, update in zip(weights, _orthogonalised(directions), strict=True):
            local_part(weight).mul_(1 - learning_rate * weight_decay).sub_(shard_like(update, weight), alpha=rate)
            weight.grad = None  # so that AdamW passes it by

    def _with_momentum(self, weight: Tensor) -> Tensor:
        """Nesterov's."""
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """(n, rows, columns), by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x

"""AdamW on gradients that were summed over a step, and are divided here, once."""

import re
from collections.abc import Collection, Mapping

import funcy
import torch
from torch import Tensor, nn

from utils.train.parallel import whole


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        betas: tuple[float, float],
        weight_decay: float,
        grad_clip: float,
        parts: Collection[str] = (),
    ) -> None:
        """`parts` names the model's children that have a learning rate of their own."""
        self._parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self._grad_clip = grad_clip
        members = funcy.group_values(
            ((name.split(".")[0] if name.split(".")[0] in parts else None, parameter.dim() > 1), parameter)
            for name, parameter in self._parameters.items()
        )
        groups = [
            {"params": group, "part": part, "weight_decay": weight_decay * is_matrix}
            for (part, is_matrix), group in members.items()
        ]
        self._adamw = torch.optim.AdamW(groups, lr=0.0, betas=betas, fused=True)
        # A step that changes nothing makes the state: its memory is then claimed early, and it can be loaded into.
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)
            self._adamw.step()
            self._adamw.state[parameter]["step"].zero_()
            parameter.grad = None

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors, by parameter name."""
        return {name: self._adamw.state[parameter] for name, parameter in self._parameters.items()}

    def norms_by_layer(self, scale: Tensor) -> dict[str, Tensor]:
        layers = funcy.group_by(lambda name: re.match(r".*?\.\d+|[^.]+", name)[0], self._parameters)  # type: ignore[index]
        return {layer: self._norm(names) * scale for layer, names in layers.items()}

    def step(self, scale: Tensor, learning_rate: float, part_rates: Mapping[str, float] = {}) -> Tensor:
        """Scale and clip the gradients, and apply them if they are finite. Return their norm before clipping.

        The fused kernel scales and skips as it would for a GradScaler: one pass, and no wait for the device.
        """
        norm = self._norm(list(self._parameters)) * scale
        if self._grad_clip:
            scale = scale * (self._grad_clip / (norm + 1e-6)).clamp(max=1)
        if norm.device.type != "mps":  # whose kernel may ignore these two
            vars(self._adamw).update(grad_scale=(1 / scale).float(), found_inf=(~norm.isfinite()).float())
        elif norm.isfinite():
            torch._foreach_mul_(self._gradients(list(self._parameters)), scale)
        else:
            return norm
        for group in self._adamw.param_groups:
            group["lr"] = part_rates.get(group["part"], learning_rate)
        self._adamw.step()
        return norm

    def zero_grad(self) -> None:
        self._adamw.zero_grad()

    def _gradients(self, names: list[str]) -> list[Tensor]:
        return [grad for name in names if (grad := self._parameters[name].grad) is not None]

    def _norm(self, names: list[str]) -> Tensor:
        return whole(nn.utils.get_total_norm(self._gradients(names)))

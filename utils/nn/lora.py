"""LoRA through peft, and adapters stored as peft stores them for the same model in transformers."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError, require
from ..files import read_json
from ..model_files import ADAPTER_CONFIG

FOR_CSM = {"task_type": None, "exclude_modules": r"codec_model\..*"}  # Mimi's layers have the same names
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_MUST_BE_OFF = (
    *("use_dora", "use_rslora", "use_qalora", "lora_bias", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *("layers_to_transform", "layer_replication", "exclude_modules", "target_parameters", "trainable_token_indices"),
    *("fan_in_fan_out", "alora_invocation_tokens", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
)


@dataclass(frozen=True)
class Adapter:
    r: int
    alpha: float
    targets: tuple[str, ...]

    @classmethod
    def read(cls, folder: Path, modules: Iterable[str]) -> "Adapter":
        """`modules` are the base model's matrices, by their names in transformers."""
        path = folder / ADAPTER_CONFIG
        stored = read_json(path)
        targets = {name.rpartition(".")[2] for name in modules if _is_target(name, stored.get("target_modules") or [])}
        plain = {
            "peft_type": stored.get("peft_type") == "LORA",
            "bias": stored.get("bias", "none") == "none",
            "init_lora_weights": stored.get("init_lora_weights", True) in (True, False, "gaussian"),
            "target_modules": targets and targets <= set(_PROJECTIONS),
        } | {name: not stored.get(name) or stored[name] == FOR_CSM.get(name) for name in _MUST_BE_OFF}
        if name := next((name for name, is_plain in plain.items() if not is_plain), None):
            raise UserError(
                f"{path} has {name}={stored.get(name)!r}, which nanopref doesn't implement. Merge it in peft."
            )
        return cls(stored["r"], float(stored["lora_alpha"]), tuple(sorted(targets)))

    def settings(self, base_model: str | None) -> dict[str, Any]:
        """The content of an adapter_config.json."""
        lora = {"r": self.r, "lora_alpha": self.alpha, "target_modules": list(self.targets)}
        return {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_model, **lora}

    def inject(self, model: nn.Module, dropout: float) -> None:
        """Add the adapter's layers to a model on the meta device, and freeze the rest."""
        peft = require("peft", "LoRA")
        settings = peft.LoraConfig(
            r=self.r, lora_alpha=self.alpha, lora_dropout=dropout, target_modules=list(self.targets)
        )
        with torch.device("meta"):
            peft.inject_adapter_in_model(settings, model)

    def shapes(self, base: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Of its own weights, on a model whose weights have these."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, shape in base.items():
            layer = name.removesuffix(".weight")
            if layer.rpartition(".")[2] in self.targets:
                shapes |= {f"{layer}.lora_A.weight": (self.r, shape[1]), f"{layer}.lora_B.weight": (shape[0], self.r)}
        return shapes

    def merge(self, read: Callable[[str], Tensor], name: str) -> Tensor:
        """The matrix of this name, with its adapter added. `read` gives any weight by its name."""
        a, b = (read(name.replace(".weight", f".lora_{half}.weight")) for half in "AB")
        return read(name).float() + self.alpha / self.r * (b.float() @ a.float())


def _is_target(module: str, stated: str | list[str]) -> bool:
    """As peft reads target_modules: a regular expression, or a list of the ends of names."""
    if stated == "all-linear":
        return module.endswith(_PROJECTIONS)
    if isinstance(stated, str):
        return re.fullmatch(stated, module) is not None
    return any(f".{module}".endswith(f".{end}") for end in stated)


def settle_adapter(
    stored: Adapter | None,
    *,
    lora_r: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: list[str] | None = None,
) -> Adapter | None:
    """The adapter that a run trains. By default it continues the preloaded model's."""
    r, alpha, targets = lora_r, lora_alpha, lora_targets
    if unknown := sorted(set(targets or ()) - set(_PROJECTIONS)):
        raise UserError(f"lora_targets has {', '.join(unknown)}. Choose from {', '.join(_PROJECTIONS)}.")
    if r == 0 or (r is None and stored is None):
        if alpha or targets:
            raise UserError(
                "lora_alpha and lora_targets have no effect without an adapter. Add --lora_r=8, or drop them."
            )
        return None
    base = stored or Adapter(r or 0, 2.0 * (r or 0), tuple(sorted(_PROJECTIONS)))
    wanted = Adapter(r or base.r, alpha or base.alpha, tuple(sorted(set(targets))) if targets else base.targets)
    if stored and wanted != stored:
        raise UserError(
            f"The preloaded model has an adapter with lora_r={stored.r}, lora_alpha={stored.alpha:g} and lora_targets="
            f"{','.join(stored.targets)}. Leave those settings out to continue it, or merge it first with export.py."
        )
    return wanted


def stored_name(name: str) -> str:
    """A live parameter's name without what peft put into it."""
    return name.replace(".base_layer.", ".").replace(".default.", ".")


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name

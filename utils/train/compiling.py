"""Whether to compile, and how."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config

from ..errors import UserError
from .ranks import Ranks


def compiled(forward: Callable[..., Any], backend: Any = "inductor") -> Callable[..., Any]:
    """For any length. Blocks share their code, and so their graph."""
    torch._dynamo.config.recompile_limit = 64  # past this many graphs, dynamo would run the code uncompiled
    torch._dynamo.config.optimize_ddp = False  # it would cut each block into several graphs
    torch._dynamo.config.specialize_float = True  # or it would trace each graph twice, to find that they are constants
    shape_config.use_duck_shape = False  # or sizes that are equal in the first batch would have to stay so
    return torch.compile(forward, dynamic=True, backend=backend)


def compiles(setting: bool | str, ranks: Ranks) -> bool:
    """What the setting `compile` comes to here."""
    if setting is False:
        return False
    if setting == "auto" and ranks.device.type != "cuda":
        ranks.say(f"note: compile=auto compiles only on CUDA, so on this {ranks.device.type} the model runs uncompiled")
        return False
    problem = next(filter(None, ranks.gather(_compiler_problem(ranks.device))), None)
    if problem and setting is True:
        raise UserError(f"compile=True, but the compiler doesn't work ({problem}). Install it, or set compile=False.")
    if problem:
        ranks.say(f"warning: the compiler doesn't work ({problem}), so the model runs uncompiled, and slower")
    return not problem


def _compiler_problem(device: torch.device) -> str | None:
    """Why nothing can be compiled for this device, if that is so."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(2, device=device))
    except RuntimeError as error:  # no Triton, no C compiler, or too old a GPU
        return str(error).strip().splitlines()[0]
    return None

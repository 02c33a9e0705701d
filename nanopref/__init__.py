"""What programs may import. The scripts are run, not imported."""

from typing import Any

__all__ = ["Decider"]


def __getattr__(name: str) -> Any:
    if name != "Decider":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from utils.decision.decider import Decider  # imports torch

    return Decider

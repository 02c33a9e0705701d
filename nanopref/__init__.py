"""What programs may import. The scripts are run by `nanopref SCRIPT`."""

import importlib
from pathlib import Path
from typing import Any

_PUBLIC = {"load": "utils.gpt.generator", "Decider": "utils.decision.decider", "UserError": "utils.errors"}
__all__ = list(_PUBLIC)

# The wheel has the scripts inside this package, and a clone has them beside it. Either way, `utils` is loaded as
# `nanopref.utils`, so a program may have one of its own.
_PACKAGE = Path(__file__).resolve().parent
_HOME = _PACKAGE if (_PACKAGE / "configurator.py").exists() else _PACKAGE.parent
__path__ = [str(_PACKAGE), str(_HOME)]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"nanopref.{_PUBLIC[name]}"), name)

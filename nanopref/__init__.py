"""What programs may import. The scripts are run by `nanopref SCRIPT`."""

import importlib
import sys
from functools import cache
from pathlib import Path
from typing import Any

__all__ = ["Decider", "UserError"]

# The wheel has the scripts inside this package, and a clone has them beside it.
_PACKAGE = Path(__file__).resolve().parent
_HOME = _PACKAGE if (_PACKAGE / "configurator.py").exists() else _PACKAGE.parent
_TOP_LEVEL = ("utils", "configurator")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_decider_module(), name)


@cache
def _decider_module() -> Any:
    """Our modules call each other `utils`, as the program's own may too. So they are imported aside, and kept there."""
    if getattr(sys.modules.get("utils"), "__file__", None) == str(_HOME / "utils" / "__init__.py"):
        return importlib.import_module("utils.decision.decider")
    theirs = _take_modules()
    sys.path.insert(0, str(_HOME))
    try:
        return importlib.import_module("utils.decision.decider")
    finally:
        sys.path.remove(str(_HOME))
        _take_modules()
        sys.modules.update(theirs)


def _take_modules() -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _TOP_LEVEL}

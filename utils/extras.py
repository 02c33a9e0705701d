"""Packages that only some jobs need."""

import importlib
from typing import Any

from utils.errors import UserError


def require(package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        name = package.partition(".")[0].replace("PIL", "pillow")
        raise UserError(f"{purpose} needs the {name} package ({error}). Run: pip install {name}") from None

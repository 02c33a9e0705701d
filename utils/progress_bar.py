"""Progress that stays out of the way: nothing for quick work, and few lines in a log file."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(items: Iterable[Any] | None, label: str, unit: str, **options: Any) -> tqdm:
    seconds = 0.5 if sys.stderr.isatty() else 10
    return tqdm(items, label, unit=f" {unit}", leave=False, delay=seconds, mininterval=seconds, **options)

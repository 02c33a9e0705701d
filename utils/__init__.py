"""The machinery under the scripts. It is internal: see docs/code.md."""

import os
import sys

# OpenMP's idle threads spin for milliseconds, and beside other busy programs they take the cores from those with work.
# It reads these when torch is imported, so every script imports `configurator`, and with it this file, first.
if __name__ == "utils" and "OMP_WAIT_POLICY" not in os.environ:  # not inside someone else's program
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # Linux
    os.environ.setdefault("KMP_BLOCKTIME", "0")  # macOS

if __name__ == "utils":  # Ctrl-C is no fault, so it prints no traceback, even during a slow import
    sys.excepthook = lambda kind, *rest: None if kind is KeyboardInterrupt else sys.__excepthook__(kind, *rest)

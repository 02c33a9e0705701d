"""The GPT family: it opens a model, its layout and its data from settings, and samples, stores and converts it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __name__ == "utils.gpt":
    from model import GPT, GPTConfig
else:  # in a program that imports nanopref, and may have a `model` of its own
    from ...model import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig"]

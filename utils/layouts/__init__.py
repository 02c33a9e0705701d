"""A row <-> positions, one file for each way. Nothing outside this package asks which one it has.

Text is in text.py, and ordinary audio in delay.py. aligned.py and csm.py build on the second, and
flattened.py on the first.
"""

import funcy

from ..data.batch import RowShape
from ..data.folder import Data
from ..data.processor import Processor
from ..data.samples import Sample
from .aligned import Aligned
from .csm import Csm
from .delay import Delay
from .flattened import Flattened
from .layout import Layout, Prompt
from .text import Text

# The first that is for a model, or for some data, is its layout.
LAYOUTS: tuple[type[Layout], ...] = (Flattened, Text, Csm, Aligned, Delay)


def layout_of(shape: RowShape, processor: Processor) -> Layout:
    return next(kind for kind in LAYOUTS if kind.is_for(shape, processor))(shape, processor)


def layout_of_data(streams: dict[str, int], processor: Processor) -> Layout:
    """For writing and reading stored rows, which no model's lengths bound."""
    return layout_of(RowShape(**streams, block_size=0), processor)  # type: ignore[arg-type]


def prompts_of_data(data: Data, limit: int | None = None, split: str | None = None) -> list[Prompt]:
    """The distinct prompts of a split. By default it is validation, or if that is empty, training."""
    layout = layout_of_data(data.streams, data.processor)
    split = split or ("val" if data.splits["val"] else "train")
    places = range(len(data.splits[split]))[: limit and 100 * limit]
    rows = funcy.distinct((layout.stored_prompt(data, split, i) for i in places), key=str)
    return [
        Prompt(f"{data.path}, the prompt {row['text']!r:.40}", row["text"], funcy.omit(row, ["text"]), chat=False)
        for row in funcy.take(limit, rows)
    ]


def sample_of_row(data: Data, split: str, place: int) -> Sample:
    """A prepared row, decoded to text or codes."""
    layout, row = layout_of_data(data.streams, data.processor), data.splits[split][place]
    prompt = layout.stored_prompt(data, split, place)["text"]
    return {"id": f"row {row.number}", "prompt": prompt, **layout.stored_reply(row)}

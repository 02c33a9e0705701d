"""The part of the input that a tokenizer or a codec is fitted to."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import funcy
import numpy as np

from utils.audio.recordings import Clip
from utils.data.chat import Conversation
from utils.data.omissions import THOUGHT_END, THOUGHT_START
from utils.data.template import THOUGHT
from utils.data.tokenizer import fit_tokenizer
from utils.errors import UserError
from utils.prepare.records import Document
from utils.prepare.report import Report
from utils.prepare.survey import Survey
from utils.prepare.takes import Cutter, Take
from utils.prepare.text_file import pieces_of_document
from utils.progress_bar import progress_bar

SAMPLE_SECONDS = 30.0  # windows in which long recordings are fitted to, and played back
_MAX_CODEC_CLIPS = 20_000
_MAX_BPE_CHARACTERS = 100_000_000
_READ_TOGETHER = 32


def texts_to_fit(survey: Survey, kind: str, encoding: str | None, chat_template: str | None) -> Iterator[str]:
    """For `char` and `phonemes`, all text, since each needs an id. For `bpe`, an even sample of the training text."""

    stand_in = fit_tokenizer("bytes", [], 0)
    template = (stand_in.with_template(chat_template) if chat_template else stand_in).template

    def written(turns: Conversation, prompt: Any) -> Iterator[str]:
        with suppress(UserError):  # it is refused when it is encoded
            yield template.render(prompt + turns if chat_template else turns, add_generation_prompt=True)
        yield from (f"{THOUGHT_START}\n{turn[THOUGHT]}{THOUGHT_END}" for turn in turns if THOUGHT in turn)

    def texts(split: str) -> Iterator[str]:
        for record in survey.records(split):
            for part in (record.prompt, *record.sides):
                if isinstance(part, Document):
                    yield from pieces_of_document(part, encoding)
                elif isinstance(part, str):
                    yield part
                elif isinstance(part, list):
                    yield from written(part, record.prompt if part is not record.prompt else [])

    if kind in ("char", "phonemes"):
        return itertools.chain(*map(texts, ("train", "val", "test")))
    rng = np.random.default_rng(0)
    share = _MAX_BPE_CHARACTERS / max(1, survey.n_characters)
    return (text for text in texts("train") if rng.random() < share)


def clips_to_fit(survey: Survey, cutter: Cutter, report: Report, sample_rate: int) -> Iterator[tuple[np.ndarray, str]]:
    """Training recordings in random order, each with its prompt. A part of a long one has none."""
    rng = np.random.default_rng(cutter.seed)
    share = _MAX_CODEC_CLIPS / survey.count("train")
    takes = [
        (Take(window, change), str(record.prompt) if window == side else "")
        for number, record in enumerate(survey.records("train"))
        if rng.random() < share
        for side in record.sides
        if isinstance(side, Clip)
        for window in side.windows(SAMPLE_SECONDS)
        for change in cutter.changes("train", number)
    ]
    n_read = 0
    for some in funcy.chunks(
        _READ_TOGETHER, iter(progress_bar(rng.permutation(len(takes)), "fitting the codec", "clips"))
    ):
        waves = {}
        for i in sorted(some):  # an archive is quick to read only forwards
            try:
                waves[i] = takes[i][0].read(sample_rate)
            except UserError:
                if not report.skips_bad_rows:  # otherwise it is listed when it is encoded
                    raise
        n_read += len(waves)
        yield from ((waves[i], takes[i][1]) for i in some if i in waves)
    if not n_read:
        raise UserError("No training recording can be decoded. Check the files.")

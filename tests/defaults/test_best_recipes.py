"""With no flag, transcribed speech gets the recipe that learns it best, and other recordings don't."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.data.reading import prepare_rows, rows_of
from tests.helpers import run, tone

SMALL = {"coarse_n_codebooks": 1, "codebook_size": 8}


def clips(text_of):
    """`text_of` gets each clip's seconds."""
    lengths = np.linspace(1, 3, 20)
    return [{"file_name": tone(Path(f"{i}.wav"), 90 + i, s), "text": text_of(s)} for i, s in enumerate(lengths)]


def test_english_sentences_are_read_as_phonemes_and_aligned(tmp_path):
    data = prepare_rows(tmp_path, clips(lambda seconds: "the dog " * int(2 * seconds)), **SMALL)
    assert data.processor.tokenizer.decode(rows_of(data)[0].prompt).startswith("ð")
    assert all(row.frames[:, 0].sum() == len(row.prompt) + 1 for row in rows_of(data))
    for name, flags, expected in (("usual", {}, (False, 3)), ("own", {"hears_itself": True}, (True, 3))):
        run("train_pretrain.py", data_dir=data.path, out_dir=name, n_layer=1, max_iters=1, **flags)
        model = json.loads(Path(name, "model/config.json").read_text())
        assert (model["hears_itself"], model["semantic_shift_factor"]) == expected


def test_sentences_of_another_language_keep_their_letters_until_it_is_named(tmp_path):
    rows = clips(lambda seconds: "der Hund " * int(2 * seconds))
    for name, flags, is_spelt in (("letters", {}, True), ("sounds", {"language": "de"}, False)):
        processor = prepare_rows(tmp_path, rows, name, **SMALL, **flags).processor
        assert processor.tokenizer.gives_text_back == is_spelt and processor.codec.is_aligned


@pytest.mark.parametrize("text_of", [lambda _: "the end of the day", lambda seconds: "the song " * int(5 - seconds)])
def test_captions_are_neither(tmp_path, text_of):
    processor = prepare_rows(tmp_path, clips(text_of), **SMALL).processor
    assert processor.tokenizer.gives_text_back and not processor.codec.is_aligned

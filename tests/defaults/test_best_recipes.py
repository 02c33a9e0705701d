"""With no flag, transcribed speech gets the recipe that learns it best, and other recordings don't."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.data.reading import prepare_rows, rows_of
from tests.helpers import refused, run, tone
from utils.data.folder import hash_shards

SMALL = {"coarse_n_codebooks": 1, "codebook_size": 8}


def clips(text_of, shortest=1):
    """`text_of` gets each clip's seconds."""
    lengths = np.linspace(shortest, shortest + 2, 20)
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


def test_letters_of_more_bytes_than_there_are_frames_are_not_aligned(tmp_path):
    data = prepare_rows(tmp_path, clips(lambda seconds: "собака " * int(3 * seconds)), **SMALL)
    assert len(rows_of(data)) == 20 and not data.processor.codec.is_aligned


def test_clips_too_long_to_fit_an_aligner_to_are_not_aligned(tmp_path):
    data = prepare_rows(tmp_path, clips(lambda seconds: "the dog " * int(seconds), shortest=31), **SMALL)
    assert len(rows_of(data)) == 20 and not data.processor.codec.is_aligned


def test_a_new_default_does_not_replace_the_data_that_a_model_was_trained_on(tmp_path):
    rows = clips(lambda seconds: "the dog " * int(2 * seconds))
    earlier = prepare_rows(tmp_path, rows, tokenizer="bytes", align=False, **SMALL)
    again = {"input": "out.jsonl", "out_dir": "out", "val_fraction": 0}
    assert "--like=out" in refused("prepare_memmap.py", **again, **SMALL)
    run("prepare_memmap.py", **again, like="out")
    assert hash_shards(earlier.path) == earlier.fingerprint

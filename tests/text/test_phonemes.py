# ruff: noqa: RUF001
import subprocess

import pytest

from tests.helpers import TINY, read_jsonl, refused, run, tone, write_jsonl
from utils.errors import UserError
from utils.text.phonemes import PhonemeTokenizer, in_parts
from utils.text.tokenizer_files import load_tokenizer


def spelt(text, language="en-us"):
    tokenizer = PhonemeTokenizer.fit([text], language)
    return tokenizer.decode(tokenizer.encode_start(text))


@pytest.mark.parametrize(("text", "language"), [("the quick brown fox", "en-us"), ("schöne Bäume", "de")])
def test_the_phonemes_are_those_that_espeak_prints(text, language):
    printed = subprocess.run(["espeak-ng", "-q", "--ipa", "-v", language, text], capture_output=True, text=True).stdout
    assert spelt(text, language).replace(" ", "") == "".join(printed.split())


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("21 cats", "twenty one cats"),
        ("3.5 or 1,000", "three point five or one thousand"),
        ("Mr. Smith", "mister Smith"),
        ("“Well,” he said — no…", "Well, he said, no,"),
        ("one\ntwo  ", "one two"),
        ("Really?!", "Really?"),
    ],
)
def test_numbers_and_marks_are_said_as_a_reader_would(typed, said):
    assert spelt(typed).replace("ˈ", "") == spelt(said).replace("ˈ", "")


def test_a_sound_that_the_recordings_lack_is_replaced_by_its_nearest_or_refused_by_name():
    tokenizer = PhonemeTokenizer.fit(["two ships"], "en-us")
    assert tokenizer.decode(tokenizer.encode_start("chip")) == "t ʃ ˈɪ p"
    with pytest.raises(UserError, match="/m/"):
        tokenizer.encode_start("mit")


def test_the_language_goes_with_the_model_and_a_data_folder_gives_its_texts_back(tmp_path):
    rows = [{"file_name": tone(tmp_path / f"{i}.wav", 200 + i, 0.3), "text": f"Zug {i}"} for i in range(12)]
    settings = {"input": write_jsonl(tmp_path / "clips.jsonl", rows), "tokenizer": "phonemes", "codebook_size": 8}
    run("prepare_memmap.py", **settings, language="de", out_dir="data", val_fraction=0)
    run("train_pretrain.py", data_dir="data", out_dir="run", max_iters=1, **TINY)
    tokenizer = load_tokenizer(tmp_path / "run" / "model")
    assert tokenizer.decode(tokenizer.encode_start("Zug")) == "ts ˈuː k"
    run("sample.py", checkpoint="run", prompts="data", max_new_tokens=2, out_dir="samples")
    assert [row["prompt"] for row in read_jsonl("samples/samples.jsonl")] == [row["text"] for row in rows]
    assert "no language xx" in refused("prepare_memmap.py", **settings, language="xx", out_dir="other")
    assert "language would have no effect" in refused("prepare_memmap.py", input=settings["input"], language="de")
    (tmp_path / "book.txt").write_text("Zug " * 50)
    assert "Phonemes are for recordings" in refused("prepare_memmap.py", input="book.txt", tokenizer="phonemes")


def test_initials_and_short_forms_end_no_sentence():
    text = "The U.S. army, e.g. J. K. Smith Jr. vs. me."
    assert in_parts(f"{text} So do I. No", lambda part: True) == [text, "So do I.", "No"]
    assert spelt(text).count(".") == 1


def test_long_text_is_cut_at_sentences_then_at_commas_then_at_spaces_and_loses_nothing():
    text = 'Dr. Who paid 3.5 yen. "Go!" he said\n\nFirst of all, this one goes on and on and on'
    parts = in_parts(text, lambda part: len(part) <= 21)
    assert parts == ["Dr. Who paid 3.5 yen.", '"Go!"', "he said", "First of all,", "this one goes", "on and on and on"]

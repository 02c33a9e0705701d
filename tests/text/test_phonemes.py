# ruff: noqa: RUF001
import subprocess

import pytest

from tests.helpers import TINY, read_jsonl, refused, run, tone, write_jsonl
from utils.errors import UserError
from utils.text.phonemes import PhonemeTokenizer
from utils.text.sentences import in_parts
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
        ("IT RAINED ON US. WE LEFT", "it rained on us. we left"),
        ("The US army", "The U.S. army"),
        ("$4, $1, £12 or 5 €.", "four dollars, one dollar, twelve pounds or five euros."),
        ("$3.50 or $0.99 or $2.5 million", "three dollars fifty or ninety nine cents or 2.5 million dollars"),
        ("£1m on Feb. 3, or 2 $5 notes", "one million pounds on February third, or two five dollars notes"),
        ("in 1984, in the 1960s", "in nineteen eighty-four, in the nineteen sixties"),
        ("1,984 or 1984.5", "one thousand nine hundred eighty four or 1984.5"),
        ("on 2021-05-03", "on May third, twenty twenty-one"),
        ("12/25/1999 or 3 May", "December twenty-fifth, nineteen ninety-nine or the third of May"),
        ("1 kg at 20°C, at 12:05", "1 kilogram at 20 degrees Celsius, at 12 oh 5"),
        ("Capt. Ross of Main St. saw St. Paul", "captain Ross of Main street saw saint Paul"),
        ("I said no. No. 5 did", "I said no. Number 5 did"),
    ],
)
def test_numbers_and_marks_are_said_as_a_reader_would(typed, said):
    assert spelt(typed).replace("ˈ", "") == spelt(said).replace("ˈ", "")


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("Am 3. Mai kam der 2. Zug.", "Am dritten Mai kam der zweite Zug."),
        ("Er ist 20. Sie nicht.", "Er ist zwanzig. Sie nicht."),
        ("Heute bzw. morgen, z. B. Dr. Roth", "Heute beziehungsweise morgen, zum Beispiel Doktor Roth"),
        ("3,50 € am 25.12.1984", "3 Euro 50 am fünfundzwanzigsten Dezember neunzehnhundertvierundachtzig"),
        ("„Geh.“ »Wohin?« Fort", "Geh. Wohin? Fort"),
    ],
)
def test_german_is_said_as_a_reader_would(typed, said):
    assert spelt(typed, "de") == spelt(said, "de")


@pytest.mark.parametrize(
    ("text", "language", "pauses", "n_sentences"),
    [
        ("आज सोमवार है। कल आना।", "hi", "..", 2),
        ("من أنت؟ أنا، صديق.", "ar", "?,.", 2),
        ("はい、そう。え？", "ja", ",.?", 2),
    ],
)
def test_the_marks_of_other_scripts_are_pauses_and_end_sentences(text, language, pauses, n_sentences):
    assert "".join(symbol for symbol in spelt(text, language).split() if symbol in ",.?!") == pauses
    assert len(in_parts(text, lambda part: True, language)) == n_sentences


@pytest.mark.parametrize(
    ("text", "language", "named"),
    [("海", "ja", "kanji"), ("say привет", "en-us", "Cyrillic"), ("妈", "cmn", "tones"), ("ไม้", "th", "tones")],
)
def test_what_espeak_would_misread_is_refused_by_name(text, language, named):
    with pytest.raises(UserError, match=named):
        spelt(text, language)


def test_a_sound_that_the_recordings_lack_is_replaced_by_its_nearest_and_keeps_its_tone():
    tokenizer = PhonemeTokenizer.fit(["two ships in"], "en-us")
    assert tokenizer.decode(tokenizer.encode_start("chip")) == "t ʃ ˈɪ p"
    assert tokenizer.decode(tokenizer.encode_start("mid")) == "n ˈɪ t"
    assert tokenizer.encode_start("Bach's genre, Llanelli rouge, π and a croissant")
    tonal = PhonemeTokenizer.fit(["mả mẹ"], "vi")
    assert tonal.encode_start("mạ") == tonal.encode_start("mẹ")


def test_the_language_goes_with_the_model_and_a_data_folder_gives_its_texts_back(tmp_path):
    rows = [{"file_name": tone(tmp_path / f"{i}.wav", 200 + i, 0.3), "text": f"Zug {i}"} for i in range(12)]
    settings = {"input": write_jsonl(tmp_path / "clips.jsonl", rows), "tokenizer": "phonemes", "codebook_size": 8}
    run("prepare_memmap.py", **settings, language="de", out_dir="data", val_fraction=0)
    run("train_pretrain.py", data_dir="data", out_dir="run", max_iters=1, **TINY)
    tokenizer = load_tokenizer(tmp_path / "run" / "model")
    assert tokenizer.decode(tokenizer.encode_start("Zug")) == "ts ˈuː k"
    run("sample.py", checkpoint="run", prompts="data", max_new_tokens=2, out_dir="samples")
    assert [row["prompt"] for row in read_jsonl("samples/samples.jsonl")] == [row["text"] for row in rows]
    assert {row["language"] for row in read_jsonl("samples/samples.jsonl")} == {"de"}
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

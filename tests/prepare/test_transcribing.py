import csv
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile

from tests.helpers import read_jsonl, refused, run, tone
from utils.audio.recordings import Clip, read_recording
from utils.prepare import transcribing
from utils.prepare.records import Record


def rows_of(table):
    with Path(table).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def book(real_data):
    """The texts of six sentences, which book.flac holds with pauses between."""
    rows = [row for row in rows_of(real_data / "sentences/metadata.csv") if "," not in row["text"]][20:80:10]
    waves = [read_recording(Clip(real_data / "sentences" / row["file_name"]), 22_050) for row in rows]
    soundfile.write("book.flac", np.concatenate([np.pad(wave, 5000) for wave in waves]), 22_050)
    return [row["text"] for row in rows]


@pytest.mark.download
def test_a_long_recording_becomes_sentences_whose_corrections_are_kept(book):
    settings = {"input": "book.flac", "transcribe": "openai/whisper-tiny", "codebook_size": 8, "val_fraction": 0}
    run("prepare_memmap.py", **settings)
    table = Path("data/book_transcribed/metadata.csv")
    rows = rows_of(table)
    assert len(rows) == 6 and {row["model_labelled"] for row in rows} == {"openai/whisper-tiny"}
    assert jiwer.cer([text.lower() for text in book], [row["text"].lower() for row in rows]) < 0.1
    table.write_text(table.read_text().replace(rows[0]["text"], "Corrected."))
    run("prepare_memmap.py", **settings)
    assert read_jsonl("data/book/metas_tr.jsonl")[0]["text"] == "Corrected."
    assert "other recordings or settings" in refused("prepare_memmap.py", **settings, language="de")
    assert "has a transcript already" in refused("prepare_memmap.py", **settings | {"input": table})


def test_windows_cut_no_sentence_and_a_stop_loses_one_at_most(book, monkeypatch):
    monkeypatch.setattr(transcribing, "_WINDOW_SECONDS", 9)
    records, lengths = [Record("book", "", (Clip(Path("book.flac")),))], []

    def listen(waves, stops_after=None):
        if stops_after and len(lengths) >= stops_after:
            raise KeyboardInterrupt
        lengths.extend(map(len, waves))
        return ["=SUM(A1)"] * len(waves)

    with pytest.raises(KeyboardInterrupt):
        transcribing.transcribed(records, Path("cut"), "m", "en", lambda waves: listen(waves, stops_after=2))
    rows = rows_of(transcribing.transcribed(records, Path("cut"), "m", "en", listen))
    assert len(rows) == len(lengths) == 6 and {row["text"] for row in rows} == {"SUM(A1)"}


def test_a_recording_with_no_speech_is_refused():
    soundfile.write("quiet.wav", np.zeros(32_000), 16_000)
    assert "No speech" in refused("prepare_memmap.py", input="quiet.wav", transcribe="openai/whisper-tiny")


@pytest.mark.parametrize("name", ["stereo.wav", "stereo.flac"])
def test_a_channel_of_opposite_sign_cancels_nothing(name):
    wave, rate = soundfile.read(tone(Path("mono.wav"), 300, 0.5))
    soundfile.write(name, np.column_stack([wave, -wave]), rate)
    np.testing.assert_allclose(read_recording(Clip(Path(name)), rate), wave, atol=1e-4)


@pytest.mark.parametrize(("name", "mark"), [("list.csv", "|"), ("list.tsv", "\t"), ("list.csv", ",")])
def test_a_quotation_over_several_rows_swallows_none_in_silence(name, mark):
    texts = ['"Stay.', "Sit.", 'Go."']
    lines = [f"{tone(Path(f'{i}.wav'), 200 + i, 0.3)}{mark}{text}" for i, text in enumerate(texts)]
    Path(name).write_text("\n".join([f"file_name{mark}text", *lines]))
    assert "line 2: a double quote opens a cell" in refused("prepare_memmap.py", input=name)

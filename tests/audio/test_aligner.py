import itertools
import tracemalloc

import numpy as np
import pytest
import soundfile

from tests.helpers import FRAME, VOICE, letters_wave, read_jsonl, refused, run, write_jsonl
from utils.audio import aligner
from utils.audio.aligner import best_path


@pytest.mark.parametrize("most_cells", [1, 20, 1000])
def test_the_path_is_the_best_of_all_however_it_is_halved(monkeypatch, most_cells):
    monkeypatch.setattr(aligner, "_MOST_CELLS", most_cells)
    scores, states = np.random.default_rng(0).normal(size=(13, 6)), np.array([5, 0, 3, 1, 4, 2])
    paths = [np.isin(range(13), moves).cumsum() for moves in itertools.combinations(range(1, 13), 5)]
    assert best_path(scores, states).tolist() == max(paths, key=lambda p: scores[range(13), states[p]].sum()).tolist()


def test_ten_minutes_are_aligned_in_a_few_megabytes():
    rng = np.random.default_rng(0)
    scores, states = rng.normal(size=(15_000, 50)), rng.integers(50, size=7_000)
    tracemalloc.start()
    places = best_path(scores, states)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6 and set(np.diff(places)) == {0, 1} and places[-1] == 6_999


@pytest.fixture
def rows():
    rng, rows = np.random.default_rng(0), []
    for i in range(150):
        word = "".join("abcd"[k] for k in rng.integers(1, 4, 16).cumsum() % 4)
        soundfile.write(f"{i}.wav", letters_wave(word, rng)[0], 25 * FRAME)
        rows.append({"file_name": f"{i}.wav", "text": word})
    return rows


def test_rows_that_say_something_else_or_nothing_are_left_out_with_their_copies_and_listed(rows, tmp_path):
    rows[3]["text"] = rows[3]["text"].translate(str.maketrans("abcd", "cdab"))
    wave, rate = soundfile.read("5.wav")
    soundfile.write("5.wav", wave + np.random.default_rng(0).normal(0, 0.02, len(wave)), rate)  # odd, and right
    rows[7]["text"] *= 30
    soundfile.write("11.wav", np.zeros(9000), 25 * FRAME)
    table = write_jsonl(tmp_path / "clips.jsonl", rows)
    output = run("prepare_memmap.py", input=table, out_dir="data", val_fraction=0, augment_copies=1, **VOICE)
    assert "dropped 2: its sound doesn't match" in output and "dropped 1: its recording is silent" in output
    assert [row["origin"].split()[-1] for row in read_jsonl("data/bad_rows.jsonl")] == ["12", "4", "8"]
    kept = [row["file_name"] for row in read_jsonl("data/metas_tr.jsonl")]
    assert kept == [f"{i}.wav" for i in range(150) if i not in (3, 7, 11) for _ in range(2)]


def test_transcripts_that_are_shifted_by_a_row_are_refused(rows, tmp_path):
    shifted = [row | {"text": other["text"]} for row, other in itertools.pairwise(rows)]
    assert "shifted" in refused("prepare_memmap.py", input=write_jsonl(tmp_path / "clips.jsonl", shifted), **VOICE)

"""Each public layout of speech gives the rows of a plain folder, and nothing in one is lost without a word."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.data.reading import prepare, rows_of
from tests.helpers import read_jsonl, refused, run, write_jsonl
from tests.prepare import corpora
from tests.prepare.corpora import LOSSLESS, LOSSY, RATE, WITHOUT_SPEAKERS, Spoken, as_bytes, put, put_tar
from utils.data.folder import open_data

TEXTS = ['"Stop," she said.', "Café at 7, then home.", '"It\'s all quoted."', "No, thanks; not now."]
LAYOUTS = LOSSLESS | WITHOUT_SPEAKERS | LOSSY


def clean(lines):
    return "".join(f"{line}\n" for line in lines)


def from_windows(lines):
    """With a byte-order mark, CRLF, blank rows and loose accents."""
    return "\ufeff" + "".join(f"{line}\r\n\r\n" for line in lines).replace("é", "e\u0301")


def chirp(pitch, seconds=0.4):
    time = np.arange(int(seconds * RATE)) / RATE
    return (12_000 * np.sin(2 * np.pi * pitch * time * (1 + time))).astype(np.int16)


def spoken(waves):
    return [
        Spoken(wave, text, speaker) for wave, text, speaker in zip(waves, TEXTS, ("11", "11", "25", "25"), strict=True)
    ]


@pytest.fixture
def prepared(audio):
    def prepared(source, **settings):
        return prepare(source, Path("out"), **{"like": audio / "clips", "val_fraction": 0, "workers": 1} | settings)

    return prepared


@pytest.fixture
def said(audio):
    return lambda source, **settings: run(
        "prepare_memmap.py", input=source, out_dir="out", like=audio / "clips", overwrite=True, **settings
    )


def prompts(data, split="train"):
    return [bytes(row.prompt.tolist()).decode() for row in rows_of(data, split)]


def check_layout(name, clips, saved, prepared):
    data = prepared("in", **LAYOUTS[name](Path("in"), clips, saved) or {})
    assert prompts(data) == TEXTS
    for row, clip in zip(rows_of(data), clips, strict=True):
        expected = data.processor.codec.encode(clip.samples / np.float32(32_768))
        if name in LOSSY:  # which may add up to a block of silence
            assert 0 <= len(row.frames) - len(expected) <= 4
        else:
            assert np.array_equal(row.frames, expected)
    if name in LOSSLESS or name == "common voice":
        assert [meta["speaker"] for meta in read_jsonl(data.path / "metas_tr.jsonl")] == [
            clip.speaker for clip in clips
        ]


@pytest.mark.parametrize("saved", [clean, from_windows])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_prompts_codes_and_speakers_of_its_clips(prepared, name, saved):
    check_layout(name, spoken(chirp(200 + 150 * i, 0.3 + 0.07 * i) for i in range(4)), saved, prepared)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_of_real_clips(real_data, prepared, name):
    files = [real_data / "speech" / "recordings" / f"{digit}_theo_7.wav" for digit in "0368"]
    check_layout(name, spoken(soundfile.read(file, dtype="int16")[0] for file in files), clean, prepared)


def test_a_codec_is_fitted_alike_to_files_and_to_an_archive():
    clips = spoken(chirp(200 + 150 * i) for i in range(4))
    fingerprints = set()
    for build in (corpora.plain, corpora.parquet, LOSSLESS["webdataset, gzipped"]):
        folder = Path(f"in{id(build)}")
        build(folder, clips, clean)
        fingerprints.add(prepare(folder, Path("out"), codebook_size=8, val_fraction=0).fingerprint)
    assert len(fingerprints) == 1


def test_clips_without_a_transcript_are_refused_and_texts_without_a_clip_are_named(said):
    for name in "abc":
        put(Path(f"in/{name}.wav"), chirp(300))
    for name in "axy":
        put(Path(f"in/{name}.txt"), "words")
    assert "in/b.wav: it has no transcript" in refused("prepare_memmap.py", input="in")
    report = said("in", skip_bad_rows=True)
    assert "train: kept 1 rows" in report and "(the first: in/x.txt)" in report


def test_lines_of_a_chapter_without_a_clip_and_clips_that_no_list_names_are_named(said):
    put(Path("in/1-2-0.flac"), chirp(300))
    put(Path("in/1-2.trans.txt"), "1-2-0 A\n1-2-1 B\n")
    assert "1 lines of transcripts that have no recording (the first: 1-2-1 in" in said("in")
    put(Path("in/other.wav"), chirp(400))
    put(Path("in/metadata.csv"), "file_name,text\n1-2-0.flac,a\n")
    assert "1 recordings that no metadata file lists (the first: in/other.wav)" in said("in")


def test_common_voice_keeps_its_splits_and_reads_no_row_twice(audio):
    for i, name in enumerate(("train", "dev", "test", "other")):
        put(Path(f"in/clips/{name}.mp3"), chirp(300 + i))
        put(Path(f"in/{name}.tsv"), f'client_id\tpath\tsentence\nc{i}\t{name}.mp3\t"""{name}"" it is"\n')
    data = prepare("in", Path("out"), like=audio / "clips")
    assert (prompts(data), prompts(data, "val")) == (['"train" it is'], ['"dev" it is'])
    assert prompts(open_data(Path("out/test"), ""), "val") == ['"test" it is']


def test_folders_name_splits_of_recordings_and_their_titles_do_not(prepared, audio):
    for name in ("in/train-clean-100/a.wav", "in/dev-clean/b.wav", "sounds/train_whistle.wav", "sounds/test_tone.wav"):
        put(Path(name), chirp(300))
    assert [len(split) for split in prepare("in", Path("out"), like=audio / "clips").splits.values()] == [1, 1]
    assert [len(split) for split in prepared("sounds").splits.values()] == [2, 0]


@pytest.mark.parametrize(
    "lines", [["a|seven|anna", "b|two|ben"], ["a|7|anna"], ["a|It is late.|Elle dort.", "b|So we go.|On y va."]]
)
def test_a_list_whose_text_could_be_either_column_is_refused(audio, lines):
    for name in "ab":
        put(Path(f"in/wavs/{name}.wav"), chirp(300))
    put(Path("in/metadata.csv"), clean(lines))
    assert "--columns=text=" in refused("prepare_memmap.py", input="in", like=audio / "clips")


def test_a_bar_inside_a_text_and_a_list_whose_clips_have_moved_are_bad_rows():
    put(Path("in/a.wav"), chirp(300))
    put(Path("in/metadata.csv"), clean(["a|one", "a|two", "a|either|or"]))
    assert "line 3: it has 3 cells" in refused("prepare_memmap.py", input="in")
    assert "no recording named 'gone/a.wav'" in refused(
        "prepare_memmap.py", input=put(Path("l.txt"), "gone/a.wav|one\n")
    )


@pytest.mark.parametrize(
    ("row", "n_samples"),
    [
        ({"audio_filepath": "a.wav", "duration": 0.98}, 8000),  # rounded
        ({"audio_filepath": "a.wav", "duration": 0.5}, 4000),
        ({"audio_filepath": "a.wav", "offset": 0.75}, 2000),
        ({"file_name": "a.wav", "offset": "0.5", "duration": "0.53"}, 4000),
        ({"file_name": "a.wav", "duration": 0.5}, 8000),
    ],
)
def test_offset_and_duration_give_their_span(prepared, row, n_samples):
    put(Path("a.wav"), chirp(300, 1))
    (stored,) = rows_of(prepared(write_jsonl(Path("m.jsonl"), [row | {"text": "a"}])))
    assert len(stored.frames) == n_samples // 320 + 1


def test_spans_past_the_end_are_refused_and_spans_by_other_names_are_noticed(prepared):
    put(Path("a.wav"), chirp(300, 1))
    in_samples = write_jsonl(Path("m.jsonl"), [{"audio_filepath": "a.wav", "offset": 0, "duration": 4000, "text": "a"}])
    assert "in seconds" in refused("prepare_memmap.py", input=in_samples)
    rows = write_jsonl(
        Path("m.jsonl"), [{"path": "a.wav", "start": i / 2, "length": 0.5, "text": "ab"[i]} for i in (0, 1)]
    )
    assert "another transcript in another row" in refused("prepare_memmap.py", input=rows)
    assert [len(row.frames) for row in rows_of(prepared(rows, columns="offset=start,length=duration"))] == [13, 13]


@pytest.mark.parametrize("n_bytes", [700, 4608, 5200])
def test_a_tar_that_was_cut_short_is_named(n_bytes):
    shard = put_tar(Path("s.tar"), {"0.wav": as_bytes(chirp(300, 0.25)), "0.txt": b"a"})
    shard.write_bytes(shard.read_bytes()[:n_bytes])
    assert "s.tar is not a whole tar" in refused("prepare_memmap.py", input=shard)


def test_a_shard_may_hold_pairs_and_a_broken_member_is_named(prepared):
    sides = {"0.chosen.wav": as_bytes(chirp(300, 0.4)), "0.rejected.wav": as_bytes(chirp(500, 0.2))}
    data = prepared(put_tar(Path("s.tar"), sides | {"0.json": json.dumps({"prompt": "p"}).encode()}))
    assert (data.kind, [len(row.frames) for row in rows_of(data)]) == ("pairs", [6, 11])
    broken = put_tar(Path("b.tar"), {"7.wav": b"no sound", "7.txt": b"a"})
    assert "7.wav in b.tar can't be decoded" in refused("prepare_memmap.py", input=broken)

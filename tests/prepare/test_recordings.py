import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers

from tests.audio.networks import NEURAL, OPTIONS, tiny_codec
from tests.data.reading import prepare, rows_of
from tests.helpers import TINY, read_jsonl, refused, run, tone, write_jsonl
from utils.audio.codec_table import load_codec
from utils.audio.recordings import Clip, read_recording


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "in" / "wavs").mkdir(parents=True)
    for name, pitch in (("a", 300), ("b", 500)):
        tone(tmp_path / "in" / "wavs" / f"{name}.wav", pitch, 0.5)
    return tmp_path / "in"


def prompts(data):
    return [bytes(row.prompt.tolist()).decode() for row in rows_of(data)]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": 'file_name,text\nwavs/a.wav,"""Un"" é"\nwavs\\b.wav,007\n'},
        {"metadata.jsonl": '{"audio": "wavs/a.wav", "text": "\\"Un\\" é"}\n{"audio": "wavs/b.wav", "text": "007"}'},
        {"metadata.csv": 'a|1 é|"Un" é\r\nb|007\r\n'},
        {"wavs/a.txt": '\ufeff"Un" é\n', "wavs/b.TXT": "007"},
    ],
)
def test_every_way_to_describe_recordings_gives_the_same_rows(clips, audio, tmp_path, files):
    for name, content in files.items():
        (clips / name).write_bytes(content.encode())
    data = prepare(clips, tmp_path / "out", like=audio / "run", val_fraction=0)
    assert prompts(data) == ['"Un" é', "007"]
    assert np.array_equal(
        rows_of(data)[1].frames, data.processor.codec.encode(soundfile.read(clips / "wavs" / "b.wav")[0])
    )


def test_recordings_with_no_description_train_on_empty_prompts_and_leave_round_trips(clips, tmp_path):
    data = prepare(clips, tmp_path / "out", codebook_size=8, val_fraction=0)
    assert prompts(data) == ["", ""]
    assert soundfile.info(data.path / "round_trip_0_decoded.wav").duration == pytest.approx(0.5, abs=0.05)
    run("train_pretrain.py", data_dir=data.path, **TINY)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.WAV", 44_100, 2, "PCM_24"),
        ("a.wav", 11_025, 1, "PCM_U8"),
        ("a.flac", 48_000, 6, None),
        ("a.ogg", 22_050, 2, None),
        ("a.mp3", 44_100, 1, None),
    ],
)
def test_any_format_rate_depth_and_channel_count_gives_the_same_wave(tmp_path, name, rate, channels, subtype):
    def sine(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(name, np.tile(sine(rate)[:, None], channels), rate, subtype)
    assert read_recording(Clip(tmp_path / name), 8000)[400:7600] == pytest.approx(sine(8000)[400:7600], abs=0.03)


def test_windows_keep_their_files_prompt_columns_and_split(tmp_path, audio):
    rows = [{"file_name": tone(tmp_path / f"{i}.wav", 300, 1.1), "text": f"song {i}", "artist": "x"} for i in range(4)]
    data = prepare(write_jsonl(tmp_path / "m.jsonl", rows), tmp_path / "out", like=audio / "run", window_seconds=0.4)
    train, val = (read_jsonl(data.path / f"metas_{split}.jsonl") for split in ("tr", "val"))
    assert [(meta["text"], meta["artist"]) for meta in val] == [(val[0]["text"], "x")] * 3
    assert len(train) == 9 and val[0]["text"] not in prompts(data)
    assert [len(row.frames) for row in rows_of(data, "val")] == [11, 11, 8]


def test_codes_made_elsewhere_come_in_unchanged(tmp_path, audio):
    codes = np.random.default_rng(0).integers(16, size=(2, 9, 3))
    np.save("a.npy", codes[0])
    np.save("b.npy", codes[1].astype(np.uint8))
    source = write_jsonl(tmp_path / "p.jsonl", [{"prompt": "p", "rejected_audio": "a.npy", "chosen_audio": "b.npy"}])
    assert "--semantic_codebook_size" in refused("prepare_memmap.py", input=source)
    for settings in ({"like": audio / "run"}, {"semantic_codebook_size": 16, "coarse_codebook_size": 16}):
        assert np.array_equal([row.frames for row in rows_of(prepare(source, tmp_path / "out", **settings))], codes)
    for bad, message in ((codes[0].T, "Transpose"), (codes[0] - 1, "from -1"), (codes[0] / 2, "whole numbers")):
        np.save("a.npy", bad)
        assert message in refused("prepare_memmap.py", input=source, like=audio / "run")


@pytest.mark.parametrize("family", NEURAL)
def test_a_neural_codec_gives_its_own_codes_and_travels_with_the_model(clips, tmp_path, family):
    theirs = tiny_codec(family, tmp_path / "codec")
    assert "Lower coarse_n_codebooks" in refused("prepare_memmap.py", input=clips, codec=tmp_path / "codec")
    data = prepare(clips, tmp_path / "out", codec=tmp_path / "codec", coarse_n_codebooks=1, val_fraction=0)
    shutil.rmtree(tmp_path / "codec")
    run("train_pretrain.py", data_dir=data.path, out_dir="run", **TINY)
    codec, stored = load_codec(tmp_path / "run" / "model"), rows_of(data)[0].frames
    wave = torch.tensor(soundfile.read(clips / "wavs" / "a.wav", dtype="float32")[0])
    if family == "Dac":  # the only one whose feature extractor pads
        wave = transformers.DacFeatureExtractor(sampling_rate=8000)(wave.numpy(), sampling_rate=8000).input_values[0][0]
        wave = torch.tensor(wave)
    with torch.no_grad():
        expected = theirs(wave[None, None], **OPTIONS[family])
    assert stored.T.tolist() == expected.audio_codes.squeeze().tolist() and len(np.unique(stored)) > 1
    with torch.no_grad():  # DAC's forward decodes its latents, not its codes
        heard = (theirs.decode(audio_codes=expected.audio_codes) if family == "Dac" else expected).audio_values
    assert codec.decode(stored)[:3000] == pytest.approx(heard.flatten()[:3000].numpy(), abs=1e-3, rel=1e-3)


@pytest.mark.download
def test_a_semantic_stream_from_wav2vec2_tells_real_words_apart(real_data, tmp_path):
    files = [path for word in "16" for path in sorted(real_data.glob(f"speech/recordings/{word}_*_[01].wav"))]
    source = write_jsonl(tmp_path / "m.jsonl", [{"file_name": str(path), "text": path.name[0]} for path in files])
    settings = {"semantic_model": "facebook/wav2vec2-base-960h", "semantic_codebook_size": 24, "coarse_n_codebooks": 2}
    data = prepare(source, tmp_path / "out", val_fraction=0, codebook_size=16, **settings)
    assert (data.streams["semantic_codebook_size"], data.streams["coarse_n_codebooks"]) == (24, 2)
    counts = np.array([np.bincount(row.frames[:, 0], minlength=24) > 0 for row in rows_of(data)], float)
    overlap = counts @ counts.T - 99 * np.eye(24)
    assert np.mean(overlap.argmax(axis=1) // 12 == np.arange(24) // 12) > 0.9  # a clip's nearest says the same word
    assert np.array_equal(data.processor.codec.encode(read_recording(Clip(files[0]), 8000)), rows_of(data)[0].frames)

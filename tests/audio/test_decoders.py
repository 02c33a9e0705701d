import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from tests.prepare.corpora import RATE, as_bytes, put, put_by_ffmpeg
from utils.audio.recordings import Clip, measure, read_recording
from utils.errors import UserError

TIME = np.arange(6 * RATE) / RATE
SAMPLES = (9000 * np.sin(2 * np.pi * 100 * TIME * (1 + TIME / 4)) * (1.1 + np.sin(TIME * 5))).astype(np.int16)
WAVE = SAMPLES / np.float32(32_768)
BY_FFMPEG = {"a.m4a": ("mp4", "aac", 48_000), "a.webm": ("webm", "libopus", 48_000)}


def recording(name):
    if name in BY_FFMPEG:
        return put_by_ffmpeg(
            Path(name), SAMPLES, *BY_FFMPEG[name], **{"movflags": "faststart"} if "m4a" in name else {}
        )
    return put(Path(name), as_bytes(SAMPLES, "OGG", subtype="OPUS") if name == "a.opus" else SAMPLES)


def read(path):
    return read_recording(measure(Clip(path)), RATE)


@pytest.mark.parametrize("share", [0.6, 0.9])
@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.flac", "a.ogg", "a.opus", "a.mp3", *BY_FFMPEG])
def test_a_file_that_was_cut_short_is_refused_by_name(name, share):
    path = recording(name)
    assert len(read(path)) == pytest.approx(len(SAMPLES), abs=200)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=f"{name} can't be decoded"):
        read(path)


def test_an_ogg_file_that_ends_between_pages_is_refused():
    content = recording("a.opus").read_bytes()
    with pytest.raises(UserError, match="cut short"):
        read(put(Path("b.opus"), content[: content.rindex(b"OggS")]))


@pytest.mark.parametrize(("riff", "data"), [(0, 0), (36, 0), (2**32 - 1, 2**32 - 1), (0x7FFFF024, 0x7FFFF000)])
def test_a_streamed_wav_with_no_length_is_whole(riff, data):
    content = as_bytes(SAMPLES)
    path = put(
        Path("a.wav"), b"RIFF" + riff.to_bytes(4, "little") + content[8:40] + data.to_bytes(4, "little") + content[44:]
    )
    assert np.array_equal(read(path), WAVE)


def test_tags_around_an_mp3_and_a_flac_with_no_length_are_no_damage():
    content = recording("a.mp3").read_bytes()
    tagged = put(Path("b.mp3"), b"ID3\3\0\0\0\0\2\0" + bytes(256) + content + b"TAG" + bytes(125))
    assert np.array_equal(read(tagged), read(Path("a.mp3")))
    streamed = bytearray(recording("a.flac").read_bytes())
    streamed[22:26] = bytes(4)
    assert np.array_equal(read(put(Path("b.flac"), bytes(streamed))), WAVE)


@pytest.mark.parametrize("name", ["a.wav", "a.mp3", "a.opus"])
def test_reading_in_blocks_gives_the_wave_of_reading_at_once(name, monkeypatch):
    monkeypatch.setattr("utils.audio.recordings._BLOCK", 5000)
    whole = soundfile.read(io.BytesIO(recording(name).read_bytes()), dtype="float32")[0]
    assert np.array_equal(read_recording(Clip(Path(name)), 11_025), soxr.resample(whole, RATE, 11_025))


@pytest.mark.parametrize("name", BY_FFMPEG)
def test_ffmpeg_gives_the_sound_at_its_time_whole_and_in_windows(name):
    clip = measure(Clip(recording(name)))
    windows = np.concatenate([read_recording(window, RATE) for window in clip.windows(1.5)])
    assert len(windows) == pytest.approx(len(read(clip.path)), abs=8)
    for wave in (read(clip.path), windows):
        assert np.abs(wave[: len(WAVE) - 8] - WAVE[:-8]).mean() < 0.01

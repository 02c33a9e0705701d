import numpy as np
import pytest

from tests.helpers import read_jsonl
from utils.audio.codec_table import load_codec
from utils.audio.mel_codec import MelCodec
from utils.audio.recordings import Clip, read_recording
from utils.data.folder import open_data

PITCHES = range(300, 1500, 100)


def sine(pitch, level=0.5):
    return level * np.sin(2 * np.pi * pitch * np.arange(4000) / 8000)


@pytest.fixture(scope="module")
def codec():
    return MelCodec.fit(map(sine, PITCHES), 8000, n_streams=4, size=32, seed=0)


@pytest.mark.parametrize("pitch", [300, 700, 1400])
def test_a_round_trip_keeps_pitch_and_length(codec, pitch):
    codes = codec.encode(sine(pitch))
    wave = codec.decode(codes)
    assert codes.shape == (13, 4)
    assert len(wave) == pytest.approx(4000, abs=320)
    assert np.abs(np.fft.rfft(wave)).argmax() * 8000 / len(wave) == pytest.approx(pitch, rel=0.05)


def test_level_does_not_change_the_codes(codec):
    assert np.array_equal(codec.encode(sine(500, 1 / 2)), codec.encode(sine(500, 1 / 32)))


def test_silence_and_a_single_sample_can_be_coded(codec):
    for wave in (np.zeros(1000), np.ones(1)):
        assert np.isfinite(codec.decode(codec.encode(wave))).all()


def test_only_real_codes_are_decoded(codec):
    with pytest.raises(ValueError, match="end tokens"):
        codec.decode(np.array([[1, 2, 32, 3]]))


def test_a_clip_encoded_alone_by_the_models_codec_gives_its_stored_codes(audio):
    codec, split = load_codec(audio / "run" / "model"), open_data(audio / "clips", "").splits["train"]
    for i, meta in enumerate(read_jsonl(audio / "clips" / "metas_tr.jsonl")):
        assert np.array_equal(codec.encode(read_recording(Clip(audio / meta["file_name"]), 8000)), split[i].frames)

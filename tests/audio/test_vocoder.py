from pathlib import Path

import numpy as np
import pytest
import torch

import nanopref
from tests.audio.networks import tiny_codec
from tests.helpers import TINY, VOICE, refused, run
from utils.audio.codec_table import load_codec
from utils.audio.neural_codecs import MimiLatents, Network
from utils.data.folder import open_data


def test_mimis_own_latents_give_its_own_sound_in_windows_and_in_a_batch(tmp_path):
    peer = tiny_codec("Mimi", tmp_path, sampling_rate=24_000)
    wave = torch.randn(1, 1920 * 60) / 4
    with torch.no_grad():
        expected = peer.decode(peer.encode(wave[None]).audio_codes).audio_values.flatten()
    mimi = MimiLatents(Network.fetch(str(tmp_path), "vocoder", ("mimi",)))
    latents = mimi.latents_of(wave)
    for ours in (mimi.waves_of(latents)[0], mimi.play(latents[0])):
        np.testing.assert_allclose(ours, expected, atol=1e-3 * expected.abs().max())


@pytest.mark.download
def test_a_vocoder_changes_no_code_and_goes_with_the_model(voice, tmp_path):
    tiny_codec("Mimi", tmp_path / "mimi", sampling_rate=24_000)
    settings = VOICE | {"input": voice / "clips.jsonl", "vocoder": tmp_path / "mimi"}
    run("prepare_memmap.py", **settings, sample_rate=8000, vocoder_iters=12, out_dir="data")
    ours, plain = (open_data(folder, "") for folder in (Path("data"), voice / "data"))
    assert ours.processor.fingerprint == plain.processor.fingerprint
    assert np.mean(ours.splits["train"][0].frames == plain.splits["train"][0].frames) > 0.9  # by way of 24 kHz

    run("train_pretrain.py", data_dir="data", out_dir="run", max_iters=1, **TINY | {"block_size": 100})
    model = nanopref.load("run")
    (sample,) = model.generate("abc", max_new_tokens=7)
    assert sample["sample_rate"] == 24_000 and len(sample["audio"]) == 960 * len(sample["codes"])
    np.testing.assert_array_equal(np.concatenate([*model.stream("abc", max_new_tokens=7)]), sample["audio"])
    np.testing.assert_array_equal(load_codec(Path("data")).decode(np.array(sample["codes"])), sample["audio"])
    assert "16000 or 24000" in refused("prepare_memmap.py", **settings, sample_rate=22_050, out_dir="other")

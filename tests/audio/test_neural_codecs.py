import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.audio.networks import NEURAL, OPTIONS, tiny_codec
from tests.data.reading import prepare, rows_of
from tests.helpers import TINY, refused, run, tone
from utils.audio import neural_codecs
from utils.audio.codec_table import fetch_codec, load_codec
from utils.audio.recordings import Clip, read_recording, write_wav
from utils.audio.wrapping_codecs import LevelledCodec
from utils.data.contexts import Context

NOISE = np.random.default_rng(0).normal(0, 0.3, 200_000).astype(np.float32)


@torch.no_grad()
def their_codes(model, wave, **options):
    return model.encode(torch.from_numpy(wave)[None, None], **options).audio_codes


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in NEURAL),
        ("Encodec", {"use_causal_conv": False}),
        ("Mimi", {"num_key_value_heads": 1}),
    ],
)
@torch.no_grad()
def test_a_long_clip_in_pieces_gives_the_codes_and_sound_of_the_whole(monkeypatch, family, changes):
    _, *margins = neural_codecs._WINDOWS[family.lower()]
    monkeypatch.setitem(neural_codecs._WINDOWS, family.lower(), (9 if family == "Mimi" else 70, *margins))
    theirs = tiny_codec(family, "codec", **changes, **{"sliding_window": 25} if family == "Mimi" else {})
    ours = fetch_codec("codec", 2)
    wave = NOISE[: 512 * 290 if family == "Dac" else 100_001]
    expected = their_codes(theirs, wave, **OPTIONS[family])
    codes = ours.encode(wave)
    assert codes.T.tolist() == expected.squeeze().tolist() and len(np.unique(codes)) > 2
    heard = theirs.decode(audio_codes=expected, **{"audio_scales": [None]} if family == "Encodec" else {}).audio_values
    assert np.abs(ours.decode(codes) - heard.flatten().numpy()).max() < 1e-4 * heard.abs().max()


@pytest.mark.parametrize("changes", [{}, {"use_conv_shortcut": True}])
def test_clips_of_any_length_give_the_codes_of_transformers(changes):
    theirs, ours = tiny_codec("Mimi", "codec", **changes), fetch_codec("codec", 2)
    waves = [NOISE[i : i + n] for i, n in enumerate([1, 959, 960, 961, 1920, 1921, 7680, 9001])]
    for wave in waves:
        assert ours.encode(wave).T.tolist() == their_codes(theirs, wave, num_quantizers=2)[0].tolist()


def test_dacs_frame_rate_is_that_of_its_strides_whatever_its_config_says():
    theirs = tiny_codec("Dac", "codec", downsampling_ratios=[2, 4, 5, 8])
    config = Path("codec/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hop_length": 512}))
    ours = fetch_codec("codec", 2)
    assert ours.frame_rate == 25
    assert ours.encode(NOISE[:8000]).T.tolist() == their_codes(theirs, NOISE[:8000], n_quantizers=2)[0].tolist()


@pytest.mark.download
@torch.no_grad()
def test_the_published_mimi_gives_the_codes_and_sound_of_transformers_on_real_speech(real_data):
    ours, theirs = fetch_codec("kyutai/mimi", 8), transformers.AutoModel.from_pretrained("kyutai/mimi")
    waves = [
        read_recording(Clip(path), 24_000) for path in sorted(real_data.glob("speech/recordings/[37]_theo_[01].wav"))
    ]
    waves.append(read_recording(Clip(real_data / "sentences" / "clips" / "a0001_1.ogg"), 24_000))
    for wave in waves:
        codes, expected = ours.encode(wave), their_codes(theirs, wave, num_quantizers=8)
        assert codes.T.tolist() == expected[0].tolist()
    for n_streams in (1, 8):
        heard = theirs.decode(expected[:, :n_streams, :12]).audio_values.flatten().numpy()
        assert np.abs(ours.decode(codes[:12, :n_streams]) - heard).max() < 1e-5


@pytest.fixture
def clips():
    tiny_codec("Mimi", "codec")
    Path("in").mkdir()
    for i in range(4):
        write_wav(Path(f"in/{i}.wav"), NOISE[9000 * i : 9000 * i + 9000], 8000)
    return {"codec": "codec", "coarse_n_codebooks": 1, "val_fraction": 0}


def test_a_data_folder_and_two_rounds_of_tuning_hold_the_weights_once_and_a_copy_stands_alone(clips):
    Path("reward.py").write_text("def score(sample):\n    return int(sample['id'][-3:])\n")
    prepare("in", Path("work/data"), **clips)
    run("train_pretrain.py", data_dir="work/data", out_dir="work/0", max_iters=1, **TINY)
    for i in (1, 2):
        run("sample.py", checkpoint=f"work/{i - 1}", num_samples=4, max_new_tokens=4, out_dir=f"work/samples{i}")
        run("rank.py", samples=f"work/samples{i}", reward="reward.py:score")
        prepare(f"work/samples{i}/pairs.jsonl", Path(f"work/pairs{i}"), val_fraction=0)
        run(
            "train_dpo.py",
            data_dir=f"work/pairs{i}",
            preload_checkpoint=f"work/{i - 1}",
            out_dir=f"work/{i}",
            max_iters=1,
        )
    files = list(Path("work").rglob("codec.safetensors"))
    assert len(files) >= 6 and len({file.stat().st_ino for file in files}) == 1
    shutil.copytree("work/2/model", "elsewhere")
    shutil.rmtree("work")
    shutil.rmtree("codec")
    run("sample.py", checkpoint="elsewhere", max_new_tokens=2, out_dir="again")
    assert Path("again/00000_000.wav").exists()


def test_a_codec_whose_file_was_replaced_saves_its_own_weights(clips):
    codec = prepare("in", Path("data"), **clips).processor.codec
    content = Path("data/codec.safetensors").read_bytes()
    prepare("in", Path("data"), codebook_size=4)
    Path("model").mkdir()
    codec.save(Path("model"))
    assert Path("model/codec.safetensors").read_bytes() == content


def test_level_and_trimming_are_stored_and_given_to_a_reference(clips):
    data = prepare("in", Path("data"), normalize_level=True, trim_silence=True, **clips)
    run("train_pretrain.py", data_dir="data", out_dir="run", max_iters=0, **TINY)
    codec, plain = load_codec(Path("run/model")), prepare("in", Path("plain"), **clips).processor.codec
    loud = read_recording(Clip(Path("in/0.wav")), 8000)[:8000]
    quiet = np.pad(loud / 16, 16_000)
    at_level = np.pad(loud, 480) * 10 ** (-23 / 20) / np.sqrt(np.mean(loud**2))
    assert np.array_equal(codec.encode(quiet), plain.encode(at_level))
    assert not np.array_equal(plain.encode(np.pad(loud / 16, 480)), plain.encode(at_level))
    write_wav(Path("quiet.wav"), quiet, 8000)
    assert len(Context(continue_from=Path("quiet.wav")).encode(codec, [16, 16]).before) == 4
    span = Context(infill_audio=Path("quiet.wav"), infill_start=2.4, infill_end=2.9)
    assert len(span.encode(codec, [16, 16]).before) == 10  # its seconds count from the file's start
    assert np.array_equal(codec.encode(read_recording(Clip(Path("in/0.wav")), 8000)), rows_of(data)[0].frames)
    assert "another codec" in refused("train_pretrain.py", data_dir="plain", preload_checkpoint="run")


def test_silence_and_a_click_are_levelled_without_harm(clips):
    plain = fetch_codec("codec", 2)
    levelled, click = LevelledCodec(plain, 0.0, None), np.zeros(4000, np.float32)
    assert np.array_equal(levelled.encode(click), plain.encode(click))
    click[2000] = 0.25
    assert np.array_equal(levelled.encode(click), plain.encode(4 * click))  # full scale, and no more


def test_normalising_and_gain_copies_are_refused_where_they_would_change_nothing():
    tone(Path("a.wav"), 300, 0.3)
    assert "normalize_level" in refused("prepare_memmap.py", input="a.wav", normalize_level=True)
    assert "one level" in refused(
        "prepare_memmap.py", input="a.wav", augment_copies=1, augment_gain_db=3, codebook_size=4
    )

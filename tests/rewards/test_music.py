"""The rule for melodies, on worked cases and through both of its listeners; and what must never pay."""

import numpy as np
import pytest
import soundfile
import torch

from tests.helpers import read_jsonl, run, write_jsonl
from tests.rewards.test_on_device import save_quality
from utils.audio.phrases import Band, Chord, Note
from utils.errors import UserError, package_folder
from utils.rewards.judge import flaw_of
from utils.rewards.judges import Rewards
from utils.rewards.melody import melody_score

CHORDS = [Chord.named(name) for name in ("C", "F", "G", "C")]
PROMPT = "[flute, slow]\nC F G C"


def line(*bars):
    """Each bar is shared evenly by its pitches."""
    return [Note(b + i / len(bar), b + (i + 1) / len(bar), p) for b, bar in enumerate(bars) for i, p in enumerate(bar)]


TUNE = line([72, 74, 76, 79], [77, 79, 81, 77], [79, 77, 74, 71], [76, 72])  # the first F of bar 3 is left by a leap


@pytest.mark.parametrize(
    ("notes", "n_bars", "expected"),
    [
        (TUNE, 4, (3 + 0.75 / 0.8) / 4),
        (line([72, 76, 79, 76], [77, 81, 72, 77], [79, 74, 71, 74], [76, 72]), 4, 1),
        (line([72, 76, 79, 76], [77, 81, 72, 77], [79, 74, 71, 74], [76, 74]), 4, (3 + 0.5 / 0.8) / 4 / 2),
        (line([72, 76, 79, 76], [77, 81, 72, 77], [79, 74, 71, 74], [76, 72]), 5, 0.8**2),
        (line([72, 76, 79, 76], [77, 81, 72, 77], [79, 74, 71, 74]), 3, 0.75 / 2 * 0.75**2),
        (line([79, 81, 83, 84], [77, 81, 72, 77], [79, 74, 71, 74], [76, 72]), 4, 1),
        (line(*[[72, 76] * 4] * 4), 4, (2 + 0.5 / 0.8) / 4 / 4 * (1 + 3 / 8) / 2),
        (line([72], [72], [72], [72]), 4, 0),
        ([], 4, 0),
    ],
    ids=["passing notes", "chord tones", "no rest", "too long", "stops early", "a run", "trill", "drone", "silence"],
)
def test_the_rule_has_its_worked_values(notes, n_bars, expected):
    assert melody_score(notes, CHORDS, n_bars) == pytest.approx(expected)


@pytest.mark.parametrize("reward", ["melody", "melody:swiftf0"])
@pytest.mark.parametrize("instrument", ["piano", "violin", "flute"])
def test_a_listener_hears_the_notes_and_no_spoilt_clip_pays(reward, instrument):
    band = Band(package_folder("pretty_midi", "") / "TimGM6mb.sf2")
    wave, drone = (band.play(notes, instrument, 1.28) for notes in (TUNE, [Note(0, 4, 72)]))
    noise, half = np.random.default_rng(0).normal(0, 0.1, len(wave)), len(wave) // 2
    clips = [wave, wave[:half], np.r_[wave[:half], 0 * wave[half:]], drone, noise, 0 * wave, wave[:10]]
    samples = [{"id": "0", "prompt": PROMPT, "audio": clip, "sample_rate": 16_000} for clip in clips]
    whole, *spoilt = Rewards([reward], torch.device("cpu")).score(samples)
    (heard,) = whole["heard"].values()
    assert [pitch % 12 for _, _, pitch in heard] == [note.pitch % 12 for note in TUNE]
    assert whole["reward"] > 0.9 and max(one["reward"] for one in spoilt[:2]) < 0.25
    assert [one["reward"] for one in spoilt[2:]] == [0] * 4


@pytest.mark.parametrize(("prompt", "cause"), [("C F", "needs a tempo"), ("[fast]\nC H7", "no major or minor")])
def test_a_prompt_that_the_rule_cannot_read_is_refused(prompt, cause):
    with pytest.raises(UserError, match=cause):
        Rewards(["melody"], torch.device("cpu")).score([{"id": "0", "prompt": prompt}])


def test_a_drone_is_a_flaw_and_real_music_and_speech_have_none(real_data):
    time = np.arange(64_000) / 16_000
    chord = sum(np.sin(2 * np.pi * hertz * time) for hertz in (220, 277, 330)) / 3
    assert flaw_of({"audio": chord, "sample_rate": 16_000}, 2) == "drone"
    for path in [*(real_data / "music").glob("*.ogg"), *sorted((real_data / "sentences").rglob("*.ogg"))[:20]]:
        wave, rate = soundfile.read(path, frames=30 * 24_000)
        assert all(flaw_of({"audio": part, "sample_rate": rate}, 30) != "drone" for part in np.array_split(wave, 3))


def test_under_quality_a_clip_that_stops_early_never_wins(tmp_path):
    torch.manual_seed(0)
    save_quality()
    rng, rows = np.random.default_rng(0), []
    for prompt in range(6):
        wave = np.sin(rng.integers(2, 20, 8).repeat(2000).cumsum() / 40) * 0.5
        for length in (6000, 16_000):
            soundfile.write(f"{prompt}_{length}.wav", wave[:length], 16_000)
            rows.append({"prompt": str(prompt), "file_name": f"{prompt}_{length}.wav"})
    for _ in range(2):  # the second time from the stored scores
        run("rank.py", samples=write_jsonl(tmp_path / "samples.jsonl", rows), reward="quality:quality")
        assert [pair["chosen_audio"][-9:] for pair in read_jsonl("pairs.jsonl")] == ["16000.wav"] * 6
    heard = np.reshape([score["measures"]["quality:quality"] for score in read_jsonl("scores.jsonl")], (6, 2))
    assert (heard[:, 0] > heard[:, 1]).any()  # which the judge alone would have chosen

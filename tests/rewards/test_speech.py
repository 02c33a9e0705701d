"""The judges of speech, with their real weights and on real recordings."""

import csv
import json
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers

from bench.judges import equal_error_rate, spoilings
from tests.helpers import _call, read_jsonl, refused, run, tone, write_jsonl
from tests.peers import save_deaf_listeners
from utils.audio.recordings import Clip, read_recording
from utils.errors import UserError
from utils.rewards.judge import flaw_of
from utils.rewards.judges import Rewards
from utils.rewards.recogniser import Recogniser, _pieces
from utils.rewards.voices import speaker_embedder
from utils.rewards.words import normalised

CPU = torch.device("cpu")
RATE = 16_000
TINY = "openai/whisper-tiny"
CANOE = "It was a large canoe."


def clip(wave, prompt="", **fields):
    return {"id": "0", "prompt": prompt, "audio": wave, "sample_rate": RATE, **fields}


def rows_in(folder):
    with (folder / "metadata.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def said(real_data):
    names = {row["text"]: row["file_name"] for row in rows_in(real_data / "sentences")}
    return lambda text: read_recording(Clip(real_data / "sentences" / names[text]), RATE)


@pytest.fixture
def deaf():
    save_deaf_listeners()


def test_flaws():
    rng = np.random.default_rng(0)
    sound, room = np.sin(np.arange(RATE) / 5), rng.normal(0, 0.02, 3 * RATE)
    cases = [
        (np.r_[sound, room[:RATE], sound, room[: int(1.5 * RATE)]], None),
        (sound / 100, None),
        *(
            (wave, "long silence")
            for wave in (np.r_[sound, room], np.r_[room, sound], np.r_[sound, 0 * room + 0.5, sound])
        ),
        *((wave, "empty") for wave in (sound[:0], sound[:800], 0 * sound)),
    ]
    assert [flaw_of(clip(wave), 2) for wave, _ in cases] == [flaw for _, flaw in cases]
    assert flaw_of(clip(np.r_[sound, room]), 4) is None
    assert flaw_of(clip(sound, is_cut=True), 2) == "cut off"


def test_a_long_clip_is_cut_where_it_is_quiet_and_loses_nothing():
    wave = np.sin(np.arange(70 * RATE) / 5)
    for second in (22, 47):
        wave[second * RATE : int((second + 0.3) * RATE)] = 0
    pieces = list(_pieces(wave, at_pauses=True))
    assert [len(piece) / RATE for piece in pieces] == pytest.approx([22.15, 25, 22.85], abs=0.15)
    assert np.array_equal(np.concatenate(pieces), wave)


@pytest.mark.download
def test_each_spoiling_lowers_the_error_rewards_and_capitals_change_nothing(said):
    wave = said(CANOE)
    versions = {"clean": wave} | spoilings(wave, said("I have been doubly baptized."))
    versions["repeated after a pause"] = np.concatenate([wave, np.zeros(RATE, np.float32), wave])
    rewards = Rewards([f"wer:{TINY}", f"cer:{TINY}", f"asr:{TINY}"], CPU)
    samples = [clip(wave, "IT WAS A LARGE CANOE"), *(clip(one, CANOE) for one in versions.values())]
    capitals, clean, *spoiled = rewards.score(samples)
    assert capitals["rewards"] == pytest.approx(clean["rewards"], abs=1e-4)
    for name, peer in ((f"wer:{TINY}", jiwer.wer), (f"cer:{TINY}", jiwer.cer)):
        assert clean["rewards"][name] == 0
        for sample in spoiled:
            heard = sample["heard"][TINY].lower().replace(".", "").replace(",", "")
            penalty = 5 if "flaw" in sample else 0
            assert sample["rewards"][name] == pytest.approx(-peer("it was a large canoe", heard) - penalty)
            assert sample["rewards"][name] < 0


@pytest.mark.download
def test_a_transcript_is_that_of_transformers_own_pipeline_in_the_language_that_is_set(said):
    wave = said(CANOE)
    pipeline = transformers.pipeline("automatic-speech-recognition", TINY)
    german = Recogniser(TINY, CPU, language="German")
    expected = pipeline(wave, generate_kwargs={"language": "de", "num_beams": 1, "max_new_tokens": 44})["text"]
    assert german.transcribe([wave]) == [expected.strip()]
    assert normalised("Mr. Grey's twenty-one colours!", Recogniser(TINY, CPU)) == "mister gray is 21 colors"
    with pytest.raises(UserError, match="language=klingon is unknown"):
        Recogniser(TINY, CPU, language="klingon")


@pytest.mark.parametrize(
    ("language", "text", "heard", "words", "characters"),
    [
        ("en-us", "(Well) um, [we] <go>", "Well, um, we go.", (0, 4), (0, 13)),
        ("en-us", "(Oh dear) we go", "We go.", (2, 4), (7, 12)),
        ("de", "Zwanzig Euro, dreißig (alte) Bücher", "20 €, 30 alte Bücher.", (0, 5), (0, 33)),
        ("de", "schön", "schon", (1, 1), (1, 5)),
        ("hi", "मिल", "माल", (1, 1), (1, 3)),
        ("ja", "やまとかわ", "やま、と かめ。", (1, 5), (1, 5)),
    ],
)
def test_errors_are_counted_in_the_samples_language(deaf, monkeypatch, language, text, heard, words, characters):
    monkeypatch.setattr(Recogniser, "transcribe", lambda self, waves: [heard] * len(waves))
    sample = clip(np.sin(np.arange(RATE) / 5), text, language=language)
    (scored,) = Rewards(["wer:ctc", "cer:ctc"], CPU).score([sample])
    assert scored["measures"] == {"wer:ctc": words, "cer:ctc": characters}


def test_a_flawed_sample_lies_below_the_worst_sound_one(deaf):
    noise = np.random.default_rng(0).normal(0, 0.1, 2 * RATE).astype(np.float32)
    soundfile.write("voice.wav", noise, RATE)
    rewards = Rewards(["wer:ctc", "cer:ctc", "speaker:xvector"], CPU)
    heard = rewards.score([clip(noise, "a", reference_audio="voice.wav")])[0]["heard"]["ctc"]
    samples = [
        clip(np.r_[noise, np.sin(np.arange(35 * RATE) ** 1.2 / 50)], "q"),
        clip(noise, heard, is_cut=True),
        clip(np.pad(noise, (0, 3 * RATE)), heard),
        clip(noise[:0], heard),
    ]
    worst, *flawed = rewards.score([sample | {"reference_audio": "voice.wav"} for sample in samples])
    assert worst["measures"]["cer:ctc"].n_errors > 10 and "flaw" not in worst
    assert flawed[0]["measures"]["speaker:xvector"] == pytest.approx(1, abs=1e-3)
    for name in rewards.weights:
        assert max(sample["rewards"][name] for sample in flawed) < worst["rewards"][name]


def test_wrong_input_for_speech_is_named(deaf):
    samples = write_jsonl(Path("s.jsonl"), [{"prompt": "", "file_name": tone(Path("a.wav"), 200, 0.5)}])
    assert "sample 0 has no words" in refused("rank.py", samples=samples, reward="wer:ctc")
    assert "reference_audio" in refused("rank.py", samples=samples, reward="speaker:xvector")
    assert "no x-vector head" in refused("rank.py", samples=samples, reward="speaker:ctc")
    assert "Audiobox" in refused("rank.py", samples=samples, reward="quality:ctc")


def test_a_spreadsheets_false_is_no_cut(deaf):
    tone(Path("a.wav"), 200, 0.5)
    Path("s.csv").write_text("prompt,file_name,is_cut\ncat,a.wav,FALSE\ncat,a.wav,TRUE\ncat,a.wav,\n")
    assert "1 of 3 samples are flawed" in run("rank.py", samples="s.csv", reward="wer:ctc")


def test_a_sample_keeps_the_voice_of_its_prompt(deaf, audio):
    Path("in").mkdir()
    for name, pitch in (("a", 200), ("b", 900)):
        tone(Path(f"in/{name}.wav"), pitch, 0.3)
    Path("in/prompts.csv").write_text("prompt,reference_audio,speaker_audio\ncat,a.wav,\ncat,,b.wav\n")
    run("sample.py", checkpoint=audio / "run", prompts="in/prompts.csv", num_samples=2, out_dir="s")
    followed, _, judged, _ = read_jsonl("s/samples.jsonl")
    assert Path(followed["reference_audio"]).samefile("in/a.wav") and "context_codes" in followed
    assert Path(judged["speaker_audio"]).samefile("in/b.wav") and "context_codes" not in judged
    assert "2 pairs" in run("rank.py", samples="s", reward="speaker:xvector")


def test_speaker_tells_real_voices_apart_whatever_the_batch_and_the_loudness(real_data):
    rows = [row for row in rows_in(real_data / "speakers") if row["split"] == "val"][::3]
    waves = [read_recording(Clip(real_data / "speakers" / row["file_name"]), RATE) for row in rows]
    embed = speaker_embedder("resemblyzer", CPU)
    embeddings = embed(waves)
    assert equal_error_rate(embeddings, [row["speaker"] for row in rows]) < 0.15
    torch.testing.assert_close(embed([waves[5] / 10])[0], embeddings[5], atol=1e-3, rtol=0)
    assert embed([np.zeros(0, np.float32), np.zeros(99, np.float32)]).isfinite().all()


@pytest.mark.download
def test_quality_equals_metas_own_package_and_hears_noise(real_data, said):
    rewards = Rewards(["quality"], CPU)
    (rated,) = rewards.score([{"id": "0", "file_name": "VCTK_p229_157/prop_13.flac"}], real_data / "ratings")
    assert rated["reward"] == pytest.approx(5.40063, abs=1e-3)  # audiobox-aesthetics 0.0.4, with no padding
    wave = said(CANOE)
    noisy = wave + np.random.default_rng(0).normal(0, wave.std() / 2, len(wave))
    clean, spoiled, empty = (one["reward"] for one in rewards.score([clip(wave), clip(noisy), clip(wave[:0])]))
    assert clean > spoiled + 1 and spoiled >= 1 > empty


def test_evaluate_gives_the_table_with_jiwers_rates_of_the_whole_set(deaf, audio, pretrain):
    run("train_pretrain.py", **pretrain)
    texts = ["a cat", "tact", "at a cat act"]
    rows = [{"text": text, "file_name": str(audio / f"{i}.wav")} for i, text in enumerate(texts)]
    models = {
        "checkpoint": audio / "run",
        "baseline": pretrain["out_dir"],
        "num_samples": 2,
        "out_dir": "e",
        "cut_prompts": True,
    }
    asked = {"prompts": write_jsonl(Path("val.jsonl"), rows), "reward": "wer:ctc,cer:ctc,speaker:xvector"}
    _, output, table = _call("evaluate.py", [], models | asked)
    result = json.loads(output)
    assert result["side_by_side"]["rewards"].keys() == set(asked["reward"].split(","))
    speech = result["speech"]
    normalise = partial(normalised, recogniser=Recogniser("ctc", CPU))
    for source in ("checkpoint", "baseline", "real recordings", "codec round trips"):
        clips = read_jsonl(Path("e", source.replace(" ", "_"), "samples.jsonl"))
        transcripts = [one["prompt"] for one in clips], [normalise(one["heard"]["ctc"]) for one in clips]
        assert speech[source]["wer:ctc"]["value"] == pytest.approx(jiwer.wer(*transcripts))
        assert speech[source]["cer:ctc"]["value"] == pytest.approx(jiwer.cer(*transcripts))
        assert ("speaker:xvector" in speech[source]) == (source != "real recordings")
        assert f"| {source} " in table
    ours, theirs, change = (speech[row]["cer:ctc"] for row in ("checkpoint", "baseline", "checkpoint - baseline"))
    assert change["interval"][0] <= change["value"] == pytest.approx(ours["value"] - theirs["value"])
    stored = json.loads(run("evaluate.py", checkpoint=audio / "run", prompts=audio / "pairs", reward="cer:ctc"))
    assert list(stored["speech"]) == ["checkpoint", "codec round trips"]

"""A voice as one named file, and behind OpenAI's own client."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import openai
import pytest
import soundfile
import soxr

import nanopref
from tests.helpers import refused, run, spawn
from utils.audio.playback import at_speed

TEXT = "abca. dabc. cab."


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_changes_the_length_and_not_the_pitch(speed):
    tone = np.sin(2 * np.pi * 440 * np.arange(48_000) / 16_000).astype(np.float32) / 2
    wave = np.concatenate([*at_speed(np.array_split(tone, 7), 16_000, speed)])
    assert len(wave) == pytest.approx(len(tone) / speed, rel=0.05)
    assert np.abs(np.fft.rfft(wave)).argmax() * 16_000 / len(wave) == pytest.approx(440, abs=5)


def test_sample_writes_one_named_file_again_and_again_and_over_no_other(voice, text):
    said = {"checkpoint": voice / "run", "output": "said/it.wav"}
    run("sample.py", **said, prompt="ab")
    run("sample.py", **said, prompt=TEXT)
    (expected,) = nanopref.load(voice / "run").generate(TEXT)
    np.testing.assert_allclose(soundfile.read("said/it.wav")[0], expected["audio"], atol=1e-4)
    run("sample.py", **said, prompt=TEXT, speed=2)
    assert soundfile.info("said/it.wav").frames == pytest.approx(len(expected["audio"]) / 2, rel=0.1)
    assert [path.name for path in Path().rglob("*")] == ["said", "it.wav"]

    soundfile.write("said/it.wav", np.zeros(10), 8000)
    assert "in the way" in refused("sample.py", **said, prompt="ab")
    assert "one sample" in refused("sample.py", **said, prompt="ab", num_samples=2)
    assert "no output is given" in refused("sample.py", checkpoint=voice / "run", prompt="ab", speed=2)
    assert "makes no sound" in refused("sample.py", checkpoint=text / "run", output="text.wav")


@pytest.fixture
def client(voice):
    server = spawn("serve.py", fresh=True, checkpoint=voice / "run", port=0)
    try:
        url = re.search(r"http://127\.0\.0\.1:\d+/v1", line := server.stdout.readline())
        assert url, line + server.stdout.read()
        yield openai.OpenAI(base_url=url[0], api_key="none", max_retries=0)
    finally:
        server.kill()


def test_the_server_answers_openais_client(client, voice):
    def speak(text=TEXT, **options):
        return client.audio.speech.create(model="tts-1", voice="alloy", input=text, **options).content

    (sample,) = nanopref.load(voice / "run").generate(TEXT)
    expected = soxr.resample(sample["audio"], sample["sample_rate"], 24_000)
    asked = {"model": "tts-1", "voice": "alloy", "input": TEXT, "response_format": "pcm"}
    with client.audio.speech.with_streaming_response.create(**asked) as response:
        assert response.headers["Transfer-Encoding"] == "chunked"
        pcm = response.read()
    wave = np.frombuffer(pcm, "<i2") / 32_768
    assert len(wave) == len(expected) and np.corrcoef(wave, expected)[0, 1] > 0.99

    for options in ({}, {"speed": 2.0}, *({"response_format": name} for name in ("opus", "aac", "flac", "wav"))):
        with av.open(io.BytesIO(speak(**options))) as file:
            seconds = sum(frame.samples / frame.sample_rate for frame in file.decode())
        assert seconds == pytest.approx(len(wave) / 24_000 / options.get("speed", 1), abs=0.15)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: speak(response_format="pcm"), range(12))) == {pcm}

    mistakes = [("a" * 4097, {}, "4096"), ("", {}, "input"), (" ", {}, "nothing to say"), ("ab", {"speed": 9}, "speed")]
    for text, options, named in [*mistakes, ("ab", {"instructions": "Shout"}, "instructions")] * 2:
        with pytest.raises(openai.BadRequestError, match=named):
            speak(text, **options)
    for headers in ({"Host": "elsewhere.example"}, {"Content-Type": "text/plain"}):
        with pytest.raises(openai.APIStatusError) as raised:
            speak(extra_headers=headers)
        assert raised.value.status_code in (400, 415)
    assert speak(response_format="pcm") == pcm

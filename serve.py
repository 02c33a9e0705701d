"""Serve a voice to any client of OpenAI's speech API. The sound is sent as it is made.

$ python serve.py --checkpoint=out/voice/tuned
$ curl localhost:8000/v1/audio/speech --json '{"input": "Hello there."}' --output hello.mp3
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from configurator import NonNegative, Whole, configure

from utils.errors import UserError, exit_on_user_error, require
from utils.gpt.generator import load
from utils.pages.serving import server_of
from utils.pages.speech_api import speech_app

checkpoint: str = "out/voice/tuned"  # a run, model folder or hub id
reference_audio: str | None = None  # a recording of the voice to follow, for a model of several speakers
temperature: NonNegative | None = None  # None: as in sample.py
host: str = "127.0.0.1"  # 0.0.0.0 opens it to the network, and it asks for no key
port: Whole = 8000  # 0: any free one
device: str = "auto"  # auto takes CUDA, then MPS, then the CPU

config = configure(globals())


@exit_on_user_error()
def main() -> None:
    require("av", "serve.py")
    voice = load(checkpoint, device)
    if not voice.sample_rate:
        raise UserError(f"{checkpoint} makes no sound. Give a voice, such as out/voice/tuned.")
    speak: Callable[[str], Iterator[Any]] = partial(voice.stream, **config.stated(["reference_audio", "temperature"]))
    server = server_of(speech_app(speak, voice.sample_rate), port, host)
    print(f"Serving {checkpoint} at http://{host}:{server.port}/v1. Ctrl-C stops it.", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()

"""OpenAI's /v1/audio/speech, answered by a voice of ours."""

import itertools
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, Literal

import flask
import numpy as np
from pydantic import BaseModel, Field, ValidationError
from werkzeug.exceptions import HTTPException

from ..audio.playback import FASTEST, FORMATS, SLOWEST, at_speed, encoded
from ..errors import UserError

_MAX_CHARACTERS = 4096
_MAX_BODY = 16 * _MAX_CHARACTERS  # bytes: JSON may spend 12 on a character
_MAX_STREAMS = 8
_RATE = 24_000  # which clients assume for pcm


class _Asked(BaseModel, extra="forbid"):
    input: str = Field(min_length=1, max_length=_MAX_CHARACTERS)
    model: str = ""  # clients must send these two, and the server has one of each
    voice: Any = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1.0, ge=SLOWEST, le=FASTEST)
    stream_format: Literal["audio"] = "audio"


def speech_app(speak: Callable[[str], Iterator[np.ndarray]], rate: int) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = _MAX_BODY
    model_lock, streams = threading.Lock(), threading.Semaphore(_MAX_STREAMS)

    def in_turns(text: str) -> Iterator[np.ndarray]:
        """The model is free between pieces, so that a slow client holds up no other."""
        with model_lock:
            pieces = speak(text)
        while True:
            with model_lock:
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece

    @app.post("/v1/audio/speech")
    def speech() -> flask.Response:
        asked = _Asked.model_validate(flask.request.get_json())  # a website can't send JSON without our consent
        if not streams.acquire(blocking=False):
            flask.abort(HTTPStatus.TOO_MANY_REQUESTS, f"{_MAX_STREAMS} requests are under way. Try again later.")

        @flask.after_this_request
        def free_its_place(response: flask.Response) -> flask.Response:
            response.call_on_close(streams.release)
            return response

        chunks = encoded(at_speed(in_turns(asked.input), rate, asked.speed), rate, asked.response_format, _RATE)
        first = next(chunks)  # now, while a mistake can still get its status
        return flask.Response(itertools.chain([first], chunks), mimetype=FORMATS[asked.response_format][2])

    def refusal(message: str | None, status: int = HTTPStatus.BAD_REQUEST) -> tuple[Any, int]:
        return {"error": {"message": message, "type": "invalid_request_error"}}, status

    def faults(error: ValidationError) -> str:
        return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())

    app.register_error_handler(ValidationError, lambda error: refusal(faults(error)))
    app.register_error_handler(UserError, lambda error: refusal(str(error)))
    app.register_error_handler(HTTPException, lambda error: refusal(error.description, error.code))
    return app

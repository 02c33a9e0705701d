"""The listening page's server: blind A/B comparisons on the loopback address."""

import io
import secrets
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

import flask
import funcy
import werkzeug.serving
from pydantic import BaseModel, Field, ValidationError

from ..audio.recordings import Clip, read_at_own_rate, wav_bytes
from ..data.samples import VOICE_FIELDS, Sample, prompt_as_text
from ..errors import UserError
from ..preference.votes import Ballot, Choice
from .serving import server_of

_MAX_BODY = 1000
_Name = Annotated[str, Field(min_length=1, max_length=60)]


class _Posted(BaseModel):
    vote_id: _Name
    listener: _Name
    choice: Choice
    mark: str | None = None
    tab: _Name


def make_server(
    ballot: Ballot, folder: Path, port: int, on_vote: Callable[[], None], next_command: str
) -> werkzeug.serving.BaseWSGIServer:
    _require_recordings(ballot, folder)
    token = secrets.token_urlsafe()
    lock = threading.Lock()
    app = flask.Flask(__name__, static_folder=None, template_folder=".")
    app.config["MAX_CONTENT_LENGTH"] = _MAX_BODY

    @app.get("/")
    def page() -> str:
        return flask.render_template("listening.html", nonce=token)

    @app.get("/state")
    def state() -> dict[str, Any]:
        """With the token, so that an open page outlives a restart."""
        listener, tab = (flask.request.args.get(name, "") for name in ("listener", "tab"))
        with lock:
            shown = ballot.progress(listener) | {"token": token, "samples": ballot.fingerprint}
            if not (sides := ballot.next_for(listener, tab)):
                return shown | {"summary": ballot.summary(), "command": next_command}
            two = [ballot.samples[i] for i in sides]
        return shown | {
            "mark": ballot.mark(sides),
            "prompt": prompt_as_text(two[0]["prompt"]),
            "texts": [None if "file_name" in sample else sample["text"] for sample in two],
            "has_reference": bool(_reference_of(two[0])),
        }

    @app.get("/clip/<mark>/<any(a, b, reference):side>")
    def clip(mark: str, side: str) -> flask.Response:
        """Decoded, so that every browser plays it, and nothing but sound ever leaves."""
        sides = ballot.sides_of(mark) or flask.abort(HTTPStatus.NOT_FOUND)
        with lock:
            sample = ballot.samples[sides[side == "b"]]
        name = _reference_of(sample) if side == "reference" else sample.get("file_name")
        path = folder / (name or flask.abort(HTTPStatus.NOT_FOUND))
        return flask.send_file(io.BytesIO(wav_bytes(*read_at_own_rate(Clip(path)))), "audio/wav")

    @app.post("/vote")
    def vote() -> tuple[Any, HTTPStatus]:
        # Another site can't read the token, and can't send this header without our consent.
        if not secrets.compare_digest(flask.request.headers.get("X-Token", "").encode(), token.encode()):
            flask.abort(HTTPStatus.FORBIDDEN)
        posted = _Posted.model_validate_json(flask.request.data)
        with lock:
            is_saved = ballot.cast(**posted.model_dump())
            try:
                on_vote()
            except OSError as error:  # the vote itself is safe, and the listener mustn't be told otherwise
                print(f"warning: the pairs will be written later, from the votes ({error})", file=sys.stderr)
        return {}, HTTPStatus.OK if is_saved else HTTPStatus.CONFLICT

    @app.after_request
    def guarded(response: flask.Response) -> flask.Response:
        policy = f"default-src 'self'; script-src 'nonce-{token}'; style-src 'unsafe-inline'; frame-ancestors 'none'"
        response.headers.update({"Content-Security-Policy": policy, "Cache-Control": "no-store"})
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    def as_text(status: HTTPStatus) -> Callable[[Exception], flask.Response]:
        return lambda error: flask.Response(str(error), status, mimetype="text/plain")

    app.register_error_handler(ValidationError, as_text(HTTPStatus.BAD_REQUEST))
    app.register_error_handler(UserError, as_text(HTTPStatus.NOT_FOUND))
    app.register_error_handler(OSError, as_text(HTTPStatus.INTERNAL_SERVER_ERROR))
    return server_of(app, port)


def _reference_of(sample: Sample) -> str | None:
    return funcy.some(map(sample.get, VOICE_FIELDS))


def _require_recordings(ballot: Ballot, folder: Path) -> None:
    for name in funcy.keep(ballot.samples[place].get("file_name") for place in funcy.cat(ballot.matchups)):
        path = folder / name
        if not path.is_file() or path.suffix == ".npy" or not path.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{path} is no recording in {folder}, so it can't be played. Sample with a codec.")

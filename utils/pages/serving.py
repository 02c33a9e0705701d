"""What the listening page's server and the speech server share."""

import logging
import socket

import flask
import werkzeug.serving

from ..errors import UserError

LOOPBACK = "127.0.0.1"


def server_of(app: flask.Flask, port: int, host: str = LOOPBACK) -> werkzeug.serving.BaseWSGIServer:
    if host in (LOOPBACK, "localhost"):
        app.config["TRUSTED_HOSTS"] = [LOOPBACK, "localhost"]  # and no name that a website has rebound to it
    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # or it would print every request
    try:
        with socket.create_server((host, port)) as bound:  # werkzeug would exit, with its own message
            return werkzeug.serving.make_server(host, port, app, threaded=True, fd=bound.fileno())
    except (OSError, OverflowError) as error:
        raise UserError(f"Can't listen on port {port} of {host}: {error}. Choose another, or 0 for any.") from None

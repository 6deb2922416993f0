"""Runs the application on uvicorn."""

import socket
import sys

import uvicorn
from starlette.applications import Starlette

from estimators.errors import ConfigError


def run(app: Starlette, host: str, port: int) -> None:
    """Serves until SIGINT or SIGTERM, and then finishes the requests in flight."""
    with listen(host, port) as listener:
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}/v1/models/{app.state.name}"
        print(f"Serving at {url}", file=sys.stderr, flush=True)
        config = uvicorn.Config(app, log_level="warning", access_log=False, server_header=False)
        uvicorn.Server(config).run([listener])


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another `--host` or "
            "`--port`."
        ) from None
    # Connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

"""Running the application on a port."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from convolva.errors import InputError
from convolva.host.console import note, printable
from convolva.serve.app import application
from convolva.serve.limits import Limits
from convolva.tasks.thresholds import Threshold

if TYPE_CHECKING:
    from convolva.model.predictor import Model


def run(
    model: Model,
    host: str = "127.0.0.1",
    port: int = 8000,
    limits: Limits | None = None,
    threshold: Threshold = None,
    proxied: Sequence[str] = (),
) -> None:
    """Serve until interrupted. `proxied` are host names that a proxy on this computer passes on."""
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        name = f"[{address}]" if ":" in address else address
        local = ipaddress.ip_address(address).is_loopback
        # A web page could otherwise point a name of its own at this address, and read the answers.
        app = application(model, limits, threshold, ["localhost", name, host, *proxied] if local else ["*"])
        if not local:
            note("Anyone who can reach this computer can use the model: there is no password and no encryption.")
        print(printable(f"Serving {model.title} at http://{name}:{port}"), flush=True)
        answer_on(listener, app)


def answer_on(listener: socket.socket, app: ASGIApp) -> None:
    """Until interrupted."""
    settings = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=5)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(settings).run([listener])


def listen(host: str, port: int, flags: str = "--host or --port") -> socket.socket:
    """`flags` are those by which the user may choose another place."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Try another {flags}.") from error
    # Connections inherit this. Without it, an answer's body would wait 40 ms behind its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

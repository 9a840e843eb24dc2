"""The listening socket, and the HTTP server with its shutdown."""

import asyncio
import socket
from collections.abc import Callable
from types import FrameType
from typing import override

import uvicorn
from starlette.types import ASGIApp

from mmfruit.errors import InputError

# Seconds for which a shutdown waits for the requests in progress.
_SHUTDOWN_TIMEOUT = 2
# Seconds for which an idle connection stays open.
_KEEP_ALIVE_TIMEOUT = 75
# The page runs only its own files, loads nothing from elsewhere, and cannot be framed.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_RESPONSE_HEADERS = [
    ("Content-Security-Policy", _CONTENT_SECURITY_POLICY),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
]


def create_listener(host: str, port: int) -> socket.socket:
    """Listen on `host` and `port`, where 0 selects a free port. Raise `InputError` if that fails."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"--host {host} --port {port}", f"cannot listen: {cause}") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for the acknowledgment of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """An HTTP server for which SIGINT and SIGTERM are the normal end of `run`.

    Args:
        app: The application.
        on_start: Called when requests are answered and signals are handled.
        on_shutdown: Called when the shutdown begins, to end the requests that wait.
    """

    def __init__(self, app: ASGIApp, on_start: Callable[[], None], on_shutdown: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT,
            headers=_RESPONSE_HEADERS,
        )
        super().__init__(config)
        self._on_start = on_start
        self._on_shutdown = on_shutdown

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_start()

    @override
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again after the shutdown."""
        self.should_exit = True

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_shutdown()
        # Uvicorn's own timeout cancels the requests, and prints a traceback for each.
        asyncio.get_running_loop().call_later(_SHUTDOWN_TIMEOUT, self._abort_connections)
        await super().shutdown(sockets)

    def _abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

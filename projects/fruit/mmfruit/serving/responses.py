"""JSON responses, and errors that reach the client even while it is still sending."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, ExceptionHandler, Message, Receive, Scope, Send

from mmfruit.errors import InputError

# Seconds for which the rest of a rejected request's body is discarded.
_DRAIN_TIMEOUT = 10


def create_json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response with `status` and `headers` whose body is `value` as one line, as `predict` writes it."""
    return Response(json.dumps(value) + "\n", status, headers, "application/json")


def create_overload_error(cause: str) -> HTTPException:
    """Return the error that tells a client to retry, because of `cause`."""
    return HTTPException(503, cause, {"Retry-After": "1"})


async def _create_error_response(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return create_json_response({"error": error.detail}, error.status_code, error.headers)
    return create_json_response({"error": str(error)}, 400)


EXCEPTION_HANDLERS: dict[type[Exception], ExceptionHandler] = dict.fromkeys(
    [HTTPException, InputError, ClientDisconnect], _create_error_response
)


class DrainMiddleware:
    """Sends an error at once, but ends the exchange only when the request's body has arrived.

    Closing a socket with unread data resets the connection, so the client would get a broken pipe and no status.

    Args:
        app: The application.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more_body = True
        is_error = False

        async def receive_message() -> Message:
            nonlocal has_more_body
            message = await receive()
            has_more_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            nonlocal is_error
            if message["type"] == "http.response.start":
                is_error = message["status"] >= 400
            elif is_error and has_more_body and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_TIMEOUT):
                        while has_more_body:
                            await receive_message()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_message, send_message)

"""The routes of the service."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Annotated, Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mmfruit.errors import InputError
from mmfruit.runtime.result_writers import build_result_record
from mmfruit.serving.access import validate_access, validate_host
from mmfruit.serving.detection_queue import DetectionQueue
from mmfruit.serving.images import encode_preview
from mmfruit.serving.line_editor import Lines
from mmfruit.serving.live_view import LiveView
from mmfruit.serving.responses import EXCEPTION_HANDLERS, DrainMiddleware, create_json_response
from mmfruit.serving.uploads import Upload, UploadReceiver
from mmfruit.visualization.palette import select_class_colors

# The page's files, by suffix. `mimetypes` would take them from the Windows registry, where `.js` is often wrong.
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

type _Handler = Callable[[Request], Awaitable[object]]


class _DetectQuery(msgspec.Struct, forbid_unknown_fields=True):
    score: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    name: str = "upload"


class _LiveQuery(msgspec.Struct):
    after: int = 0


class _NamedLine(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(max_length=200)]
    endpoints: list[float]


def create_app(queue: DetectionQueue, live_view: LiveView | None, model_name: str, token: str | None) -> Starlette:
    """Build the ASGI application.

    Args:
        queue: Detects in the uploaded images.
        live_view: The video source, if there is one.
        model_name: The name that the page shows.
        token: The bearer token that clients must send. None admits only requests to a loopback host.

    Returns:
        The application. It answers while `queue` and `live_view` run.
    """
    receiver = UploadReceiver(queue.limits)
    image_api = _ImageApi(queue, receiver, live_view, model_name)
    handlers: list[tuple[str, str, _Handler]] = [
        ("GET", "/health", image_api.get_health),
        ("GET", "/info", image_api.get_info),
        ("POST", "/detect", image_api.detect_image),
        ("POST", "/preview", image_api.preview_image),
    ]
    if live_view:
        live_api = _LiveApi(live_view, receiver)
        handlers += [
            ("GET", "/live", live_api.get_state),
            ("PUT", "/lines", live_api.set_lines),
            ("POST", "/config", live_api.save_config),
        ]
    routes = [_create_api_route(method, path, handler, token) for method, path, handler in handlers]
    for file in files("mmfruit.serving").joinpath("static").iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/{file.name}"
            routes.append(_create_file_route(path, file.read_bytes(), media_type, token))
    return Starlette(routes=routes, middleware=[Middleware(DrainMiddleware)], exception_handlers=EXCEPTION_HANDLERS)


def _create_api_route(method: str, path: str, handler: _Handler, token: str | None) -> Route:
    async def respond(request: Request) -> Response:
        validate_access(request, token)
        return create_json_response(await handler(request))

    return Route(path, respond, methods=[method])


def _create_file_route(path: str, content: bytes, media_type: str, token: str | None) -> Route:
    """The page's files hold no data, and need no token: it is the page that asks for one."""

    async def respond(request: Request) -> Response:
        if not token:
            validate_host(request.headers)
        return Response(content, media_type=media_type)

    return Route(path, respond)


class _ImageApi:
    def __init__(
        self, queue: DetectionQueue, receiver: UploadReceiver, live_view: LiveView | None, model_name: str
    ) -> None:
        self._queue = queue
        self._live_view = live_view
        self._model_name = model_name
        self._receiver = receiver
        # A preview may decode an image at its full size.
        self._preview_lock = asyncio.Lock()

    async def get_health(self, _request: Request) -> object:
        source_status = self._live_view.status if self._live_view else None
        return {"status": "ok", "queue": self._queue.pending_count, "source": source_status}

    async def get_info(self, _request: Request) -> object:
        detector = self._queue.detector
        config_path = self._live_view.line_editor.config_path if self._live_view else None
        return {
            "model": self._model_name,
            "classes": detector.classes,
            "colors": select_class_colors(detector.classes),
            "score": detector.score,
            "limits": self._queue.limits._asdict(),
            "source": self._live_view.source_name if self._live_view else None,
            "config": config_path.name if config_path else None,
        }

    async def detect_image(self, request: Request) -> object:
        query = _parse_query(request, _DetectQuery)
        async with self._receiver.receive_upload(request) as upload:
            return await self._detect_upload(upload, query)

    async def preview_image(self, request: Request) -> object:
        """Browsers cannot show HEIC or TIFF, and differ from the detector in which EXIF orientations they apply."""
        query = _parse_query(request, _DetectQuery)
        async with self._receiver.receive_upload(request) as upload:
            result = await self._detect_upload(upload, query)
            async with self._preview_lock:
                return result | {"preview": await run_in_threadpool(encode_preview, upload.content)}

    async def _detect_upload(self, upload: Upload, query: _DetectQuery) -> dict[str, Any]:
        detections = await asyncio.wrap_future(self._queue.submit_image(upload.content, query.score))
        return build_result_record(upload.name or query.name, detections)


class _LiveApi:
    def __init__(self, live_view: LiveView, receiver: UploadReceiver) -> None:
        self._live_view = live_view
        self._receiver = receiver

    async def get_state(self, request: Request) -> object:
        return await run_in_threadpool(self._live_view.describe, _parse_query(request, _LiveQuery).after)

    async def set_lines(self, request: Request) -> object:
        async with self._receiver.receive_upload(request) as upload:
            self._live_view.line_editor.set_lines(_parse_lines(upload.content))
        return self._live_view.line_editor.describe()

    async def save_config(self, _request: Request) -> object:
        return {"text": await run_in_threadpool(self._live_view.line_editor.save_config)}


def _parse_lines(content: bytes) -> Lines:
    try:
        named_lines = msgspec.json.decode(content, type=list[_NamedLine])
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError("lines", str(error)) from None
    lines = {line.name: line.endpoints for line in named_lines}
    if len(lines) < len(named_lines):
        raise InputError("lines", "expected a different name for each line")
    return lines


def _parse_query[Query](request: Request, query_type: type[Query]) -> Query:
    try:
        return msgspec.convert(dict(request.query_params), query_type, strict=False)
    except msgspec.ValidationError as error:
        raise InputError("query", str(error).replace("`$.", "`").replace(" | null", "")) from None

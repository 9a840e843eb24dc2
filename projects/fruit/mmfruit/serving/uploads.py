"""Receiving a request's body within the limits."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import NamedTuple

from starlette.datastructures import Headers, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from mmfruit.serving.limits import Limits
from mmfruit.serving.responses import create_overload_error

# Seconds within which a request's body must arrive.
_UPLOAD_TIMEOUT = 60


class Upload(NamedTuple):
    """A received file: its bytes, and its name if it was sent as multipart."""

    content: bytes
    name: str | None


class UploadReceiver:
    """Receives uploads. They hold at most `max_queue` times `max_upload_mb` in all, and a stalled one blocks no other.

    Args:
        limits: The service's limits.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._max_byte_count = limits.max_upload_mb * 10**6
        self._total_byte_count = 0

    @asynccontextmanager
    async def receive_upload(self, request: Request) -> AsyncIterator[Upload]:
        """Yield the body of `request`, or its one file if it is multipart. It counts as held until the block ends."""
        byte_count = 0

        async def iter_chunks() -> AsyncGenerator[bytes]:
            nonlocal byte_count
            async for chunk in request.stream():
                byte_count += len(chunk)
                self._total_byte_count += len(chunk)
                self._validate_size(byte_count)
                if self._total_byte_count > self._limits.max_queue * self._max_byte_count:
                    raise create_overload_error("too many large uploads are in progress")
                yield chunk

        self._validate_size(int(request.headers.get("content-length", 0)))
        try:
            async with aclosing(iter_chunks()) as chunks:
                upload = await _read_upload(request.headers, chunks)
            yield upload
        finally:
            self._total_byte_count -= byte_count

    def _validate_size(self, byte_count: int) -> None:
        if byte_count > self._max_byte_count:
            raise HTTPException(413, f"the upload exceeds --max-upload-mb {self._limits.max_upload_mb:g}")


async def _read_upload(headers: Headers, chunks: AsyncGenerator[bytes]) -> Upload:
    try:
        async with asyncio.timeout(_UPLOAD_TIMEOUT):
            if headers.get("content-type", "").lower().startswith("multipart/"):
                return await _read_multipart_file(headers, chunks)
            # Other content types are ignored: curl and urllib label any body as a URL-encoded form.
            return Upload(b"".join([chunk async for chunk in chunks]), None)
    except TimeoutError:
        raise HTTPException(408, f"the upload did not arrive within {_UPLOAD_TIMEOUT} s") from None


async def _read_multipart_file(headers: Headers, chunks: AsyncGenerator[bytes]) -> Upload:
    try:
        form = await MultiPartParser(headers, chunks, max_files=1).parse()
    except MultiPartException as error:
        raise HTTPException(400, f"expected a multipart form with one file: {error.message}") from None
    try:
        # Ignoring it would give a result at another threshold than the client expects.
        if "score" in form:
            raise HTTPException(400, "expected `score` in the query string, got it as a form field")
        for _, value in form.multi_items():
            if isinstance(value, UploadFile):
                return Upload(await value.read(), value.filename)
        raise HTTPException(400, "expected a multipart form with one file, got no part with a filename")
    finally:
        await form.close()

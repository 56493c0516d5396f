"""Requests that are over the limits are refused before they cost time or memory."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from convolva.serve.limits import Limits


class OneFileRoute(APIRoute):
    """A route whose form has one file and a few short fields. The parser keeps up to 1 MB of every part in memory."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_small_form(request: Request) -> Response:
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                raise RequestValidationError([])  # no other body can hold a file, so none is read
            # FastAPI calls this without arguments, and has no setting for them.
            request.form = partial(request.form, max_files=1, max_fields=16, max_part_size=16_384)  # type: ignore[method-assign]
            return await handle(request)

        return handle_small_form if self.body_field else handle


class Admission:
    """ASGI middleware. It refuses a request where its body is read, so that the route's error handlers answer."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app, self._limits, self._admitted = app, limits, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        limits, admitted = self._limits, self._admitted < self._limits.queue
        deadline = asyncio.get_running_loop().time() + limits.upload_seconds
        declared, received = int(Headers(scope=scope).get("content-length", 0)), 0

        def check(size: int) -> None:
            if size > limits.megabytes * 1e6:
                raise HTTPException(413, f"the upload is over the limit of {limits.megabytes:g} MB; shrink the image")

        async def receive_within_limits() -> Message:
            nonlocal received
            check(declared)
            if not admitted:
                raise HTTPException(503, f"{limits.queue} requests are waiting; try again soon", {"Retry-After": "1"})
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"the upload took over {limits.upload_seconds:g} seconds") from None
            received += len(message.get("body", b""))
            check(received)  # a chunked upload declares no length
            return message

        self._admitted += admitted
        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self._admitted -= admitted

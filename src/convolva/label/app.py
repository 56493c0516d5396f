"""The routes. An image is looked up among the pile's and drawn anew, so no other file can be asked for."""

from __future__ import annotations

import io
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from convolva.data.images import UnreadableImage, decode_image
from convolva.errors import InputError
from convolva.host.console import printable
from convolva.label.actions import Action
from convolva.label.features import Extractor
from convolva.label.labeller import Labeller, Outdated
from convolva.label.pile import Pile

SIDES = {"tile": 360, "zoom": 2000}  # the most pixels a side

_FILES = {
    "/": ("convolva.label", "page.html", "text/html"),
    "/page.js": ("convolva.label", "page.js", "text/javascript"),
    "/page.css": ("convolva.label", "page.css", "text/css"),
    "/style.css": ("convolva.report", "style.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class _Order:
    revision: str
    do: Action


def application(pile: Pile, labeller: Labeller, extractor: Extractor, out: Path) -> Starlette:
    def shown(status: int = 200, error: str | None = None) -> Response:
        about = {"folder": printable(pile.folder.name), "file": printable(str(out))}
        work = {"status": printable(extractor.status), "unreadable": len(extractor.unreadable)}
        body = {"view": labeller.view, **about, **work, "error": error and printable(error)}
        return Response(msgspec.json.encode(body), status, _HEADERS, "application/json")

    async def view(_: Request) -> Response:
        return shown()

    async def act(request: Request) -> Response:
        try:
            order = msgspec.json.decode(await request.body(), type=_Order)
            await run_in_threadpool(labeller.act, order.do, order.revision)
        except (InputError, msgspec.DecodeError, UnicodeError) as error:
            return shown(409 if isinstance(error, Outdated) else 422, str(error))
        except OSError as error:
            return shown(503, str(error))
        return shown()

    def image(request: Request) -> Response:
        file, side = pile.images.get(request.query_params.get("name", "")), SIDES.get(request.path_params["size"])
        try:
            return Response(_drawn(file, side), 200, _HEADERS, "image/jpeg") if file and side else Response(None, 404)
        except UnreadableImage:
            return Response(None, 404)

    def static(request: Request) -> Response:
        package, name, kind = _FILES[request.url.path]
        return Response((files(package) / "templates" / name).read_bytes(), 200, _HEADERS, kind)

    routes = [Route("/view", view), Route("/act", act, methods=["POST"]), Route("/image/{size}", image)]
    # A site could otherwise point a name of its own at this address, and so be the same origin.
    guards = [Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"]), Middleware(SameOrigin)]
    return Starlette(routes=[*routes, *(Route(path, static) for path in _FILES)], middleware=guards)


class SameOrigin:
    """Refuses what a browser asks for any other page, one on another port too. A link to `/` may be followed."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._allows(Headers(scope=scope), scope["path"]):
            return await Response("Only the labelling page may ask this.", 403, _HEADERS)(scope, receive, send)
        await self._app(scope, receive, send)

    @staticmethod
    def _allows(headers: Headers, path: str) -> bool:
        own = f"http://{headers['host']}"
        ours = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
        return headers.get("origin", own) == own and (ours or path == "/")


def _drawn(file: Path, side: int) -> bytes:
    """A browser cannot show a TIFF or 16 bits."""
    # A JPEG is decoded at twice what is needed.
    decoded, content = decode_image(file, lambda size: size.within(side // 2)), io.BytesIO()
    decoded.resized(*decoded.header.within(side)).save(content, "jpeg", quality=90, subsampling=0)
    return content.getvalue()

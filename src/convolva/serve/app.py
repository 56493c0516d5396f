"""The routes. An image arrives only as the bytes of an upload: no URL is fetched and no path is opened."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any, get_type_hints

from fastapi import FastAPI, File, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware

from convolva.model.predictor import Model
from convolva.serve.admission import Admission, OneFileRoute
from convolva.serve.lanes import Lanes
from convolva.serve.limits import Limits
from convolva.serve.page import Page
from convolva.serve.uploads import body_of
from convolva.tasks.decoder import Failure, Result
from convolva.tasks.thresholds import Threshold

_HOW = "send an image's file in the multipart field `image`: curl -F image=@photo.jpg"

Upload = Annotated[UploadFile, File(description="An image's file.")]


@dataclass(frozen=True)
class Refusal:
    error: str


def application(
    model: Model, limits: Limits | None = None, threshold: Threshold = None, hosts: Sequence[str] = ("*",)
) -> FastAPI:
    """An ASGI application, to run or to mount in another. `hosts` are the names that it answers to."""
    model.decoder.at(threshold)  # which refuses a wrong one now, and not at each request
    limits = limits or Limits()

    lanes, page = Lanes(model, limits, threshold), Page(model, threshold)
    example = model.example()  # compiles the network before the first request

    # FastAPI's pages of documentation load their scripts from other sites.
    app = FastAPI(title="Convolva", version=version("convolva"), docs_url=None, redoc_url=None)
    app.router.route_class = OneFileRoute
    app.add_middleware(Admission, limits=limits)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts)

    @app.post("/predict", responses=_responses(type(example)))
    async def predict(image: Upload) -> Response:
        """The object that `convolva predict --json` prints. A TIFF stack adds `pages`, with one for each."""
        results = (await lanes.answer(image)).results
        return _json(body_of(results), 422 if isinstance(results[0], Failure) else 200)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "task": model.config.task}

    @app.get("/", include_in_schema=False)
    async def front() -> Response:
        return HTMLResponse(page.html, headers=page.headers)

    @app.get("/state", include_in_schema=False)
    async def state() -> Response:
        """What the page keeps asking, to tell a busy server from one that hangs or has another model now."""
        now = {"model": page.model_id, "unanswered": lanes.unanswered, "megabytes": limits.megabytes}
        return _json({**now, "heading": page.heading}, 200, headers={"Cache-Control": "no-store"})

    @app.post("/draw", include_in_schema=False)
    async def draw(image: Upload) -> Response:
        """The answer as a piece of the page."""
        results, lane = await lanes.answer(image)
        if isinstance(results[0], Failure):
            return HTMLResponse(page.refusal(results[0]), headers=page.headers)
        return HTMLResponse(await lane.show(image, partial(page.drawn, results)), headers=page.headers)

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        advice = f"; {_HOW}" if error.status_code == 400 else ""  # a form that cannot be parsed
        return _json({"error": error.detail.rstrip(".") + advice}, error.status_code, headers=error.headers)

    @app.exception_handler(RequestValidationError)
    async def malformed(*_: object) -> Response:
        return _json({"error": _HOW}, 422)

    return app


def _json(body: dict[str, Any], status: int, **keywords: Any) -> Response:
    """In ASCII, as the command prints it, so that no name can fail to encode."""
    return Response(json.dumps(body), status, media_type="application/json", **keywords)


def _responses(result: type[Result]) -> dict[int | str, dict[str, Any]]:
    refusals = {
        408: "The upload took too long.",
        413: "The upload is too large.",
        422: "There is no image, or it cannot be read, is too large, or has values that do not suit the model.",
        503: "The queue is full.",
    }
    # Its fields alone: a subclass would also have what only the constructor takes, which has no schema.
    hints = get_type_hints(result)
    keys = [
        (one.name, hints[one.name], field(default=one.default))
        for one in fields(result)
        if one.name not in ("frame", "time")
    ]
    pages = "pages", list[dict[str, Any]] | None, field(default=None)
    answer = make_dataclass(result.__name__, [*keys, pages], namespace={"__doc__": result.__doc__}, kw_only=True)
    return {200: {"model": answer}, **{code: {"model": Refusal, "description": why} for code, why in refusals.items()}}

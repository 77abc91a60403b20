"""The HTTP application, and how errors leave it."""

import logging
from typing import Any

from litestar import Litestar, Request, Response, get
from litestar.di import Provide
from litestar.exceptions import HTTPException
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin

import dibs
from dibs.model import limits
from dibs.model.errors import DibsError, InvalidError, NotFoundError, to_json
from dibs.model.shaping import in_plain_words
from dibs.server import booking_routes, job_routes, lease_routes, site_routes
from dibs.server.context import Context

log = logging.getLogger(__name__)


@get("/healthz", tags=["site"])
async def healthz() -> dict[str, str]:
    """Answers while the server is serving."""
    return {"status": "ok"}


def _refuse(request: Request[Any, Any, Any], error: Exception) -> Response[Any]:
    status = error.status_code if isinstance(error, HTTPException) else None
    if isinstance(error, DibsError):
        problem = error
    elif isinstance(error, HTTPException) and error.status_code < 500:
        problem = _from_framework(error)
    elif isinstance(error, RecursionError | UnicodeError):
        problem = InvalidError("the request is nested too deeply, or is not UTF-8")
    else:
        log.error("%s %s failed", request.method, request.url.path, exc_info=error)
        problem = DibsError("internal error", "see server.log")
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(
        to_json(problem),
        status_code=status or problem.http_status,
        media_type="application/json",
        headers=headers,
    )


def _from_framework(error: HTTPException) -> DibsError:
    if error.status_code == 404:
        return NotFoundError("there is no such route", "see /v1/openapi.json")
    if error.status_code == 413:
        return InvalidError(f"the request is larger than {limits.REQUEST_BYTES >> 20} MiB")
    if isinstance(error.extra, list) and error.extra:
        first = error.extra[0]
        if first.get("message") == "'data'":
            return InvalidError("the request has no body")
        key = str(first.get("key", "")).removeprefix("data").lstrip(".")
        return InvalidError(
            in_plain_words(str(first.get("message")) + (f" - at `$.{key}`" if key else ""))[:500]
        )
    return InvalidError(error.detail[:500])


def create(context: Context) -> Litestar:
    return Litestar(
        [healthz, job_routes.router, lease_routes.router, booking_routes.router, site_routes.router],
        dependencies={"context": Provide(lambda: context, sync_to_thread=False)},
        exception_handlers={Exception: _refuse},
        request_max_body_size=limits.REQUEST_BYTES,
        logging_config=None,
        openapi_config=OpenAPIConfig(
            title="dibs",
            version=dibs.__version__,
            description="An error is `{code, message, hint}`. Sizes are bytes, and CPU is in cores.",
            # Everything under this path is the framework's, and it answers unknown routes there in HTML.
            path="/v1/openapi.json",
            use_handler_docstrings=True,
            render_plugins=[JsonRenderPlugin()],
        ),
    )

"""Builds the HTTP application from all the routers, and turns exceptions into JSON errors."""

import logging
from typing import Any

from litestar import Litestar, Request, Response, get
from litestar.di import Provide
from litestar.exceptions import HTTPException
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from litestar.plugins import PluginProtocol

import dibs
from dibs.model import limits
from dibs.model.errors import DibsError, InvalidError, NotFoundError, to_json
from dibs.model.text.validation import in_plain_words
from dibs.server.admin import config_routes, quota_routes, token_routes, user_routes
from dibs.server.admin import routes as admin_routes
from dibs.server.api import auth
from dibs.server.audit import routes as audit_routes
from dibs.server.claims import booking_routes, lease_routes
from dibs.server.files import routes as file_routes
from dibs.server.fleet import routes as fleet_routes
from dibs.server.history import routes as history_routes
from dibs.server.jobs import function_routes, interactive_routes
from dibs.server.jobs import routes as job_routes
from dibs.server.jobs.bulk import task_listing
from dibs.server.jobs.bulk.large_specs import RequestWithJobs
from dibs.server.logs import routes as log_routes
from dibs.server.monitoring import routes as monitoring_routes
from dibs.server.notify import routes as notify_routes
from dibs.server.peers import routes as peer_routes
from dibs.server.process.state import RequestContext, ServerProcess
from dibs.server.remote_execution import routes as build_routes
from dibs.server.stats import routes as stats_routes
from dibs.server.tunnels import routes as tunnel_routes

log = logging.getLogger(__name__)


@get("/healthz", tags=["site"])
async def healthz() -> dict[str, str]:
    """Check that the server is up.

    This route needs no token.
    """
    return {"status": "ok"}


def _error_response(request: Request[Any, Any, Any], error: Exception) -> Response[Any]:
    status = error.status_code if isinstance(error, HTTPException) else None
    if isinstance(error, DibsError):
        problem = error
    elif isinstance(error, HTTPException) and error.status_code < 500:
        problem = _from_framework(error)
    elif isinstance(error, HTTPException) and "disconnected" in error.detail:
        problem = InvalidError("the request was cut short")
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


def _context(request: Request[Any, Any, Any]) -> RequestContext:
    context: RequestContext = request.state.context
    return context


class _App(Litestar):
    @staticmethod
    def _get_default_plugins(plugins: list[PluginProtocol]) -> list[PluginProtocol]:
        """Adds no plugins. Litestar would load pydantic if installed, which slows a start by a sixth."""
        return plugins


def create(process: ServerProcess) -> auth.AuthMiddleware:
    modules = (
        job_routes,
        interactive_routes,
        log_routes,
        lease_routes,
        booking_routes,
        admin_routes,
        config_routes,
        fleet_routes,
        token_routes,
        user_routes,
        history_routes,
        quota_routes,
        file_routes,
        peer_routes,
        function_routes,
        task_listing,
        tunnel_routes,
        monitoring_routes,
        audit_routes,
        notify_routes,
        stats_routes,
        build_routes,
    )
    app = _App(
        [healthz, *(router for module in modules for router in module.routers)],
        dependencies={"context": Provide(_context, sync_to_thread=False)},
        guards=[auth.check_role],
        exception_handlers={Exception: _error_response},
        request_class=RequestWithJobs,
        request_max_body_size=limits.REQUEST_BYTES,
        logging_config=None,
        openapi_config=OpenAPIConfig(
            title="dibs",
            version=dibs.__version__,
            description="An error is `{code, message, hint}`. Sizes are bytes, and CPU is in cores. "
            "A route's security requirement lists the roles that may use it.",
            components=Components(security_schemes={auth.SCHEME: SecurityScheme("http", scheme="bearer")}),
            # Everything under this path is the framework's, and it answers unknown routes there in HTML.
            path="/v1/openapi.json",
            use_handler_docstrings=True,
            render_plugins=[JsonRenderPlugin()],
        ),
    )
    return auth.AuthMiddleware(app, process)

"""The ASGI app: its routes, and what every request passes through on its way to a page."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl

import psycopg
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from pgflowq import errors
from pgflowq.api.app import App
from pgflowq.api.internals import client_of
from pgflowq.client.client import Client
from pgflowq.dashboard.access import Access
from pgflowq.dashboard.pages import (
    overview,
    payloads,
    queues,
    run,
    runs,
    sessions,
    workers,
    workflows,
)
from pgflowq.dashboard.request_context import RETRY_SECONDS, RequestContext
from pgflowq.db.url import DatabaseUrl

Page = Callable[[RequestContext], Response]

_PAGES: dict[str, Page] = {
    "/": overview.show,
    "/runs": runs.show,
    "/runs/{run_id}": run.show,
    "/runs/{run_id}/preview": payloads.preview,
    "/runs/{run_id}/download": payloads.download,
    "/queues": queues.show,
    "/queues/dead-letters": queues.show_dead_letters,
    "/queues/set-aside": queues.show_dead_letters,  # Its former address.
    "/workers": workers.show,
    "/workflows": workflows.show,
    "/workflows/firings": workflows.show_one,
    "/releases": workflows.show_releases,
    "/ping": lambda ctx: Response(status_code=204),
    # Whoever is not signed in gets the form, here as on every page.
    "/sign-in": sessions.go_home,
    "/sign-out": sessions.go_home,
}
_ACTIONS: dict[str, Page] = {
    "/runs/{run_id}/cancel": run.cancel,
    "/runs/{run_id}/retry": run.retry,
    "/runs/{run_id}/signal": run.signal,
    "/queues/pause": queues.pause,
    "/queues/resume": queues.resume,
    "/queues/replay": queues.replay,
    "/queues/discard": queues.discard,
    "/workflows/run": workflows.run_now,
    "/workflows/pause": workflows.pause,
    "/workflows/resume": workflows.resume,
}
_SESSION_ACTIONS: dict[str, Page] = {"/sign-in": sessions.sign_in, "/sign-out": sessions.sign_out}

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_STATUS_BY_ERROR: dict[type[Exception], int] = {
    errors.DefinitionError: 400,
    errors.PayloadError: 400,
    errors.QueueError: 400,
    errors.RunNotFound: 404,
    errors.RunStateError: 409,
}
_LARGEST_FORM_BYTES = 1_000_000


def create_app(
    database_url: DatabaseUrl | None = None,
    *,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    behind_login: bool = False,
    read_only: bool = False,
) -> Starlette:
    """The dashboard as an ASGI app, to serve or to mount under any path.

    It serves only its own machine unless it has a `token`, or `behind_login` says that your site
    decides who gets in. It answers to addresses, `localhost` and the names in `allowed_hosts`.
    """
    dashboard = _Dashboard(
        client_of(App(database_url)), Access(token, allowed_hosts, behind_login, read_only)
    )
    posts = _ACTIONS | _SESSION_ACTIONS
    return Starlette(
        routes=[
            *(dashboard.route(path, page, "GET") for path, page in _PAGES.items()),
            *(dashboard.route(path, action, "POST") for path, action in posts.items()),
            Mount("/static", _RevalidatedFiles(directory=Path(__file__).with_name("static"))),
        ],
        exception_handlers={
            HTTPException: dashboard.explain,
            errors.PgflowqError: dashboard.explain,
            psycopg.errors.QueryCanceled: dashboard.explain,
        },
        lifespan=dashboard.lifespan,
    )


class _Dashboard:
    def __init__(self, client: Client, access: Access) -> None:
        self._client = client
        self._access = access

    def route(self, path: str, page: Page, method: str) -> Route:
        async def endpoint(request: Request) -> Response:
            ctx = RequestContext(request, self._client, self._access)
            self._access.check_origin(request)
            if method == "POST":
                ctx.form = await _read_form(request)
            is_open_to_all = method == "POST" and path in _SESSION_ACTIONS
            serve = page if is_open_to_all else partial(self._serve, page)
            response = await run_in_threadpool(serve, ctx)
            response.headers.update(_HEADERS)
            return response

        return Route(path, endpoint, methods=[method])

    def _serve(self, page: Page, ctx: RequestContext) -> Response:
        is_action = ctx.request.method == "POST"
        if not sessions.is_signed_in(ctx):
            return sessions.ask_for_token(ctx)
        if is_action and self._access.read_only:
            raise HTTPException(403, "This dashboard is read-only.")
        ctx.check_database()
        if is_action:
            return page(ctx)
        # A page, unlike an action, may be tried again on a fresh connection.
        return ctx.database.retry(lambda: page(ctx), RETRY_SECONDS)

    def explain(self, request: Request, error: Exception) -> Response:
        cause = None
        if isinstance(error, errors.DatabaseUnavailable):
            status, message, cause = 503, "The database is unavailable.", str(error)
        elif isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, psycopg.errors.QueryCanceled):
            status, message = 503, "The database took too long. Choose a shorter span of time."
        else:
            status, message = _STATUS_BY_ERROR.get(type(error), 503), str(error)
        context = {
            "title": HTTPStatus(status).phrase,
            "message": message,
            "cause": cause,
            "awaits_database": cause is not None and request.method == "GET",
        }
        response = RequestContext(request, self._client, self._access).render(
            "error.html", context, status
        )
        response.headers.update(_HEADERS)
        return response

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        self._client.close()


class _RevalidatedFiles(StaticFiles):
    """Left to guess, a browser would keep the scripts of the last version past an upgrade."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["cache-control"] = "no-cache"
        return response


async def _read_form(request: Request) -> dict[str, str]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LARGEST_FORM_BYTES:
            raise HTTPException(
                413,
                f"A form may hold {_LARGEST_FORM_BYTES:,} bytes. "
                "Send a larger payload from Python or the command line.",
            )
    return dict(parse_qsl(body.decode(errors="replace")))

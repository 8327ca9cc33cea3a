"""Signing in with the token, and out again."""

from __future__ import annotations

from starlette.responses import RedirectResponse, Response

from pgflowq.dashboard.access import SESSION_SECONDS, cookie_name
from pgflowq.dashboard.request_context import RETRY_SECONDS, RequestContext
from pgflowq.errors import PgflowqError

_NOT_RECORDED = (
    "You are signed out, but the database did not record it. A copy of your cookie would still "
    "work in another dashboard process, or after a restart. Changing the token ends every session."
)
_WRONG_LINK = "That link does not have the token. The dashboard prints a new link when it starts."


def is_signed_in(ctx: RequestContext) -> bool:
    if not ctx.access.needs_session(ctx.request):
        return True
    if not (session := ctx.access.session_of(ctx.request)):
        return False
    statement = "select 1 from pgflowq.ended_dashboard_sessions where session_id = %s"
    return not ctx.database.fetch(statement, [session.id], RETRY_SECONDS)


def go_home(ctx: RequestContext) -> Response:
    return ctx.redirect("/")


def ask_for_token(ctx: RequestContext, problem: str | None = None) -> Response:
    """Show the sign-in form at the requested address. Signing in then leads back to that page."""
    address = ctx.request.url
    asked_for = f"{address.path}?{address.query}".rstrip("?")
    # Signing in must not lead back to an action, nor to a link with a wrong token.
    destination = ctx.form.get("next", "") if problem or ctx.request.method == "POST" else asked_for
    response = ctx.render("sign_in.html", {"problem": problem, "next": destination}, 401)
    response.headers["www-authenticate"] = "Bearer"
    return response


def sign_in(ctx: RequestContext) -> Response:
    if not ctx.access.is_token(ctx.form.get("token", "")):
        return ask_for_token(ctx, "That is not the token.")
    return _start_session(ctx)


def sign_in_by_link(ctx: RequestContext) -> Response:
    """Answer the link that `pgflowq dashboard` prints, and take its token out of the address."""
    token = ctx.request.query_params.get("token", "")
    if ctx.access.is_token(token):
        return _start_session(ctx)
    if token and not is_signed_in(ctx):
        return ask_for_token(ctx, _WRONG_LINK)
    return go_home(ctx)


def _start_session(ctx: RequestContext) -> Response:
    home, destination = ctx.url("/"), ctx.form.get("next", "")
    is_our_page = destination.startswith(home) and destination[len(home) :][:1].isalpha()
    response = RedirectResponse(destination if is_our_page else home, 303)
    response.set_cookie(
        cookie_name(ctx.request),
        ctx.access.new_session(),
        max_age=SESSION_SECONDS,
        path=home,
        secure=ctx.request.url.scheme == "https",
        httponly=True,
        samesite="lax",
    )
    return response


def sign_out(ctx: RequestContext) -> Response:
    response = go_home(ctx)
    if session := ctx.access.session_of(ctx.request):
        statement = "select pgflowq.end_dashboard_session(%s, to_timestamp(%s))"
        try:
            ctx.database.fetch(statement, session, RETRY_SECONDS)
        except PgflowqError as error:
            ctx.access.end_session(session)
            response = ask_for_token(ctx, f"{_NOT_RECORDED} The cause: {error}")
    response.delete_cookie(cookie_name(ctx.request), path=ctx.url("/"))
    return response

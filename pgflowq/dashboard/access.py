"""Who may see the dashboard, and who may act through it."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import secrets
import time
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from itsdangerous import BadData, URLSafeSerializer
from starlette.exceptions import HTTPException
from starlette.requests import Request

from pgflowq.errors import ConfigurationError

SESSION_SECONDS = 7 * 24 * 3600

_COOKIE_PREFIX = "pgflowq_session"
_SHORTEST_TOKEN = 16


class Session(NamedTuple):
    """One sign-in. Its id is not a secret, because a cookie is accepted only with a signature."""

    id: str
    expires_at: int


class Access:
    """The rules of one dashboard. The arguments are those of `create_app`."""

    def __init__(
        self, token: str | None, allowed_hosts: Iterable[str], behind_login: bool, read_only: bool
    ) -> None:
        names = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
        self._token = None if token is None else token.strip().encode()
        # Signed with the token, so that changing the token ends every session.
        self._cookies = URLSafeSerializer(
            self._token or b"", _COOKIE_PREFIX, signer_kwargs={"digest_method": hashlib.sha256}
        )
        self.has_token = token is not None
        self._hosts = {"localhost", *map(_host_name, names)}
        self._ended_sessions: set[Session] = set()
        self.read_only = read_only
        if self._token is not None and len(self._token) < _SHORTEST_TOKEN:
            raise ConfigurationError(
                f"The dashboard's token must have at least {_SHORTEST_TOKEN} characters, or it "
                "could be guessed. `openssl rand -hex 24` makes one."
            )
        if None in self._hosts:
            raise ConfigurationError(
                f"Allowed hosts are names such as ops.example.com, which not all of {names} are."
            )
        if token is None and not behind_login:
            raise ConfigurationError(
                "The dashboard shows every run's data, so it needs a login. Give create_app() a "
                "token, such as `openssl rand -hex 24` prints, or pass behind_login=True if your "
                "site or a proxy already decides who may reach it."
            )

    def check_origin(self, request: Request) -> None:
        """Refuse a request under the wrong name or from another site."""
        host = _host_name(request.headers.get("host", ""))
        # This stops DNS rebinding, where another site makes its own name resolve to this server.
        # An IP address cannot be rebound, so any is accepted.
        if not (host in self._hosts or _is_address(host)):
            fix = "Name it with --allow-host, or in allowed_hosts."
            raise HTTPException(400, f"The dashboard does not answer to this host name. {fix}")
        if request.method == "POST" and not (_is_same_site(request) or self._has_bearer(request)):
            raise HTTPException(403, "Actions are taken only from the dashboard's own pages.")

    def needs_session(self, request: Request) -> bool:
        return self.has_token and not self._has_bearer(request)

    def session_of(self, request: Request) -> Session | None:
        """The session in the request's cookie, unless it is forged, expired or was ended here."""
        try:
            session = Session(*self._cookies.loads(request.cookies.get(cookie_name(request), "")))
        except BadData:
            return None
        is_over = session.expires_at <= time.time() or session in self._ended_sessions
        return session if self.has_token and not is_over else None

    def end_session(self, session: Session) -> None:
        """Refuse a session in this process from now on."""
        self._ended_sessions.add(session)

    def is_token(self, given: str) -> bool:
        return self._token is not None and hmac.compare_digest(given.strip().encode(), self._token)

    def new_session(self) -> str:
        """Start a session, and return its cookie's value, which does not reveal the token."""
        return self._cookies.dumps([secrets.token_hex(16), int(time.time()) + SESSION_SECONDS])

    def _has_bearer(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and self.is_token(given)


def cookie_name(request: Request) -> str:
    """A name for the session's cookie that no dashboard at another address has.

    A browser sends a cookie to every port of a host, and to every path below the cookie's own.
    """
    address = request.headers.get("host", "") + request.scope.get("root_path", "")
    return f"{_COOKIE_PREFIX}_{hashlib.sha256(address.encode()).hexdigest()[:12]}"


def _is_same_site(request: Request) -> bool:
    # Browsers send Sec-Fetch-Site only to HTTPS and to loopback, but Origin with every POST.
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    return request.headers.get("origin", "").partition("://")[2] == request.headers["host"]


def _host_name(authority: str) -> str | None:
    try:
        parts = urlsplit(f"//{authority}")
    except ValueError:
        return None
    return parts.hostname if parts.netloc == authority and "@" not in authority else None


def _is_address(host: str | None) -> bool:
    try:
        ipaddress.ip_address(host or "")
    except ValueError:
        return False
    return True

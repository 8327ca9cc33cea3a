"""Who may see the dashboard, and who may act through it."""

from __future__ import annotations

import hmac
import ipaddress
import secrets
import time
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from pgflowq.errors import ConfigurationError

SESSION_COOKIE = "pgflowq_session"
SESSION_SECONDS = 7 * 24 * 3600

_SHORTEST_TOKEN = 16


class Session(NamedTuple):
    """One sign-in. Its id is no secret: a cookie also has the id's signature."""

    id: str
    expires_at: int


class Access:
    def __init__(
        self, token: str | None, allowed_hosts: Iterable[str], behind_login: bool, read_only: bool
    ) -> None:
        names = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
        self._token = None if token is None else token.strip().encode()
        self._hosts = {"localhost", *map(_host_name, names)}
        self._local_only = token is None and not behind_login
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
        if names and self._local_only:
            raise ConfigurationError(
                "An allowed host opens the dashboard to other machines, so it needs a token. "
                "Set one, or pass behind_login=True to create_app() if your site guards it."
            )

    @property
    def has_token(self) -> bool:
        return self._token is not None

    def check_origin(self, request: Request) -> None:
        """Refuse a request from the wrong machine, under the wrong name or from another site."""
        host = _host_name(request.headers.get("host", ""))
        # A stranger's page can have its own name resolve to us. It cannot do so with an address.
        if not (host in self._hosts or _address(host)):
            raise HTTPException(
                400,
                "The dashboard does not answer to this host name. "
                "Name it with --allow-host, or in allowed_hosts.",
            )
        if self._local_only and not (request.client and is_loopback(request.client.host)):
            raise HTTPException(403, "Without a token, the dashboard serves only its own machine.")
        if request.method == "POST" and not (_is_same_site(request) or self._has_bearer(request)):
            raise HTTPException(403, "Actions are taken only from the dashboard's own pages.")

    def needs_session(self, request: Request) -> bool:
        return self._token is not None and not self._has_bearer(request)

    def session_of(self, request: Request) -> Session | None:
        """The session in the request's cookie, unless it is forged, expired or was ended here."""
        cookie = request.cookies.get(SESSION_COOKIE, "")
        session_id = cookie.rpartition(".")[0]
        if not (self._token and hmac.compare_digest(cookie.encode(), self._signed(session_id))):
            return None
        session = Session(session_id, int(session_id.partition(".")[0]))
        is_over = session.expires_at <= time.time() or session in self._ended_sessions
        return None if is_over else session

    def end_session(self, session: Session) -> None:
        """Refuse a session in this process from now on."""
        self._ended_sessions.add(session)

    def is_token(self, given: str) -> bool:
        return self._token is not None and hmac.compare_digest(given.strip().encode(), self._token)

    def new_session(self) -> str:
        """A cookie's value. It does not reveal the token, and ends when the token changes."""
        expires_at = int(time.time()) + SESSION_SECONDS
        return self._signed(f"{expires_at}.{secrets.token_hex(16)}").decode()

    def _signed(self, session_id: str) -> bytes:
        assert self._token is not None
        signature = hmac.digest(self._token, session_id.encode(), "sha256")
        return f"{session_id}.{signature.hex()}".encode()

    def _has_bearer(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and self.is_token(given)


def is_loopback(host: str) -> bool:
    address = _address(host)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback if address else host.lower() == "localhost"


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


def _address(host: str | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host or "")
    except ValueError:
        return None

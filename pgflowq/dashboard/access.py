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

SESSION_COOKIE = "pgflowq_session"
SESSION_SECONDS = 7 * 24 * 3600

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
            self._token or b"", SESSION_COOKIE, signer_kwargs={"digest_method": hashlib.sha256}
        )
        self.has_token = token is not None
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

    def check_origin(self, request: Request) -> None:
        """Refuse a request from the wrong machine, under the wrong name or from another site."""
        host = _host_name(request.headers.get("host", ""))
        # This stops DNS rebinding, where another site makes its own name resolve to this server.
        # An IP address cannot be rebound, so any is accepted.
        if not (host in self._hosts or _address(host)):
            fix = "Name it with --allow-host, or in allowed_hosts."
            raise HTTPException(400, f"The dashboard does not answer to this host name. {fix}")
        if self._local_only and not (request.client and is_loopback(request.client.host)):
            raise HTTPException(403, "Without a token, the dashboard serves only its own machine.")
        if request.method == "POST" and not (_is_same_site(request) or self._has_bearer(request)):
            raise HTTPException(403, "Actions are taken only from the dashboard's own pages.")

    def needs_session(self, request: Request) -> bool:
        return self.has_token and not self._has_bearer(request)

    def session_of(self, request: Request) -> Session | None:
        """The session in the request's cookie, unless it is forged, expired or was ended here."""
        try:
            session = Session(*self._cookies.loads(request.cookies.get(SESSION_COOKIE, "")))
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

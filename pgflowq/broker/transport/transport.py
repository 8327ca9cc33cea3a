"""The kombu transport for `pgflowq://` URLs."""

from __future__ import annotations

import importlib
import sys
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from kombu.transport import base

from pgflowq.broker.settings import CONNECTION_ARGUMENTS
from pgflowq.broker.shared import database_url
from pgflowq.broker.tls import libpq_options
from pgflowq.broker.transport.channel import Channel
from pgflowq.broker.transport.connection import Link
from pgflowq.broker.transport.options import read_options
from pgflowq.broker.transport.topology import EXCHANGE_KINDS
from pgflowq.db.url import describe_url
from pgflowq.errors import DatabaseUnavailable


class Transport(base.Transport):
    """Adapts a `Link` to what `kombu.Connection` expects of a transport."""

    Channel = Channel
    driver_type = driver_name = "pgflowq"
    can_parse_url = True
    connection_errors = (DatabaseUnavailable, *base.Transport.connection_errors)
    recoverable_connection_errors = connection_errors
    implements = base.Transport.implements.extend(asynchronous=True, exchange_type=EXCHANGE_KINDS)

    def __init__(self, client: Any, **kwargs: Any) -> None:
        super().__init__(client, **kwargs)
        self.url = _take_url(client)
        _watch_for_workers()

    def driver_version(self) -> str:
        return version("pgflowq")

    def as_uri(self, uri: str, include_password: bool = False, mask: str = "**") -> str:
        if include_password:
            return self.url
        return describe_url(self.url, "pgflowq").replace(":**@", f":{mask}@")

    def establish_connection(self) -> Link:
        client = self.client
        _warn_of_arguments(client, "login_method", "credential_provider", "insist", "heartbeat")
        address = libpq_options(self.url, client.ssl, "broker_use_ssl")
        return Link(client, address, read_options(client.transport_options))

    def verify_connection(self, connection: Link) -> bool:
        return connection.is_open

    def close_connection(self, connection: Link) -> None:
        connection.close()

    def _collect(self, connection: Link | None) -> None:
        """kombu's way to drop a connection that failed, or that came through a fork."""
        if connection:
            connection.close()

    def create_channel(self, connection: Link) -> Any:
        return connection.channel()

    def close_channel(self, channel: Any) -> None:
        channel.close()

    def drain_events(self, connection: Link, timeout: float | None = None) -> None:
        connection.drain_events(timeout)

    def register_with_event_loop(self, connection: Link, loop: Any) -> None:
        connection.join_event_loop(loop)


def _warn_of_arguments(client: Any, *names: str) -> None:
    CONNECTION_ARGUMENTS.warn_of_ignored({name: getattr(client, name, None) for name in names})


def _watch_for_workers() -> None:
    """Have any Celery worker that starts in this process adapted. Plain kombu has none."""
    if "celery" in sys.modules:
        importlib.import_module("celery.signals").worker_init.connect(_adapt_worker)


def _adapt_worker(sender: Any, **_: Any) -> None:
    """The worker's modules are imported only now, since a producer has no use for them."""
    if sender.app.connection_for_read().transport.driver_type == "pgflowq":
        importlib.import_module("pgflowq.broker.transport.celery_worker").adapt_worker(sender)


def _take_url(client: Any) -> str:
    """Read the URL of a `kombu.Connection`, and leave its secrets where Celery does not print.

    kombu keeps a URL that it does not parse as the host name, which `inspect stats` shows. So the
    URL moves to the password, from where the connection's clones get it too.
    """
    if "://" not in (client.hostname or ""):
        return _join_url(client)
    stowed = str(client.password)
    if "://" in stowed and describe_url(stowed, "pgflowq") == client.hostname:
        return stowed
    _warn_of_arguments(client, "userid", "password", "port", "virtual_host")
    url = database_url(client.hostname)
    client.hostname, client.password = describe_url(url, "pgflowq"), url
    return url


def _join_url(client: Any) -> str:
    """The URL of a connection that was given in parts, as kombu does when it fails over."""
    login = ":".join(quote(part, safe="") for part in (client.userid, client.password) if part)
    address = quote(client.hostname or "", safe="") + (f":{client.port}" if client.port else "")
    return f"pgflowq://{login and login + '@'}{address}/{quote(client.virtual_host.strip('/'))}"


# Under gevent and eventlet, a worker has imported this module when it starts, but has no transport.
_watch_for_workers()

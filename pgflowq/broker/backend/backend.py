"""The Celery result backend for `pgflowq://` URLs."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import Any

from celery import maybe_signature, states
from celery.exceptions import ChordError
from celery.result import GroupResult, allow_join_result
from kombu.exceptions import EncodeError
from kombu.utils.encoding import ensure_bytes

from pgflowq.broker.backend.results import Reporter, Results
from pgflowq.broker.backend.waiting import WaitingBackend
from pgflowq.broker.settings import BACKEND_OPTIONS, BACKEND_SETTINGS
from pgflowq.broker.shared import database_url, share_database
from pgflowq.broker.timeouts import Timeouts
from pgflowq.broker.tls import libpq_options
from pgflowq.broker.transport.publisher import holding_back
from pgflowq.db.connection import Connection
from pgflowq.db.statements import statements
from pgflowq.db.url import describe_url, parse_url
from pgflowq.errors import DatabaseUnavailable

SQL = statements(__file__)
logger = logging.getLogger("pgflowq.backend")

_DEFAULT_SOCKET_TIMEOUT = 120

# Firing a chord on another broker holds one pooled connection while it may need a second.
_firing = threading.BoundedSemaphore(4)


class Backend(WaitingBackend):
    """Keeps results as bytes, so that any serializer works, and joins chords in the database."""

    supports_autoexpire = True
    supports_result_compression = True
    supports_failure_expires = True

    def __init__(self, app: Any, url: str | None = None, **options: Any) -> None:
        super().__init__(app=app, url=database_url(url), **options)
        conf = app.conf
        BACKEND_SETTINGS.warn_of_ignored_in(conf)
        BACKEND_OPTIONS.warn_of_ignored(conf.get("result_backend_transport_options") or {})
        timeouts = _read_timeouts(conf)
        address = libpq_options(
            self.url, conf.get("redis_backend_use_ssl"), "redis_backend_use_ssl"
        )
        self._database = share_database(address)
        self._results = Results(self._database, timeouts)
        weakref.finalize(self, self._database.leave_later)

    def __reduce__(self, args: Any = (), kwargs: Any = None) -> Any:
        return super().__reduce__(
            args, {**(kwargs or {}), "url": self.url, "expires": self.expires}
        )

    def as_uri(self, include_password: bool = False) -> str:
        return str(self.url) if include_password else describe_url(self.url, "pgflowq")

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        return isinstance(exc, DatabaseUnavailable)

    # Results

    def set(self, key: bytes, value: bytes | str) -> None:
        self._results.store(key.decode(), ensure_bytes(value), False, self._life(), Reporter())

    def delete(self, key: bytes) -> None:
        self._results.forget(key.decode())

    def cleanup(self) -> None:
        self._database.sweep_if_due()

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Any = None,
        **_: Any,
    ) -> Any:
        meta = self._get_result_meta(result, state, traceback, request) | {"task_id": task_id}
        life = self._life("result_failure_expires" if state == states.FAILURE else None)
        self._results.store(
            self.task_key(task_id),
            self._encode_meta(meta),
            state == states.SUCCESS,
            life,
            self._reporter(task_id, request),
        )
        return result

    def _encode_meta(self, meta: dict[str, Any]) -> bytes:
        """A result that cannot be stored fails its task. A failure can always be stored."""
        try:
            encoded: bytes = ensure_bytes(self.encode(meta))
            if len(encoded) > (limit := self._database.payload_limits.max_payload_bytes):
                raise EncodeError(
                    f"The result of task {meta['task_id']} takes {len(encoded):,} bytes, and the "
                    f"limit is {limit:,}. Return a reference to the data, or raise "
                    "pgflowq.settings.max_payload_bytes."
                )
        except EncodeError:
            if meta["status"] not in states.EXCEPTION_STATES:
                raise
            length = self._database.payload_limits.max_error_length
            summary: dict[str, Any] = {
                name: meta.get(name) for name in ("task_id", "status", "date_done")
            } | {
                "result": self.prepare_exception(Exception(ascii(meta["result"])[:length])),
                "traceback": (meta.get("traceback") or "")[:length]
                .encode(errors="replace")
                .decode(),
                "children": [],
            }
            encoded = ensure_bytes(self.encode(summary))
        return encoded

    def _life(self, setting: str | None = None) -> timedelta | None:
        """How long to keep something, by `setting` or else by `result_expires`."""
        chosen = self.app.conf.get(setting) if setting else None
        seconds = self.expires if chosen is None else self.prepare_expires(chosen)
        return timedelta(seconds=float(seconds)) if seconds else None

    def _reporter(self, task_id: str, request: Any) -> Reporter:
        task = self.app.tasks.get(getattr(request, "task", None))
        delivery = (getattr(request, "properties", None) or {}).get("delivery_info") or {}
        if task and task.acks_late and "lease_token" in delivery:
            return Reporter(str(task_id), *(delivery[name] for name in Reporter._fields[1:]))
        return Reporter(str(task_id))

    # Chords

    def apply_chord(self, header_result_args: tuple[str, Any], body: Any, **_: Any) -> None:
        """Keep the header only if it has groups in it, whose nesting the flat parts would lose."""
        group_id, members = header_result_args
        # A header that is still being generated is a list too, but has nothing in it yet.
        if type(members) in (list, tuple) and any(isinstance(m, GroupResult) for m in members):
            header = self.encode({"result": self.app.GroupResult(group_id, members).as_tuple()})
            key = self.get_key_for_group(group_id).decode()
            self._results.store(key, ensure_bytes(header), False, self._chord_life, Reporter())

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        params = [self._chord_key(group_id), chord_size, 0, self._chord_life]
        self._results.fetch(SQL["size_chord"], params)

    def add_to_chord(self, group_id: str, result: Any) -> None:
        params = [self._chord_key(group_id), None, 1, self._chord_life]
        with self._results.timeouts.applied(), self._database.connection() as connection:
            connection.execute(SQL["size_chord"], params)  # Repeated, it would count twice.

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        if not request.group or not request.id:
            return
        chord_key = self._chord_key(request.group)
        part = {"task_id": request.id, "status": state, "result": self.encode_result(result, state)}
        params = [chord_key, request.group_index, self._encode_meta(part), self._chord_life]
        parts = self._results.fetch(
            SQL["finish_chord_part"], [*params, *self._reporter(request.id, request)]
        )
        if not parts:
            return

        callback = maybe_signature(request.chord, app=self.app)
        try:
            values = self._join(request.group, [value for (value,) in parts])
            self._fire_once(chord_key, lambda: callback.delay(values))
        except Exception as error:
            if self._fire_once(chord_key, lambda: None):
                logger.exception("Chord %r raised: %r", request.group, error)
                if not isinstance(error, ChordError):
                    error = ChordError(f"Join error: {error!r}")
                self.chord_error_from_stack(callback, error)

    def _join(self, group_id: str, parts: list[bytes]) -> list[Any]:
        if header := self.restore_group(group_id, cache=False):
            with allow_join_result():
                return list(header.join_native(timeout=self.app.conf.result_chord_join_timeout))
        values = []
        for part in map(self.decode_result, parts):
            if part["status"] in states.PROPAGATE_STATES:
                reason = f"Dependency {part['task_id']} raised {part['result']!r}"
                raise ChordError(reason) from part["result"]
            values.append(part["result"])
        return values

    def _fire_once(self, chord_key: str, send: Callable[[], object]) -> bool:
        """Call `send` unless the chord has fired. On our own broker, both are one transaction."""
        if not self._is_the_broker:
            return self._fire(chord_key, lambda _: send())
        # Publishing declares queues and reads routes. Doing that first saves a second connection.
        with holding_back(self._database) as sends:
            send()
        return self._fire(chord_key, lambda connection: [connection.execute(*s) for s in sends])

    def _fire(self, chord_key: str, send: Callable[[Connection], object]) -> bool:
        def fire() -> bool:
            with _firing, self._database.connection() as connection, connection.transaction():
                if connection.execute(SQL["fire_chord"], [chord_key]).fetchone() != (True,):
                    return False
                send(connection)
            return True

        return self._database.retry(fire)

    def _chord_key(self, group_id: str) -> str:
        return str(self.get_key_for_chord(group_id).decode())

    @cached_property
    def _chord_life(self) -> timedelta | None:
        return self._life("result_chord_expires")

    @cached_property
    def _is_the_broker(self) -> bool:
        broker = self.app.connection_for_write().transport
        return broker.driver_type == "pgflowq" and parse_url(broker.url) == parse_url(self.url)


def _read_timeouts(conf: Any) -> Timeouts:
    """Celery's default for an answer is left out: pgflowq finds a dead connection much sooner."""
    answer, connect = (
        float(conf.get(name) or 0) or None
        for name in ("redis_socket_timeout", "redis_socket_connect_timeout")
    )
    return Timeouts(None if answer == _DEFAULT_SOCKET_TIMEOUT else answer, connect)

"""What the supervisor and its children say to each other, and how it is framed."""

from __future__ import annotations

import asyncio
import marshal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

TICKET_BYTES = 8
_LENGTH_BYTES = 4
_READ_BYTES = 65536


class ClaimedTask(NamedTuple):
    """A claimed task, as a `pgflowq.claim_row`. A payload of None is not included."""

    queue_name: str
    look_again_in: float | None
    awaited_budgets: list[int] | None
    priority: int
    message_id: int
    lease_token: int
    run_id: str
    step_id: int
    task_index: int
    token: int
    attempt: int
    lost_leases: int
    item: str | None
    input: str | None
    outputs: str | None
    details: str | None


class StepFacts(NamedTuple):
    """What a child must know of a job's step that its own version of the flow may not say."""

    flow_name: str
    step_name: str
    max_attempts: int
    has_timeout: bool
    depends_on: list[str]
    may_decline: bool = False
    """Whether its version of a task allows calls that this worker's function cannot take."""


class Result(NamedTuple):
    """How an attempt ended. The outcomes are those of `pgflowq.report`."""

    token: int
    outcome: str
    output: bytes | None = None
    error: str | None = None
    traceback: str | None = None
    delay: float | None = None
    seconds: float = 0.0


def frame(message: Any) -> bytes:
    """Frame plain data. Both ends run the same Python, and marshal is the quickest there is."""
    body = marshal.dumps(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


class _Frames:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        buffer, start, messages = self._buffer, 0, []
        buffer += data
        while (body := start + _LENGTH_BYTES) <= len(buffer):
            end = body + int.from_bytes(buffer[start:body])
            if end > len(buffer):
                break
            messages.append(marshal.loads(buffer[body:end]))
            start = end
        del buffer[:start]
        return messages


class BlockingChannel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._frames = _Frames()

    def send(self, message: Any) -> None:
        self._socket.sendall(frame(message))

    def receive(self) -> list[Any]:
        """Wait for at least one message."""
        while data := self._socket.recv(_READ_BYTES):
            if messages := self._frames.feed(data):
                return messages
        raise EOFError


class Channel:
    """A socket on the running event loop. Sending never blocks, and a closed peer is no error."""

    def __init__(
        self,
        connection: socket.socket,
        deliver: Callable[[list[Any]], None],
        on_end: Callable[[], None] | None = None,
    ) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._deliver = deliver
        self._on_end = on_end
        self._frames = _Frames()
        self._unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection, self.read)

    def send(self, message: Any) -> None:
        if self._socket.fileno() < 0:
            return
        was_idle = not self._unsent
        self._unsent += frame(message)
        if was_idle and not self._write():
            self._loop.add_writer(self._socket, self._resume_writing)

    def read(self) -> bool:
        """Deliver some of what has arrived, and return whether there was anything."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._loop.remove_reader(self._socket)
            if self._on_end:
                self._on_end()
        elif messages := self._frames.feed(data):
            self._deliver(messages)
        return bool(data)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()

    def _write(self) -> bool:
        with suppress(BlockingIOError):
            try:
                del self._unsent[: self._socket.send(self._unsent)]
            except ConnectionError:
                self._unsent.clear()
        return not self._unsent

    def _resume_writing(self) -> None:
        if self._write():
            self._loop.remove_writer(self._socket)

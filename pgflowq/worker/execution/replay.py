"""What earlier passes of a task have stored, and how far the present pass has come through it."""

from __future__ import annotations

import hashlib
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from pgflowq.errors import DefinitionError, PayloadError

_LONGEST_NAME = 200
# Every pass reads all of a task's checkpoints.
_MOST_CHECKPOINTS = 50_000
_MOST_BYTES = 128_000_000
_CALLS = {"value": "checkpoint", "sleep": "sleep", "signal": "wait_for", "runs": "run"}


class Stored(NamedTuple):
    """A row of `pgflowq.checkpoints`."""

    kind: str
    status: str
    value: str | None

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed")


class Replay:
    """`rows` are those of pgflowq.read_checkpoints, less their first column."""

    def __init__(self, rows: Sequence[tuple[Any, ...]]) -> None:
        self._stored = {name: Stored(*rest) for name, *rest in rows if name}
        digests = {kind: value.split() for name, kind, _, value in rows if not name}
        self._last_items = deque(digests.get("items", ()))
        self._branch_items = Counter(digests.get("branch_items", ()))
        self._used: set[str] = set()
        self._count = len(self._stored)
        self._bytes = sum(len(each.value or "") for each in self._stored.values())
        self._latest = next(reversed(self._stored), None)
        self._is_replaying = bool(self._stored)

    def reach(self, name: str, kind: str) -> Stored | None:
        """Note that the handler has come to a call, and return what is stored for it."""
        if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise DefinitionError(
                f"A checkpoint's name is 1 to {_LONGEST_NAME} printable characters, "
                f"not {name!r:.80}."
            )
        if name in self._used:
            raise DefinitionError(
                f'The name "{name}" is used twice in one pass. Give each call its own, such as '
                f'f"{name}-{{turn}}".'
            )
        self._used.add(name)
        stored = self._stored.get(name)
        self._is_replaying = bool(stored) and self._latest not in self._used
        if stored is None:
            self._count += 1
        if self._count > _MOST_CHECKPOINTS:
            raise PayloadError(_too_much(name, f"{_MOST_CHECKPOINTS:,} checkpoints"))
        if stored and stored.kind != kind:
            raise DefinitionError(
                f'"{name}" was stored by {_CALLS[stored.kind]}(), and is now given to '
                f"{_CALLS[kind]}(). Give the new call another name."
            )
        return stored

    def forget(self, name: str) -> None:
        """Free the name of a function that has raised, so that the handler can try it again."""
        self._used.remove(name)
        self._count -= 1
        self._is_replaying = bool(self._stored) and self._latest not in self._used

    def count_bytes(self, name: str, value: bytes) -> None:
        self._bytes += len(value)
        if self._bytes > _MOST_BYTES:
            raise PayloadError(_too_much(name, f"{_MOST_BYTES:,} bytes of checkpoints"))

    def was_emitted(self, item: bytes, is_in_order: bool) -> bool:
        """Whether an earlier pass has emitted the item that the handler emits now.

        That is certain if it got further, and the item `is_in_order` with the handler's calls.
        After its latest checkpoint it may have stopped anywhere, so there the items are compared.
        """
        if self._is_replaying and is_in_order:
            return True
        if self._last_items and self._last_items.popleft() == _digest(item):
            return True
        self._last_items.clear()
        return False

    def was_emitted_by_a_branch(self, item: bytes) -> bool:
        """How far one branch has come says nothing of the others, so only the value can tell."""
        digest = _digest(item)
        self._branch_items[digest] -= 1
        was_emitted = self._branch_items[digest] >= 0
        if self._branch_items[digest] <= 0:
            del self._branch_items[digest]
        return was_emitted


def _digest(item: bytes) -> str:
    """As in pgflowq.emitted_items."""
    return hashlib.sha256(item).hexdigest()[:16]


def _too_much(name: str, limit: str) -> str:
    return (
        f'"{name}" would take its task past the limit of {limit}. Move part of the work into child '
        "runs, with ctx.run()."
    )

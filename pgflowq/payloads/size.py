"""Finds a value too large before it is written as JSON, which could take all the memory there is.

A list that holds one other list twice, sixty levels deep, fits in a kilobyte and never ends as
text. Each container is therefore weighed once, however often it occurs.
"""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, time, timedelta
from typing import Any

from pydantic import BaseModel

Members = Iterable[tuple[object, object]]

LONGEST_NUMBER = 4300
"""jsonb writes an exponent out as digits, and Python reads no more of them than this."""

_TOO_MANY_DIGITS = 10**LONGEST_NUMBER
_TEXTS = (str, bytes, bytearray)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MINUTE = timedelta(minutes=1)
_SHORT = frozenset({bool, type(None)})


class Unweighable(Exception):
    """A member that cannot be written. `keys` lead to it, and are gathered on the way out."""

    def __init__(self, flaw: str) -> None:
        self.flaw = flaw
        self.keys: deque[object] = deque()


class TooDeep(Exception):
    """What lies below the deepest level was not weighed."""


class Scale:
    """Gives a size that a value's JSON has at least, as PostgreSQL gives it back."""

    __slots__ = ("_deepest", "_weights")

    def __init__(self, deepest: int) -> None:
        self._deepest = deepest
        # Each container is kept with its weight, so that no other can be given its id.
        self._weights: dict[int, tuple[int, object]] = {}

    def weigh(self, value: Any, depth: int = 0) -> int:
        if type(value) in _SHORT:
            return 3
        if isinstance(value, _TEXTS):
            return len(value) + 2
        if isinstance(value, int):
            if abs(value) >= _TOO_MANY_DIGITS:
                raise Unweighable(f"has more than {LONGEST_NUMBER} digits. Pass it as a string")
            return value.bit_length() // 4 or 1
        if isinstance(value, float):  # jsonb writes its exponent out.
            return abs(math.frexp(value)[1]) // 4 + 3
        if known := self._weights.get(id(value)):
            return known[0]
        if (members := members_of(value)) is None:
            if isinstance(value, Iterator):
                raise Unweighable("is an iterator, which may never end. Make it a list")
            if isinstance(value, datetime | time) and (value.utcoffset() or _MINUTE) % _MINUTE:
                raise Unweighable("has an offset with seconds, which JSON cannot hold. Use UTC")
            return 3
        if depth >= self._deepest:
            raise TooDeep
        self._weights[id(value)] = 1, value  # One that holds itself is refused when it is written.
        weight = self._weigh_members(members, depth + 1)
        self._weights[id(value)] = weight, value
        return weight

    def _weigh_members(self, members: Members, depth: int) -> int:
        weight = 1
        for key, member in members:
            try:
                weight += self.weigh(member, depth) + (len(key) + 4 if type(key) is str else 1)
            except Unweighable as error:
                error.keys.appendleft(key)
                raise
        return weight


def members_of(value: object) -> Members | None:
    """The keys and members of a collection, a model or a dataclass. None for anything else."""
    if isinstance(value, _SEQUENCES):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, BaseModel):
        written = [name for name, field in type(value).model_fields.items() if not field.exclude]
        stored = [(name, vars(value).get(name)) for name in written]
        return [*stored, *(value.model_extra or {}).items()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name, None)) for name in names]
    return None

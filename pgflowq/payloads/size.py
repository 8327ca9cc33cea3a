"""Finds a value too large before it is written as JSON, which could take all the memory there is.

A list that holds one other list twice, sixty levels deep, fits in a kilobyte and never ends as
text. Each container is therefore measured once, however often it occurs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from datetime import datetime, time, timedelta
from typing import Any

from pgflowq.errors import PayloadError
from pgflowq.payloads.limits import PayloadLimits, too_deep, too_large
from pgflowq.payloads.members import key_text, members_of, path_to

LONGEST_NUMBER = 4300
"""jsonb writes an exponent out as digits, and Python reads no more of them than this."""

_TOO_MANY_DIGITS = 10**LONGEST_NUMBER
_TEXTS = (str, bytes, bytearray)
_MINUTE = timedelta(minutes=1)
_SHORT = frozenset({bool, type(None)})


class _Unwritable(Exception):
    """Its arguments are what is wrong with a member, and then the keys that lead to the member."""


def check_size(value: Any, what: str, limits: PayloadLimits) -> object:
    """Return the value, or an iterator's items, once it is clear that writing them will end."""
    estimator = _SizeEstimator(what, limits.max_nesting)
    items: list[object] = []
    is_iterator = isinstance(value, Iterator)
    size = 0
    try:
        for item in value if is_iterator else [value]:
            items.append(item)
            if (size := size + estimator.size_of(item)) > limits.max_payload_bytes:
                raise too_large(what, limits.max_payload_bytes)
            if is_iterator and len(items) > limits.max_map_width:
                raise PayloadError(
                    f"{what} yields more items than the limit (max_map_width) of "
                    f"{limits.max_map_width:,}. Does it ever end?"
                )
    except _Unwritable as error:
        flaw, *keys = error.args
        path = path_to(what, [len(items) - 1, *keys] if is_iterator else keys)
        raise PayloadError(f"{path} {flaw}.") from None
    return items if is_iterator else value


class _SizeEstimator:
    """Gives a lower bound on the size of a value's JSON, as PostgreSQL would return it."""

    def __init__(self, what: str, max_nesting: int) -> None:
        self._what = what
        self._max_nesting = max_nesting
        # Each container is kept with its size, so that no other can be given its id.
        self._sizes: dict[int, tuple[int, object]] = {}

    def size_of(self, value: Any, depth: int = 0) -> int:
        if type(value) in _SHORT:
            return 3
        if isinstance(value, _TEXTS):
            return len(value) + 2
        if isinstance(value, int):
            if abs(value) >= _TOO_MANY_DIGITS:
                raise _Unwritable(f"has more than {LONGEST_NUMBER} digits. Pass it as a string")
            return value.bit_length() // 4 or 1
        if isinstance(value, float):  # jsonb writes its exponent out.
            return abs(math.frexp(value)[1]) // 4 + 3
        if known := self._sizes.get(id(value)):
            return known[0]
        if (members := members_of(value)) is None:
            if isinstance(value, Iterator):
                raise _Unwritable("is an iterator, which may never end. Make it a list")
            if isinstance(value, datetime | time) and (value.utcoffset() or _MINUTE) % _MINUTE:
                raise _Unwritable("has an offset with seconds, which JSON cannot hold. Use UTC")
            return 3
        if depth >= self._max_nesting:
            raise too_deep(self._what, self._max_nesting)
        if isinstance(value, Mapping) and (twins := _twin_keys(value)):
            raise _Unwritable(
                f"has the keys {twins[0]!r:.80} and {twins[1]!r:.80}, which would arrive as one, "
                "since JSON's keys are text. Use keys of one type, or a list of pairs"
            )
        self._sizes[id(value)] = 1, value  # One that holds itself is refused when it is written.
        size = 1
        for key, member in members:
            try:
                size += self.size_of(member, depth + 1) + (len(key) + 4 if type(key) is str else 1)
            except _Unwritable as error:
                raise _Unwritable(error.args[0], key, *error.args[1:]) from None
        self._sizes[id(value)] = size, value
        return size


def _twin_keys(mapping: Mapping[Any, Any]) -> tuple[object, object] | None:
    """Two keys that JSON writes alike."""
    if set(map(type, mapping)) in ({str}, {int}):
        return None
    seen: dict[str, object] = {}
    for key in mapping:
        if (text := key_text(key)) is not None and seen.setdefault(text, key) is not key:
            return seen[text], key
    return None

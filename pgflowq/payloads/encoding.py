"""Python values to JSON that PostgreSQL accepts, and back."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, to_json

from pgflowq.errors import PayloadError
from pgflowq.payloads.limits import PayloadLimits
from pgflowq.payloads.size import LONGEST_NUMBER, Members, Scale, TooDeep, Unweighable, members_of

# What a flawed value leaves in pydantic's JSON. A model writes its NaN as null.
_SUSPICIOUS = re.compile(rb"NaN|Infinity|\\u0000|null|\*{10}")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_ESCAPE = re.compile(rb"\\.")
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ALWAYS_FINE = frozenset({int, bool, type(None)})
_SHOWN_PROBLEMS = 5


@dataclasses.dataclass(frozen=True, slots=True)
class JsonText:
    """JSON that is passed on as it was written, so that no number is rounded on the way."""

    text: str


def encode(value: object, what: str, settings: PayloadLimits) -> bytes:
    """Return a value as JSON, or raise a PayloadError that leads from `what` to the flaw."""
    if value is None:
        return b"null"
    if type(value) is JsonText:
        return _encode_text(value.text, what, settings)
    value = _bounded(value, what, settings)
    try:
        encoded = to_json(value, round_trip=True)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        _refuse_flaws(value, what, settings.max_nesting)
        raise PayloadError(f"{what} cannot be written as JSON: {error}") from None
    _check_limits(encoded, what, settings)
    if _SUSPICIOUS.search(encoded):
        _refuse_flaws(value, what, settings.max_nesting)
    return encoded


def decode(adapter: TypeAdapter[Any], encoded: str | bytes, what: str) -> Any:
    """Validate JSON by an annotation, or raise a PayloadError that leads to each misfit."""
    try:
        # A field that has only a validation alias is written by its name.
        return adapter.validate_json(encoded, by_name=True)
    except ValidationError as error:
        problems = [
            _misfit(what, problem)
            for problem in error.errors(include_url=False, include_input=False)[:_SHOWN_PROBLEMS]
        ]
        if (unshown := error.error_count() - len(problems)) > 0:
            problems.append(f"and {unshown} more")
        raise PayloadError("; ".join(problems)) from None


def storable_text(text: str, longest: int) -> str:
    """Any text as PostgreSQL can hold it. A long one loses its middle."""
    if len(text) > longest:
        note = f"\n[... cut to the limit (max_error_length) of {longest} characters ...]\n"
        half = (longest - len(note)) // 2
        text = text[:half] + note + text[-half:]
    return _UNSTORABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def _misfit(what: str, problem: ErrorDetails) -> str:
    """pydantic describes the JSON that it got, which misleads where JSON itself is the cause."""
    keys, message = problem["loc"], problem["msg"]
    if "[key]" in keys[1:]:
        *to_dict, key = keys[: keys.index("[key]", 1)]
        return (
            f"{path_to(what, to_dict)} has the key {key!r:.80}: JSON's keys are text, and "
            f"this text does not fit their annotation ({message})"
        )
    if problem["type"] == "set_item_not_hashable":
        message = (
            "JSON holds this item as a list or a dict, which no set can hold. Annotate the "
            "set's items, as in set[tuple[int, int]]"
        )
    return f"{path_to(what, keys)}: {message}"


def _encode_text(text: str, what: str, settings: PayloadLimits) -> bytes:
    def check_number(written: str) -> None:
        exponent = written.lower().partition("e")[2].lstrip("+-0")
        if len(exponent) > 4 or len(f"{Decimal(written):f}") > LONGEST_NUMBER:
            raise PayloadError(f"{what} has a number of more than {LONGEST_NUMBER} digits.")

    def refuse_constant(written: str) -> None:
        raise PayloadError(f"{what} has {written}, which JSON cannot hold.")

    try:
        encoded = text.encode()
        _check_limits(encoded, what, settings)
        value = json.loads(
            text, parse_int=check_number, parse_float=check_number, parse_constant=refuse_constant
        )
    except UnicodeError:
        raise PayloadError(f"{what} is not UTF-8. Save it in that encoding.") from None
    except RecursionError:
        raise _too_deep(what, settings.max_nesting) from None
    except json.JSONDecodeError as error:
        raise PayloadError(f"{what} is not JSON: {_syntax_problem(error)}.") from None
    if "\\u" in text:
        _refuse_flaws(value, what, settings.max_nesting)
    return encoded.strip()


def _syntax_problem(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "it is empty"
    line = f"line {error.lineno}, " if "\n" in error.doc.strip() else ""
    rest = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    found = f"it has `{rest}`" if rest else "it ends"
    return f"{error.msg.removesuffix(' at')} at {line}column {error.colno}, where {found}"


def _check_limits(encoded: bytes, what: str, settings: PayloadLimits) -> None:
    if len(encoded) > settings.max_payload_bytes:
        raise _too_large(what, settings)
    if _is_deeper_than(encoded, settings.max_nesting):
        raise _too_deep(what, settings.max_nesting)


def _bounded(value: object, what: str, settings: PayloadLimits) -> object:
    """The value, or an iterator's items, once it is clear that writing them comes to an end."""
    scale = Scale(settings.max_nesting)
    items: list[object] = []
    try:
        if not isinstance(value, Iterator):
            if scale.weigh(value) > settings.max_payload_bytes:
                raise _too_large(what, settings)
            return value
        weight = 0
        for item in value:
            items.append(item)
            if (weight := weight + scale.weigh(item)) > settings.max_payload_bytes:
                raise _too_large(what, settings)
            if len(items) > settings.max_map_width:
                raise PayloadError(
                    f"{what} yields more items than the limit (max_map_width) of "
                    f"{settings.max_map_width:,}. Does it ever end?"
                )
        return items
    except TooDeep:
        raise _too_deep(what, settings.max_nesting) from None
    except Unweighable as error:
        keys = [len(items) - 1, *error.keys] if items else error.keys
        raise PayloadError(f"{path_to(what, keys)} {error.flaw}.") from None


def _is_deeper_than(encoded: bytes, limit: int) -> bool:
    if len(encoded) <= limit or encoded.count(b"[") + encoded.count(b"{") <= limit:
        return False
    outside_strings = b"".join(_ESCAPE.sub(b"", encoded).split(b'"')[::2])
    brackets = outside_strings.translate(_AS_BRACKETS, _NOT_BRACKETS)
    for _ in range(limit):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def _refuse_flaws(
    value: object,
    what: str,
    max_nesting: int,
    keys: tuple[object, ...] = (),
    holders: tuple[int, ...] = (),
) -> None:
    members = _written_members(value)
    if members is None:
        if flaw := _flaw(value):
            raise PayloadError(f"{path_to(what, keys)} {flaw}.")
        return
    if id(value) in holders:
        raise PayloadError(f"{path_to(what, keys)} holds itself, which JSON cannot express.")
    if len(keys) >= max_nesting:
        raise _too_deep(what, max_nesting)
    holders += (id(value),)
    for key, member in members:
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, str | bytes) and (flaw := _flaw(part)):
                raise PayloadError(f"{path_to(what, keys)} has a key that {flaw}.")
        if type(member) not in _ALWAYS_FINE:
            _refuse_flaws(member, what, max_nesting, (*keys, key), holders)


def _written_members(value: object) -> Members | None:
    if not isinstance(value, BaseModel):
        return members_of(value)
    try:
        dumped = value.model_dump(round_trip=True)
    except (ValueError, TypeError):  # It holds itself, or a set whose items would be dicts.
        return members_of(value)
    return dumped.items() if isinstance(dumped, dict) else [("root", dumped)]


def _flaw(value: object) -> str | None:
    if isinstance(value, float):
        return None if math.isfinite(value) else f"is {value}, which JSON cannot hold"
    if isinstance(value, SecretStr | SecretBytes | Secret):
        return "is a secret, which would be stored as asterisks. Pass its name or its value"
    if isinstance(value, bytes | bytearray):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return "is bytes that are not UTF-8, which JSON cannot hold. Encode them as base64"
    if isinstance(value, str):
        if found := _UNSTORABLE.search(value):
            name = "NUL character" if found[0] == "\0" else "lone surrogate"
            return f"has a {name}, which PostgreSQL cannot store"
        return None
    try:
        to_json(value)
    except (ValueError, TypeError):
        return f"is of type {type(value).__name__}, which JSON cannot hold"
    return None


def _too_large(what: str, settings: PayloadLimits) -> PayloadError:
    return PayloadError(
        f"{what} is larger as JSON than the limit (max_payload_bytes) of "
        f"{settings.max_payload_bytes:,} bytes. Store it elsewhere and pass a reference."
    )


def _too_deep(what: str, limit: int) -> PayloadError:
    return PayloadError(f"{what} is nested deeper than the limit (max_nesting) of {limit} levels.")


def path_to(what: str, keys: Iterable[object]) -> str:
    return what + "".join(
        f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r:.80}]"
        for key in keys
    )

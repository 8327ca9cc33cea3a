"""Decodes JSON into the values of an annotation.

pydantic does the work. This module covers the two places where it would lose something: the digits
of a Decimal, and a field that is written under one alias and read under another.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, from_json, to_json

from pgflowq.errors import PayloadError
from pgflowq.payloads.annotations import alternatives, class_of, member_annotation, parts
from pgflowq.payloads.members import path_to
from pgflowq.payloads.round_trip import can_change, changes

_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_STRING_OR_FRACTION = re.compile(rf"{_STRING}|(-?[0-9]++[.eE][-+.eE0-9]++)")
_NEXT_KEY = re.compile(rf"\s*[{{,]\s*({_STRING})\s*:\s*")
_MARK = "pgflowq number"
_SHOWN_PROBLEMS = 5


class TypedDecoder:
    """Call it with JSON to get a value of its annotation. Its errors call that value `what`."""

    def __init__(self, annotation: Any, adapter: TypeAdapter[Any], what: str) -> None:
        self._annotation = annotation
        self._adapter = adapter
        self._what = what

    def __call__(self, encoded: str | bytes) -> Any:
        if self._has_decimals:
            encoded = _with_decimals_quoted(self._adapter, _as_text(encoded))
        if self._has_unread_aliases:
            encoded = to_json(_without_unread_aliases(self._annotation, from_json(encoded)))
        return decode(self._adapter, encoded, self._what)

    def check(self, sent: object, encoded: bytes) -> None:
        """Raise a PayloadError if a value's JSON does not fit, or would be read as another."""
        self.refuse_changes(sent, self(encoded))

    def refuse_changes(self, sent: object, arrived: object) -> None:
        """Raise a PayloadError if the trip through JSON has changed the value."""
        if self.can_change:
            for keys, change in changes([self._annotation], sent, arrived):
                raise PayloadError(f"{path_to(self._what, keys)} {change}.")

    def warm_up(self) -> None:
        """Study the annotation now, and not at the first call."""
        _ = self.can_change, self._has_decimals, self._has_unread_aliases

    @cached_property
    def can_change(self) -> bool:
        return can_change(self._annotation)

    @cached_property
    def _has_decimals(self) -> bool:
        return _has_decimals(self._adapter.core_schema)

    @cached_property
    def _has_unread_aliases(self) -> bool:
        return any(_unread_aliases(each) for found in parts(self._annotation) for each in found)


def decode(adapter: TypeAdapter[Any], encoded: str | bytes, what: str) -> Any:
    """Validate JSON by an annotation, or raise a PayloadError that names each wrong member."""
    try:
        # A field that has only a validation alias is written by its name.
        return adapter.validator.validate_json(encoded, by_name=True)
    except ValidationError as error:
        problems = [
            _describe(what, problem)
            for problem in error.errors(include_url=False, include_input=False)[:_SHOWN_PROBLEMS]
        ]
        if (unshown := error.error_count() - len(problems)) > 0:
            problems.append(f"and {unshown} more")
        raise PayloadError("; ".join(problems)) from None


def _describe(what: str, problem: ErrorDetails) -> str:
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


def members_as_text(encoded: str | bytes) -> Iterator[tuple[str, str]]:
    """Each key of a JSON object with its `"key": value` as written, so no number is rounded."""
    text, end = _as_text(encoded), 0
    decoder = json.JSONDecoder()
    while key := _NEXT_KEY.match(text, end):
        _, end = decoder.raw_decode(text, key.end())
        yield json.loads(key[1]), text[key.start(1) : end]


def _with_decimals_quoted(adapter: TypeAdapter[Any], text: str) -> str:
    """pydantic reads a number with a fraction through a float, but a string exactly."""
    fractions = {found[1] for found in _STRING_OR_FRACTION.finditer(text) if found[1]}
    # Each inexact number is swapped for a marker, to learn which of them are meant as Decimals.
    if not (inexact := {number for number in fractions if repr(float(number)) != number}):
        return text
    marked = _STRING_OR_FRACTION.sub(
        lambda found: f'{{"{_MARK}":{found.start()}}}' if found[1] in inexact else found[0], text
    )
    places = _places_of_decimals(adapter, marked)
    return _STRING_OR_FRACTION.sub(
        lambda found: f'"{found[0]}"' if found.start() in places else found[0], text
    )


def _places_of_decimals(adapter: TypeAdapter[Any], marked: str) -> set[int]:
    """A mark fits no number's annotation, so pydantic's complaints say what each one wanted."""
    wanted: dict[str, set[int]] = {"decimal_type": set(), "float_type": set(), "string_type": set()}
    with suppress(Exception):  # A user's validator may raise anything at a mark.
        try:
            adapter.validate_json(marked, by_name=True)
        except ValidationError as error:
            for problem in error.errors(include_url=False):
                if problem["type"] in wanted and isinstance(mark := problem["input"], dict):
                    wanted[problem["type"]].add(mark.get(_MARK, -1))
    # Quotes would change which member of a union takes the number.
    return wanted["decimal_type"] - wanted["float_type"] - wanted["string_type"]


def _has_decimals(schema: object) -> bool:
    if isinstance(schema, Mapping):
        return schema.get("type") == "decimal" or any(
            _has_decimals(part) for key, part in schema.items() if key != "default"
        )
    return isinstance(schema, list | tuple) and any(map(_has_decimals, schema))


def _unread_aliases(alternative: Any) -> dict[str, str]:
    """The names of a model's fields, by each alias that is written and would not be read."""
    if not issubclass(kind := class_of(alternative), BaseModel):
        return {}
    fields = kind.model_fields
    read = {*fields, *(str(field.validation_alias) for field in fields.values())}
    return {
        alias: name
        for name, field in fields.items()
        if (alias := field.serialization_alias) and alias not in read
    }


def _without_unread_aliases(annotation: Any, value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    for each in alternatives(annotation):
        if getattr(each, "__pydantic_root_model__", False):
            value = _without_unread_aliases(member_annotation(each, "root"), value)
        elif isinstance(value, list):
            value = [
                _without_unread_aliases(member_annotation(each, index), item)
                for index, item in enumerate(value)
            ]
        else:
            names = _unread_aliases(each)
            named: dict[Any, Any] = {names.get(key, key): member for key, member in value.items()}
            value = {
                key: _without_unread_aliases(
                    member_annotation(each, _field_name(each, key)), member
                )
                for key, member in named.items()
            }
    return value


def _field_name(alternative: Any, key: str) -> str:
    fields = getattr(alternative, "model_fields", {})
    return next((name for name, field in fields.items() if field.serialization_alias == key), key)


def _as_text(encoded: str | bytes) -> str:
    return encoded if isinstance(encoded, str) else encoded.decode()

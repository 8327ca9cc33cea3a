"""Finds where a value that is of its annotation would come back from JSON as another.

A value that is not of its annotation is converted on purpose, and so is one that has none.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Set
from types import NoneType
from typing import Any

from pydantic import BaseModel

from pgflowq.payloads.annotations import (
    alternatives,
    class_of,
    key_annotation,
    member_annotation,
    parts,
)
from pgflowq.payloads.members import members_of

Change = tuple[tuple[object, ...], str]
"""The keys that lead to a member, and what happens to it."""

_JSON_SCALARS = (str, int, float, bool, NoneType)
_ABSENT = object()


def can_change(annotation: Any) -> bool:
    """False if `changes` can find nothing, so that ordinary annotations pay for no comparison."""
    for found in parts(annotation):
        kinds = [class_of(each) for each in found if each is not NoneType]
        if len(kinds) > 1 and not all(kind in _JSON_SCALARS for kind in kinds):
            return True
        for each in found:
            kind = class_of(each)
            if issubclass(kind, Mapping) and key_annotation(each) not in (str, int, Any):
                return True
            if _fields_outside_init(kind):
                return True
    return False


def changes(
    annotations: list[Any], sent: Any, arrived: Any, keys: tuple[object, ...] = ()
) -> Iterator[Change]:
    """A member has several annotations where its holder is a union, as of two kinds of list."""
    found = [each for annotation in annotations for each in alternatives(annotation)]
    if Any in found or sent == arrived:
        return
    if not (fitting := _fitting(found, sent)):
        return
    # An instance of a subclass is meant to arrive as the class that the annotation names.
    exact = [each for each in fitting if class_of(each) is type(sent)]
    if len(found) > 1 and not _fitting(exact or fitting, arrived):
        yield keys, _becomes(sent, arrived)
    elif holders := _fitting(fitting, arrived):
        yield from _member_changes(holders, sent, arrived, keys)


def _fitting(found: list[Any], value: object) -> list[Any]:
    """The alternatives of whose class the value is."""
    return [
        each for each in found if (kind := class_of(each)) is not object and isinstance(value, kind)
    ]


def _member_changes(
    holders: list[Any], sent: Any, arrived: Any, keys: tuple[object, ...]
) -> Iterator[Change]:
    for name in _fields_outside_init(type(arrived)):
        if getattr(sent, name, _ABSENT) != getattr(arrived, name, _ABSENT):
            yield (
                (*keys, name),
                "is a field with init=False, so its value would be lost. Let __init__ take it, "
                "or give it compare=False if its value does not matter",
            )
    if isinstance(sent, Mapping | Set) and (lost := _lost_key(holders, sent, arrived)):
        yield keys, lost
    if isinstance(sent, Set):
        return
    others = dict(members_of(arrived) or ())
    for key, member in members_of(sent) or ():
        if key in others:
            annotations = [member_annotation(holder, key) for holder in holders]
            yield from changes(annotations, member, others[key], (*keys, key))


def _lost_key(holders: list[Any], sent: Any, arrived: Any) -> str | None:
    found = [each for holder in holders for each in alternatives(key_annotation(holder))]
    if Any in found or found == [str]:
        return None
    for key in sent:
        # A model or a dataclass may compare by identity, or by what is never written.
        is_record = isinstance(key, BaseModel) or dataclasses.is_dataclass(key)
        if not is_record and _fitting(found, key) and key not in arrived:
            if isinstance(sent, Set):
                return (
                    f"has the item {key!r:.80}, which JSON would change into another type that "
                    "its annotation allows. Annotate the items with one type"
                )
            return (
                f"has the key {key!r:.80}, which would arrive as another, since JSON's keys are "
                "text. Use keys of one type, or a list of pairs"
            )
    return None


def _becomes(sent: object, arrived: object) -> str:
    old, new = type(sent).__name__, type(arrived).__name__
    return (
        f"is of type {old} and would arrive as {new}, since its annotation allows both and JSON "
        f"does not tell them apart. Convert it to {new}, or annotate it with one type"
    )


def _fields_outside_init(kind: type) -> list[str]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields if field.compare and not field.init]

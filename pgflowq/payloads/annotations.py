"""Takes type annotations apart, and rebuilds those that pydantic cannot use as they are."""

from __future__ import annotations

import dataclasses
import sys
import typing
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import GenericAlias, UnionType
from typing import Annotated, Any, NotRequired, Required

from pydantic import BaseModel, GetPydanticSchema, with_config
from pydantic_core.core_schema import nullable_schema
from typing_extensions import TypedDict, is_typeddict


def or_none(annotation: Any) -> Any:
    """The annotation, widened to allow None."""
    try:
        return annotation | None
    except TypeError:  # A union hashes its members, and metadata such as a dict has no hash.
        nullable = GetPydanticSchema(lambda source, handler: nullable_schema(handler(source)))
        return Annotated[annotation, nullable]


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, or else the annotation alone, bare of metadata and aliases.

    Any stands for all that promises no one type: `object`, a type variable, and an annotation
    with a validator, which may return what it likes.
    """
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated and any(hasattr(each, "func") for each in arguments[1:]):
        return [Any]
    if origin in (Annotated, Required, NotRequired):
        return alternatives(arguments[0])
    if origin in (typing.Union, UnionType):
        return [each for argument in arguments for each in alternatives(argument)]
    if type(annotation).__name__ == "TypeAliasType":
        return alternatives(annotation.__value__)
    if isinstance(annotation, typing.NewType):
        return alternatives(annotation.__supertype__)
    return [Any if annotation is object or isinstance(annotation, typing.TypeVar) else annotation]


def class_of(alternative: Any) -> type:
    """`list` for `list[int]`, and `object` for what is no class, such as a Literal."""
    named = typing.get_origin(alternative) or alternative
    if named is Any or not isinstance(named, type):
        return object
    return dict if is_typeddict(named) else named


def member_annotation(alternative: Any, key: Any) -> Any:
    """The annotation of a field by its name, of a dict's value, or of an item by its index."""
    arguments, kind = typing.get_args(alternative), class_of(alternative)
    if fields := _fields(alternative):
        by_index = issubclass(kind, tuple)
        return (dict(enumerate(fields.values())) if by_index else fields).get(key, Any)
    if not arguments:
        return Any
    if kind is tuple and ... not in arguments:
        return dict(enumerate(arguments)).get(key, Any)
    return arguments[-1] if issubclass(kind, Mapping) else arguments[0]


def element_annotation(annotation: Any) -> Any:
    """The annotation of the items of a list or another sequence, or Any if it does not say."""
    first, *others = alternatives(annotation)
    return Any if others else member_annotation(first, None)


def key_annotation(alternative: Any) -> Any:
    """The annotation of a dict's keys, or of a set's items."""
    arguments = typing.get_args(alternative)
    return arguments[0] if arguments and not _fields(alternative) else Any


def parts(annotation: Any) -> Iterator[list[Any]]:
    """The alternatives of an annotation, and those of every member at any depth."""
    seen: list[Any] = []
    pending = [annotation]
    while pending:
        yield (found := alternatives(pending.pop()))
        for alternative in found:
            if class_of(alternative) is not object and alternative not in seen:
                seen.append(alternative)
                pending += [*_fields(alternative).values(), *typing.get_args(alternative)]


@lru_cache(1024)
def _fields_of_class(kind: type) -> Mapping[Any, Any]:
    """The annotations of a model, a dataclass, a TypedDict or a NamedTuple, by field."""
    if issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    if not dataclasses.is_dataclass(kind) and not issubclass(kind, dict | tuple):
        return {}
    try:
        return typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    except NameError:  # They are text that names the locals of a function.
        return dict.fromkeys(kind.__annotations__, Any)


def _fields(alternative: Any) -> Mapping[Any, Any]:
    named = typing.get_origin(alternative) or alternative
    return _fields_of_class(named) if isinstance(named, type) else {}


def with_portable_dicts(annotation: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """Replace each `typing.TypedDict` in an annotation with an equal one from typing_extensions.

    Before Python 3.12, pydantic accepts only the latter. Both are plain dicts when decoded.
    """
    if sys.version_info >= (3, 12):
        return annotation
    if typing.is_typeddict(annotation):
        return annotation if annotation in enclosing else _portable_dict(annotation, enclosing)
    if (origin := typing.get_origin(annotation)) is None:
        return annotation
    given = getattr(annotation, "__args__", ())
    arguments = tuple(with_portable_dicts(argument, enclosing) for argument in given)
    if arguments == given:
        return annotation
    if origin is UnionType:
        return typing.Union[arguments]  # noqa: UP007
    if isinstance(annotation, GenericAlias):
        return GenericAlias(origin, arguments)
    return annotation.copy_with(arguments)


def _portable_dict(original: Any, enclosing: tuple[Any, ...]) -> Any:
    fields = {}
    for key, hint in typing.get_type_hints(original, include_extras=True).items():
        field = with_portable_dicts(hint, (*enclosing, original))
        # A mark in an annotation that was written as text is missing from `__required_keys__`.
        is_marked = typing.get_origin(field) in (Required, NotRequired)
        fields[key] = (
            field if is_marked or key in original.__required_keys__ else NotRequired[field]
        )
    config: Any = getattr(original, "__pydantic_config__", {})
    return with_config(config)(TypedDict(original.__name__, fields))  # type: ignore[operator]

"""Before Python 3.12, pydantic reads only the `TypedDict` of typing_extensions."""

from __future__ import annotations

import sys
import typing
from types import GenericAlias, UnionType
from typing import Any, NotRequired, Required

from pydantic import with_config
from typing_extensions import TypedDict


def with_portable_dicts(annotation: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """The annotation with a twin for each `typing.TypedDict`. Both are plain dicts when read."""
    if sys.version_info >= (3, 12):
        return annotation
    if typing.is_typeddict(annotation):
        return annotation if annotation in enclosing else _twin(annotation, enclosing)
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


def _twin(original: Any, enclosing: tuple[Any, ...]) -> Any:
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

"""The members of a container, and the path by which an error message names one."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping

from pydantic import BaseModel
from pydantic_core import from_json, to_json

Members = Iterable[tuple[object, object]]

_SEQUENCES = (list, tuple, set, frozenset, deque)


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
        excluded = [
            name for name, f in getattr(value, "__pydantic_fields__", {}).items() if f.exclude
        ]
        return [(name, getattr(value, name, None)) for name in names if name not in excluded]
    return None


def key_text(key: object) -> str | None:
    """How JSON writes the key of a dict, or None if it cannot."""
    try:
        (text,) = from_json(to_json({key: None}))
    except (ValueError, TypeError):
        return None
    return str(text)


def path_to(what: str, keys: Iterable[object]) -> str:
    """Such as `input.items[3].price`."""
    return what + "".join(
        f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r:.80}]"
        for key in keys
    )

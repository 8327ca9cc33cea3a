"""Carries a checkpoint's value as the type that its function says it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from pgflowq.definitions.handler import Handler
from pgflowq.errors import PayloadError
from pgflowq.payloads.codec import Codec
from pgflowq.payloads.encoding import encode
from pgflowq.payloads.limits import PayloadLimits

_MOST_CODECS = 1024
# By code and not by function, since a handler may define the same function anew in each pass.
_codecs: dict[object, tuple[object, Codec]] = {}


def encode_value(
    name: str, function: Callable[..., Any], value: object, limits: PayloadLimits
) -> bytes:
    codec = _codec_of(name, function)
    what = f'the value of the checkpoint "{name}"'
    return codec.encode(value, what, limits) if codec else encode(value, what, limits)


def read_value(name: str, function: Callable[..., Any], encoded: str | bytes) -> Any:
    try:
        return (_codec_of(name, function) or from_json)(encoded)
    except PayloadError as error:
        raise PayloadError(
            f'The checkpoint "{name}" does not fit its annotation: {error}'
        ) from None


def _codec_of(name: str, function: Callable[..., Any]) -> Codec | None:
    plain = inspect.unwrap(getattr(function, "func", function))
    if not inspect.isroutine(plain) and not inspect.isclass(plain):
        plain = type(plain).__call__
    annotation = getattr(plain, "__annotations__", {}).get("return")
    if annotation is None:
        return None
    known_annotation, codec = _codecs.get(plain.__code__, (None, None))
    if annotation != known_annotation:
        if len(_codecs) >= _MOST_CODECS:
            _codecs.clear()
        handler = Handler(plain, f'checkpoint "{name}"')
        codec = handler.reader(handler.returns, "value")
        _codecs[plain.__code__] = annotation, codec
    return codec

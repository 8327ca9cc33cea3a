"""Reads a checkpoint's value back as the type that its function says it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from pgflowq.definitions.handler import Handler
from pgflowq.errors import PayloadError
from pgflowq.payloads.decoding import TypedDecoder

_MOST_DECODERS = 1024
# By code and not by function, since a handler may define the same function anew in each pass.
_decoders: dict[object, TypedDecoder] = {}


def read_value(name: str, function: Callable[..., Any], encoded: str | bytes) -> Any:
    plain = inspect.unwrap(getattr(function, "func", function))
    if not inspect.isroutine(plain) and not inspect.isclass(plain):
        plain = type(plain).__call__
    annotation = getattr(plain, "__annotations__", {}).get("return")
    if annotation is None:
        return from_json(encoded)
    key = plain.__code__, repr(annotation)
    if not (decoder := _decoders.get(key)):
        if len(_decoders) >= _MOST_DECODERS:
            _decoders.clear()
        handler = Handler(plain, f'checkpoint "{name}"')
        decoder = _decoders[key] = handler.reader(handler.returns, "value")
    try:
        return decoder(encoded)
    except PayloadError as error:
        raise PayloadError(
            f'The checkpoint "{name}" does not fit its annotation: {error}'
        ) from None

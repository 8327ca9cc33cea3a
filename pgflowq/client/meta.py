"""Calls the `on_start` hooks, and checks what they want to travel with a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from pgflowq.definitions.context import META_KEY
from pgflowq.errors import PayloadError
from pgflowq.payloads.encoding import encode
from pgflowq.payloads.limits import PayloadLimits

# It is copied to every subflow and child run, and comes along with every claim.
_MOST_BYTES = 2048


def meta_fields(hooks: Sequence[Callable[[], object]], limits: PayloadLimits) -> dict[str, Any]:
    """The fields of pgflowq.new_run that carry the hooks' dicts, merged into one."""
    meta: dict[Any, object] = {}
    for hook in hooks:
        if (part := hook()) is None:
            continue
        if not isinstance(part, Mapping):
            raise PayloadError(
                f'The on_start hook "{getattr(hook, "__name__", hook)}" returned a value of type '
                f"{type(part).__name__}. Return a dict, or None."
            )
        meta.update(part)
    try:
        encoded = encode(meta, "meta", limits)
    except PayloadError as error:
        raise PayloadError(f"What the on_start hooks returned cannot be stored: {error}") from None
    if len(encoded) > _MOST_BYTES:
        raise PayloadError(
            f"The on_start hooks returned {len(encoded):,} bytes of JSON, and the limit is "
            f"{_MOST_BYTES:,}. Return ids, and put anything larger in the run's input."
        )
    return {"trace_context": {META_KEY: from_json(encoded)}} if meta else {}

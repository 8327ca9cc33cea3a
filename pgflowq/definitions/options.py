"""The options of a step: their types for a checker, and their checks at import."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict, TypeVar

from pgflowq.errors import DefinitionError, PayloadError, choices, seconds
from pgflowq.payloads.encoding import encode
from pgflowq.payloads.limits import PayloadLimits
from pgflowq.queue_names import is_queue_name

T = TypeVar("T")

Duration = float | timedelta
Mode = Literal["fail", "skip", "skip-cascade"]
RetryOn = type[BaseException] | Sequence[type[BaseException]] | Callable[[BaseException], bool]

Dependency = object
"""A step's name, its decorated function, or what `subflow` or `wait_for` returned."""


class HandlerOptions(TypedDict, total=False):
    max_attempts: int
    base_delay: Duration
    max_delay: Duration
    backoff: Literal["exponential", "fixed"]
    retry_on: RetryOn
    timeout: Duration | None
    start_delay: Duration | None
    interruptible: bool
    queue: str
    limit: str | None
    tags: Sequence[str]


class FlowDefaults(HandlerOptions, total=False):
    when_unmet: Mode
    when_exhausted: Mode


class GraphOptions(TypedDict, total=False):
    depends_on: Sequence[Dependency]
    if_: Any
    if_not: Any
    when_unmet: Mode
    when_exhausted: Mode
    tags: Sequence[str]


class StepOptions(HandlerOptions, total=False):
    name: str
    depends_on: Sequence[Dependency]
    if_: Any
    if_not: Any
    when_unmet: Mode
    when_exhausted: Mode


class MapOptions(StepOptions, total=False):
    when_item_exhausted: Literal["fail", "skip"]


class SubflowOptions(GraphOptions, total=False):
    name: str
    start_delay: Duration | None
    when_item_exhausted: Literal["fail", "skip"]


class TaskOptions(HandlerOptions, total=False):
    name: str


DEFAULTS: Mapping[str, Any] = {
    "max_attempts": 3,
    "base_delay": 1.0,
    "max_delay": None,
    "backoff": "exponential",
    "retry_on": None,
    "timeout": None,
    "start_delay": None,
    "interruptible": True,
    "queue": None,
    "limit": None,
    "tags": [],
    "if_": None,
    "if_not": None,
    "when_unmet": "skip",
    "when_exhausted": "fail",
    "when_item_exhausted": "fail",
}

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_LONGEST_NAME = 128
_PATTERN_LIMITS = PayloadLimits(65_536, 32, 0, 0)


def check_name(name: object, what: str) -> str:
    """Refuse a name that a flow or a step cannot have."""
    if not (isinstance(name, str) and len(name) <= _LONGEST_NAME and _NAME.fullmatch(name)):
        raise DefinitionError(
            f"{name!r} cannot name a {what}. Give it a name of at most {_LONGEST_NAME} letters, "
            "digits and single inner underscores that starts with a letter."
        )
    if name.lower() == "run":
        raise DefinitionError(f'"{name}" is reserved for the run\'s input. Rename the {what}.')
    return name


def check_label(name: object, what: str) -> str:
    """Refuse a name that a workflow, an environment or a limit cannot have."""
    if not (isinstance(name, str) and len(name) <= _LONGEST_NAME and _LABEL.fullmatch(name)):
        raise DefinitionError(
            f"{name!r} cannot name {what}. Give it a name of at most {_LONGEST_NAME} letters, "
            "digits, dots, hyphens and underscores that starts with a letter or a digit."
        )
    return name


def refuse_unknown(given: Collection[str], known: Collection[str], owner: str) -> None:
    for option in given:
        if option not in known:
            raise DefinitionError(f'{owner} has no option "{option}". {choices(option, known)}')


def checked_options(given: Mapping[str, Any], allowed: type, owner: str) -> dict[str, Any]:
    """Return options in their plain form, or refuse them in the name of their `owner`."""
    refuse_unknown(given, allowed.__annotations__, owner)
    return {
        option: _CHECKS[option](value, f"{owner}: {option}=") if option in _CHECKS else value
        for option, value in given.items()
    }


def positive_integer(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 2**31:
        raise DefinitionError(f"{what} takes a whole number from 1 up, not {value!r}.")
    return value


def one_of(*allowed: T) -> Callable[[object, str], T]:
    def check(value: object, what: str) -> T:
        if value not in allowed:
            raise DefinitionError(f"{what} takes {' or '.join(map(repr, allowed))}, not {value!r}.")
        return allowed[allowed.index(value)]

    return check


def _optional_seconds(value: Duration | None, what: str) -> float | None:
    return None if value is None else seconds(value, what)


def _timeout(value: Duration | None, what: str) -> float | None:
    if (timeout := _optional_seconds(value, what)) == 0:
        raise DefinitionError(f"{what} must be more than zero. For no timeout, pass None.")
    return timeout


def _queue(value: object, what: str) -> object:
    if value is not None and not is_queue_name(value):
        raise DefinitionError(f"{what} takes a name of printable characters, not {value!r}.")
    return value


def listed(value: object) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return [value]


def _tags(value: object, what: str) -> list[str]:
    tags = listed(value)
    if not all(isinstance(tag, str) and tag and tag.isprintable() for tag in tags):
        raise DefinitionError(f"{what} takes a list of words, not {value!r}.")
    return sorted(set(tags))


def _pattern(value: object, what: str) -> Any:
    try:
        return json.loads(encode(value, what, _PATTERN_LIMITS))
    except PayloadError as error:
        raise DefinitionError(f"{error} A condition is a JSON pattern.") from None


def _retry_on(value: Any, what: str) -> Callable[[BaseException], bool]:
    if callable(value) and not isinstance(value, type):
        return value  # type: ignore[no-any-return]
    kinds = tuple(listed(value))
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise DefinitionError(f"{what} takes exception classes or a function, not {value!r}.")
    return lambda error: isinstance(error, kinds)


_mode = one_of("fail", "skip", "skip-cascade")

_CHECKS: Mapping[str, Callable[[Any, str], Any]] = {
    "max_attempts": positive_integer,
    "base_delay": seconds,
    "max_delay": _optional_seconds,
    "backoff": one_of("exponential", "fixed"),
    "retry_on": _retry_on,
    "timeout": _timeout,
    "start_delay": _optional_seconds,
    "interruptible": one_of(True, False),
    "queue": _queue,
    "tags": _tags,
    "depends_on": lambda value, _: [] if value is None else listed(value),
    "if_": _pattern,
    "if_not": _pattern,
    "when_unmet": _mode,
    "when_exhausted": _mode,
    "when_item_exhausted": one_of("fail", "skip"),
}

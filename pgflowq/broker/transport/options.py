"""What `broker_transport_options` can set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pgflowq.broker.celery.settings import TRANSPORT_OPTIONS, warn_once
from pgflowq.broker.celery.timeouts import Timeouts
from pgflowq.broker.leases import DEFAULT_LEASE_SECONDS
from pgflowq.errors import ConfigurationError
from pgflowq.suggestions import choices

_HIGHEST_FIRST = {"highest_first": True, "lowest_first": False}
_QUEUE_ORDERS = ("round_robin", "priority", "sorted")


class Options(NamedTuple):
    """The transport options, checked and with their defaults."""

    lease_seconds: float
    polling_interval: float
    max_lost_leases: int
    highest_first: bool | None
    """None leaves it to each queue: one with a maximum priority was written for RabbitMQ."""
    priority_steps: tuple[int, ...]
    queue_order: str
    key_prefix: str
    timeouts: Timeouts


def read_options(given: Mapping[str, Any]) -> Options:
    """Check the options that pgflowq acts on, and warn of those that have no effect."""
    TRANSPORT_OPTIONS.warn_of_ignored(given)
    written_for_redis = "priority_steps" in given or "queue_order_strategy" in given
    order = given.get("priority_order", "lowest_first" if written_for_redis else None)
    if order is not None and order not in _HIGHEST_FIRST:
        raise ConfigurationError(
            f"The transport option priority_order cannot be {order!r}. "
            + choices(str(order), _HIGHEST_FIRST)
        )
    return Options(
        lease_seconds=_positive(given, "visibility_timeout") or DEFAULT_LEASE_SECONDS,
        polling_interval=_positive(given, "polling_interval") or 2,
        max_lost_leases=int(_positive(given, "max_lost_leases") or 5),
        highest_first=None if order is None else _HIGHEST_FIRST[order],
        priority_steps=_priority_steps(given.get("priority_steps") or ()),
        queue_order=_queue_order(given.get("queue_order_strategy") or "round_robin"),
        key_prefix=_key_prefix(given.get("global_keyprefix") or ""),
        timeouts=Timeouts(
            answer=_positive(given, "socket_timeout"),
            connect=_positive(given, "socket_connect_timeout"),
        ),
    )


def _positive(given: Mapping[str, Any], name: str) -> float | None:
    """The number that is given under `name`, if any."""
    value = given.get(name)
    if value is not None and not (isinstance(value, int | float) and 0 < value < 2**31):
        raise _wrong_value(name, "a number above zero", value)
    return value


def _priority_steps(steps: object) -> tuple[int, ...]:
    if not isinstance(steps, list | tuple | range) or not all(isinstance(s, int) for s in steps):
        raise _wrong_value("priority_steps", "a list of whole numbers", steps)
    return tuple(sorted(steps))


def _queue_order(strategy: object) -> str:
    if strategy in _QUEUE_ORDERS:
        return str(strategy)
    warn_once(
        f"The transport option queue_order_strategy cannot be {strategy!r} on pgflowq, so queues "
        f"take turns. {choices(str(strategy), _QUEUE_ORDERS)}"
    )
    return "round_robin"


def _key_prefix(prefix: object) -> str:
    if not isinstance(prefix, str) or not prefix.isprintable():
        raise _wrong_value("global_keyprefix", "printable text", prefix)
    return prefix


def _wrong_value(name: str, expected: str, value: object) -> ConfigurationError:
    return ConfigurationError(f"The transport option {name} takes {expected}, not {value!r}.")

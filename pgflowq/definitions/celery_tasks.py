"""Recognises a Celery task, and finds the function that it was made from.

A task's decorator returns a proxy. Almost any use of that, even `isinstance` or `==`, makes Celery
read its configuration, which may not be ready while modules are being imported.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple


class Declaration(NamedTuple):
    function: Callable[..., Any]
    takes_self: bool
    """Whether the function's first parameter is the task, as with `bind=True`."""
    name: str
    identity: object
    """It is the same for a task and for each of its proxies."""


def declaration_of(candidate: Any) -> Declaration | None:
    """How a Celery task was declared, or None for anything else."""
    if _is_a(candidate, "celery.local", "Proxy"):
        if declared := _of_lazy_task(candidate) or _of_shared_task(candidate):
            return declared
        candidate = candidate._get_current_object()
    if not _is_a(candidate, "celery.app.task", "Task"):
        return None
    # `autoretry_for` wraps the method.
    run: Any = inspect.unwrap(candidate.run, stop=inspect.ismethod)
    declared = _of_function(getattr(run, "__func__", run), inspect.ismethod(run))
    if getattr(candidate, "_decorated", False):
        return declared
    # A task that is written as a class. Its function is called `run`, and may be inherited.
    name = (candidate.name or type(candidate).__name__).rpartition(".")[2]
    return declared._replace(name=name, identity=candidate)


def identity_of(candidate: Any) -> Any:
    """What stands for a Celery task in comparisons. Anything else stands for itself."""
    declared = declaration_of(candidate)
    return declared.identity if declared else candidate


def _is_a(candidate: object, module_name: str, class_name: str) -> bool:
    """Nobody has a Celery task without having imported Celery, so this never imports it."""
    kind = getattr(sys.modules.get(module_name), class_name, None)
    return kind is not None and issubclass(type(candidate), kind)


def _of_function(function: Callable[..., Any], takes_self: bool) -> Declaration:
    return Declaration(function, takes_self, function.__name__, inspect.unwrap(function))


def _of_lazy_task(proxy: object) -> Declaration | None:
    """Until its first use, the proxy from `@celery.task` holds that decorator's arguments."""
    if getattr(_held(proxy, "local"), "__name__", None) != "_task_from_fun":
        return None
    return _of_function(_held(proxy, "args")[0], bool(_held(proxy, "kwargs").get("bind")))


def _of_shared_task(proxy: object) -> Declaration | None:
    """`@shared_task` leaves its options in a callback, which Celery calls for each app."""
    function = _closure(_held(proxy, "local")).get("fun")
    if function is None:
        return None
    for callback in list(getattr(sys.modules["celery._state"], "_on_app_finalizers", ())):
        names = _closure(callback)
        if names.get("fun") is function and "options" in names:
            return _of_function(names["fun"], bool(names["options"].get("bind")))
    return None


def _held(proxy: object, name: str) -> Any:
    try:
        return object.__getattribute__(proxy, f"_Proxy__{name}")
    except AttributeError:
        return None


def _closure(function: object) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))

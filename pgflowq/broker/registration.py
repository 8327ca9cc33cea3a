"""Teaches kombu and Celery the `pgflowq://` scheme. It must import quickly, and never fail.

kombu has no entry points for transports, but it loads those for serializers, so this module poses
as a serializer that can neither encode nor decode. Celery loads the serializers before it connects.
Plain kombu does not, so `import pgflowq` imports this module too. Since kombu and Celery take far
longer to import than pgflowq's root does, each is adapted only once the program itself imports it.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import PathFinder
from typing import Any

NO_SERIALIZER = (None, None, "application/x-pgflowq-unused", "binary")


def _add_transport(transports: Any) -> None:
    transports.TRANSPORT_ALIASES.setdefault("pgflowq", "pgflowq.broker.transport:Transport")


def _mask_reports(utils: Any) -> None:
    import_module("pgflowq.broker.celery.masking").mask_reports(utils)


class _AdaptOnImport:
    """An import hook that lets one module load as usual, and then passes it to `adapt`."""

    def __init__(self, name: str, adapt: Callable[[Any], None]) -> None:
        self._name = name
        self._adapt = adapt

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader

        def load_and_adapt(module: object) -> None:
            del loader.exec_module  # Uncovers the loader's own method.
            loader.exec_module(module)
            self._adapt(module)

        loader.exec_module = load_and_adapt
        return spec


if "kombu" in sys.modules:
    _add_transport(import_module("kombu.transport"))
else:
    sys.meta_path.insert(0, _AdaptOnImport("kombu.transport", _add_transport))

if "celery.app.utils" in sys.modules:
    _mask_reports(sys.modules["celery.app.utils"])
else:
    sys.meta_path.insert(0, _AdaptOnImport("celery.app.utils", _mask_reports))

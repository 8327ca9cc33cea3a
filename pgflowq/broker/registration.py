"""Teaches kombu the `pgflowq://` scheme. It must import quickly, and never fail.

kombu has no entry points for transports, but it loads those for serializers, so this module poses
as a serializer that can neither encode nor decode. Celery loads the serializers before it connects.
Plain kombu does not, so `import pgflowq` imports this module too. Since kombu takes far longer to
import than pgflowq's root does, the scheme is added only once the program itself imports kombu.
"""

import sys
from importlib.machinery import PathFinder
from typing import Any

NO_SERIALIZER = (None, None, "application/x-pgflowq-unused", "binary")


def _register() -> None:
    from kombu.transport import TRANSPORT_ALIASES

    TRANSPORT_ALIASES.setdefault("pgflowq", "pgflowq.broker.transport:Transport")


class _RegisterOnImport:
    """An import hook that lets `kombu.transport` load as usual, and then adds the scheme."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "kombu.transport" or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader

        def load_and_register(module: object) -> None:
            del loader.exec_module  # Uncovers the loader's own method.
            loader.exec_module(module)
            _register()

        loader.exec_module = load_and_register
        return spec


if "kombu" in sys.modules:
    _register()
else:
    sys.meta_path.insert(0, _RegisterOnImport())

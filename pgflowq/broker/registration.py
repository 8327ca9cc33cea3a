"""Teaches kombu the `pgflowq://` scheme.

kombu has no entry points for transports, but it loads those for serializers, so this module poses
as a serializer that can neither encode nor decode. Celery loads the serializers before it connects,
and plain kombu does not, so `import pgflowq` imports this too. It must stay light, and not fail.
"""

from kombu.transport import TRANSPORT_ALIASES

TRANSPORT_ALIASES.setdefault("pgflowq", "pgflowq.broker.transport:Transport")

NO_SERIALIZER = (None, None, "application/x-pgflowq-unused", "binary")

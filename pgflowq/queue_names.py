"""What a queue may be called. Flows and Celery have the same rule."""

MAX_QUEUE_NAME_LENGTH = 500


def is_queue_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_QUEUE_NAME_LENGTH and name.isprintable()

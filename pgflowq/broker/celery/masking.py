"""Keeps the passwords in `pgflowq://` URLs out of `celery report` and `inspect conf`.

Celery hides `user:password@`, but prints a URL's query, where libpq takes passwords too. It does
so without making the backend, so nothing of ours could hide or refuse them at that point.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeGuard

from pgflowq.errors import ConfigurationError

_SCHEME = "pgflowq://"


def mask_reports(utils: Any) -> None:
    """Have the module `celery.app.utils` leave the masking of our URLs to us."""
    name = "sanitize_url" if hasattr(utils, "sanitize_url") else "maybe_sanitize_url"  # Celery 5.3
    sanitize_url, filter_settings = getattr(utils, name), utils.filter_hidden_settings

    def sanitize_any_url(url: object, *args: Any, **kwargs: Any) -> object:
        return _masked(url) if _is_ours(url) else sanitize_url(url, *args, **kwargs)

    setattr(utils, name, sanitize_any_url)
    utils.filter_hidden_settings = lambda settings: filter_settings(_masked(settings))


def _is_ours(url: object) -> TypeGuard[str]:
    return isinstance(url, str) and url.startswith(_SCHEME)


def _masked(value: object) -> object:
    """A setting's value, with each of our URLs in it cut down to its user, hosts and database."""
    if isinstance(value, Mapping):
        return {name: _masked(each) for name, each in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_masked, value))
    if not _is_ours(value) or value == _SCHEME:
        return value
    from pgflowq.db.url import describe_url  # It imports psycopg, which takes a while.

    try:
        return describe_url(value, "pgflowq")
    except ConfigurationError:
        return f"{_SCHEME}unreadable"

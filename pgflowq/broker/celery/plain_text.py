"""Makes text from a message or a task fit to store for operators."""

from __future__ import annotations


def plain_text(value: object, longest: int = 200) -> str | None:
    """A string, cut short and without the characters that PostgreSQL refuses. Otherwise None."""
    if not isinstance(value, str):
        return None
    text = value if len(value) <= longest else f"{value[: longest - 1]}…"
    return text.replace("\0", "?").encode(errors="replace").decode()

"""The end of an error message about a name that is not known."""

import difflib
from collections.abc import Iterable


def choices(wrong: str, known: Iterable[str]) -> str:
    """Say what could have been meant instead of the name `wrong`."""
    names = sorted(known)
    closest = difflib.get_close_matches(wrong, names, n=1)
    guess = f'Did you mean "{closest[0]}"? ' if closest else ""
    return f"{guess}Known: {', '.join(names) or 'none'}."


def looks_like_typo(name: str, known: Iterable[str]) -> bool:
    """True of "tenat" beside "tenant", and not of "tenant" beside "tenant_id"."""
    return bool(difflib.get_close_matches(name, list(known), n=1, cutoff=0.82))

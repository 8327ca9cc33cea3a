"""Wording that the commands, the dashboard and the doctor's checks share."""


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 run" or "2,000 runs"."""
    ending = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def shorten(text: str, longest: int) -> str:
    """Cut text to `longest` characters, of which the last is then an ellipsis."""
    return text if len(text) <= longest else f"{text[: longest - 1]}…"

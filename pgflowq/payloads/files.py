"""JSON and JSON Lines, read from a file as an editor or a shell has saved it."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from pgflowq.errors import PayloadError
from pgflowq.payloads.encoding import JsonText
from pgflowq.payloads.limits import too_large


def read_document(file: BinaryIO, longest: int) -> JsonText:
    """The whole file, which is refused as soon as it has more than `longest` characters."""
    with _as_text(file) as text:
        return _bounded(text.read(longest + 1), longest, "The input")


def read_lines(file: BinaryIO, longest: int) -> Iterator[tuple[int, JsonText]]:
    """Each line that is not blank, with its number."""
    with _as_text(file) as text:
        for number, line in enumerate(iter(lambda: text.readline(longest + 2), ""), start=1):
            # Files that were joined with `cat` keep their byte order marks.
            bare = line.removesuffix("\n").removeprefix("\ufeff")
            if (document := _bounded(bare, longest, f"Line {number}")).text.strip():
                yield number, document


@contextmanager
def _as_text(file: BinaryIO) -> Iterator[io.TextIOWrapper]:
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    encoding = json.detect_encoding(buffered.peek(4)[:4])
    try:
        # Bytes that are not UTF-8 become surrogates, which are refused along with their line.
        yield io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
    except UnicodeError:
        raise PayloadError(f"The input is damaged {encoding}. Save it as UTF-8.") from None


def _bounded(text: str, longest: int, what: str) -> JsonText:
    if len(text) > longest:
        raise too_large(what, longest)
    return JsonText(text)

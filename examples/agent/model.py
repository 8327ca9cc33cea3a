"""A stand-in for a language model that charges for each call. The charges go to bill.txt."""

import time
from pathlib import Path

from pydantic import BaseModel


class Reply(BaseModel):
    text: str
    searches: list[str] = []


def ask_model(notes: list[str]) -> Reply:
    """The first note is the question, and the others are what searches have found."""
    with Path("bill.txt").open("a") as bill:
        print(f"Paid for a call. Notes sent: {len(notes)}", file=bill)
    time.sleep(1)
    match notes:
        case [question]:
            return Reply(text="I need facts.", searches=[f"{question} news", f"{question} history"])
        case [question, _, _]:
            return Reply(text="I need one more.", searches=[f"{question} prices"])
        case _:
            return Reply(text=f"A report on {notes[0]}, from {len(notes) - 1} pages.")

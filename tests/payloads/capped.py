"""Tries to start every excessive value, under a cap on memory and CPU time.

A missing check then ends this process, and not the machine.
"""

import json
import resource
import sys

from pgflowq import PayloadError
from tests.payloads.values import EXCESSIVE

MOST_BYTES = 2**30
MOST_CPU_SECONDS = 60


def cap():
    for kind, most in (resource.RLIMIT_DATA, MOST_BYTES), (resource.RLIMIT_CPU, MOST_CPU_SECONDS):
        resource.setrlimit(kind, (most, most))


def refusal(start, value):
    try:
        start(value)
    except PayloadError as error:
        return str(error)
    return "it was accepted"


if __name__ == "__main__":
    from tests.payloads.app import anything

    cap()
    refusals = {name: refusal(anything.start, make()) for name, (make, _) in EXCESSIVE.items()}
    json.dump(refusals, sys.stdout)

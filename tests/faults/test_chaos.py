"""A short chaos run: every kind of fault once."""

import subprocess
import sys

import pytest

from tests.support.workers import ROOT


@pytest.mark.slow
def test_nothing_is_lost():
    # With fewer tasks, it would end before every scenario had been played.
    size = ["--tasks=3000", "--rounds=1", "--flow-workers=2"]
    with subprocess.Popen([sys.executable, "-m", "tests.faults.chaos", *size], cwd=ROOT) as run:
        try:
            assert run.wait() == 0
        finally:
            run.terminate()  # It then stops its servers and workers.

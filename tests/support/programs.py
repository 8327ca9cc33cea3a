"""Programs that some tests need and `make test` does not install."""

import os
import shutil

import pytest


def require_program(name):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    if path := shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"):
        return path
    return skip_outside_ci(f"{name} is not installed; `scripts/install test-programs` installs it")


def skip_outside_ci(reason):
    """Skip the test for lack of something. CI installs all that tests need, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

"""The released package, taken from the repository's history, beside the current one."""

import os
import subprocess
import sys

import pytest

from tests.support.programs import require_program, skip_outside_ci
from tests.support.workers import ROOT

RELEASED_COMMIT = "320b0d529a7070d582fb6cbfa3dd17be717092b1"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A directory in which Python imports the released pgflowq, and the current tests."""
    paths = ["pgflowq", "docs", "README.md", "pyproject.toml"]
    command = [require_program("git"), "archive", RELEASED_COMMIT, *paths]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        skip_outside_ci(
            f"the released commit {RELEASED_COMMIT[:7]} is not in this copy's git history"
        )
    directory = tmp_path_factory.mktemp("released").resolve()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    (directory / "tests").symlink_to(ROOT / "tests")
    return directory


@pytest.fixture(scope="session")
def checkouts(released):
    """Where to start a process so that it runs each version of the package."""
    return {"released": released, "current": ROOT}


@pytest.fixture(scope="session")
def python(checkouts):
    """Runs Python with one version of the package on a database, and returns what it prints."""

    def run(version, url, *arguments):
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=checkouts[version],
            env=os.environ | {"PGFLOWQ_DATABASE_URL": url},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{arguments}\n{result.stdout}{result.stderr}"
        return result.stdout

    return run

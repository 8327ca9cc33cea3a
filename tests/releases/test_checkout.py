"""A repository that git does not trust, as in a container that runs as another user."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from pgflowq.errors import ConfigurationError
from pgflowq.releases.checkout import current_checkout, current_commit
from pgflowq.releases.worktree import restart_in_worktree


@pytest.fixture(autouse=True)
def _in_anothers_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    subprocess.run(["git", "init", "--quiet"], check=True)
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")


def test_cutting_and_serving_a_release_lead_with_the_cause(tmp_path):
    cause = f"^git refuses .*dubious ownership.*safe.directory .*{tmp_path.name}`"
    with pytest.raises(ConfigurationError, match=cause):
        current_checkout()
    with pytest.raises(ConfigurationError, match=cause):
        restart_in_worktree(SimpleNamespace(id=1, git_commit="abcd"), "", [])


def test_a_process_that_needs_no_release_goes_on_with_one_warning(caplog):
    assert [current_commit(), current_commit()] == [None, None]
    (warning,) = caplog.messages
    assert "dubious ownership" in warning

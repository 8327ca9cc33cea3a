"""Removes the worktrees of releases that are no longer served."""

from __future__ import annotations

import fcntl
from contextlib import suppress
from pathlib import Path

from pgflowq.db.database import Database
from pgflowq.releases.checkout import COMMIT, GitError, git
from pgflowq.releases.worktree import locked, use_file, worktrees_home

_LIVE_COMMITS = "select distinct git_commit from pgflowq.worker_states where is_live"


def remove_unused_worktrees(database: Database, keep: str) -> None:
    """Remove this repository's worktrees that nothing uses, except that of the commit `keep`.

    It is housekeeping beside another job, so what cannot be removed stays without a word.
    """
    with suppress(GitError, OSError):
        if not (home := worktrees_home()).is_dir():
            return
        with locked(home):
            kept = {keep, *(commit for (commit,) in database.fetch(_LIVE_COMMITS))}
            for worktree in home.iterdir():
                if COMMIT.fullmatch(worktree.name) and worktree.name not in kept:
                    with suppress(GitError, OSError):
                        _remove_if_unused(worktree)


def _remove_if_unused(worktree: Path) -> None:
    with use_file(worktree).open("a") as use:
        fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Raises OSError while a worker has it.
        if not _has_process(worktree) and not _has_own_files(worktree):
            git("worktree", "remove", "--force", str(worktree))
            use_file(worktree).unlink()


def _has_process(worktree: Path) -> bool:
    """Workers of earlier releases take no lock, and may be another database's. Linux shows them."""
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (directory / "cwd").readlink().is_relative_to(worktree):
                return True
    return False


def _has_own_files(worktree: Path) -> bool:
    """Whether it holds something that git could not bring back, such as a handler's output."""
    status = git("status", "--porcelain", "--ignored", "--untracked-files=all", directory=worktree)
    return any("__pycache__/" not in line for line in status.splitlines())

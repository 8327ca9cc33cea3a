"""Which commit the code in the current directory is."""

from __future__ import annotations

import logging
import os
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pgflowq.errors import ConfigurationError

COMMIT_VARIABLE = "PGFLOWQ_GIT_COMMIT"
BRANCH_VARIABLE = "PGFLOWQ_GIT_BRANCH"

COMMIT = re.compile("[0-9a-f]{4,64}")


class GitError(ConfigurationError):
    """git is missing, or has refused."""


class ForeignRepository(ConfigurationError):
    """The code is in a repository, but git does not trust the user who owns it."""


@dataclass(frozen=True)
class Checkout:
    commit: str
    branch: str | None


def current_checkout() -> Checkout:
    """What the variables say, or else git. Raises GitError if the code is no commit's."""
    branch = os.environ.get(BRANCH_VARIABLE, "").strip() or None
    if commit := declared_commit():
        return Checkout(commit, branch)
    try:
        commit = git("rev-parse", "--verify", "HEAD")
    except GitError as error:
        raise GitError(f"{error} Without git, set {COMMIT_VARIABLE}.") from None
    if changed := changed_files():
        raise GitError(
            f"The code differs from commit {commit[:12]}, in {', '.join(changed[:5])}. "
            "Commit or stash the changes."
        )
    return Checkout(commit, branch or git("branch", "--show-current") or None)


def current_commit() -> str | None:
    """The commit that this code is, if it is any."""
    try:
        return current_checkout().commit
    except ForeignRepository as error:
        _warn_once(f"This process belongs to no release. {error}")
    except GitError:
        pass
    return None


def declared_commit() -> str | None:
    commit = os.environ.get(COMMIT_VARIABLE, "").strip().lower()
    if commit and not COMMIT.fullmatch(commit):
        raise ConfigurationError(
            f"{COMMIT_VARIABLE} takes a commit's hash, as `git rev-parse HEAD` prints it, "
            f"not {commit!r}."
        )
    return commit or None


def changed_files(directory: Path | None = None) -> list[str]:
    """The tracked files that differ from the commit."""
    status = git("status", "--porcelain", "--untracked-files=no", directory=directory)
    return [line[3:] for line in status.splitlines()]


def git(*arguments: str, directory: Path | None = None) -> str:
    try:
        ended = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise GitError(f"git cannot be run: {error.strerror}.") from None
    if ended.returncode:
        said = " ".join(os.fsdecode(ended.stderr).split()).removesuffix(".")
        # The setting's name is the same in every language that git speaks.
        if remedy := re.search("git config .*safe.directory .*", os.fsdecode(ended.stderr)):
            raise ForeignRepository(
                'git refuses the repository, which belongs to another user ("dubious ownership"). '
                f"Run as its owner, or trust it with `{remedy[0]}`, or set {COMMIT_VARIABLE} if "
                "the code in place is the commit's."
            )
        raise GitError(f"`git {arguments[0]}` failed: {said}.")
    return os.fsdecode(ended.stdout).rstrip("\n")


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("pgflowq").warning("%s", message)

"""Releases: an app's flows frozen under a git commit, and the worktrees that serve them."""

"""The former name of `stored`, until its users have moved."""

from pgflowq.schedules.stored import *  # noqa: F403
from pgflowq.schedules.stored import WorkflowRow

Saved = WorkflowRow

"""Checks of the work that a key's order or a paused limit keeps waiting. `checks.py` lists them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from shlex import quote

from pgflowq.db.database import Database
from pgflowq.operations.doctor.finding import Finding, all_clear, warning
from pgflowq.operations.limits import is_endless, list_limits, subject
from pgflowq.operations.wording import counted

_LONG_WAIT = timedelta(minutes=5)
_SLOW_AFTER = timedelta(hours=1)
# A shorter pause is a handler's usual answer to a busy service, and ends by itself.
_LONG_PAUSE = timedelta(hours=1)
_MOST_KEYS = 10
# Where held_up_keys stops counting.
_MOST_RUNS_BEHIND = 10_000


@all_clear("No key is held up by a stuck run.")
def held_up_keys(database: Database) -> Iterator[Finding]:
    statement = "select * from pgflowq.held_up_keys(%s, %s, %s)"
    rows = database.fetch(statement, [_LONG_WAIT, _SLOW_AFTER, _MOST_KEYS + 1])
    for flow, key, run_id, behind, reason in rows[:_MOST_KEYS]:
        at_least = "at least " if behind == _MOST_RUNS_BEHIND else ""
        yield warning(
            f"Run {run_id} of {flow} holds up the key {json.dumps(key, ensure_ascii=False)}, with "
            f"{at_least}{counted(behind, 'run')} behind it. "
            f"{reason or 'One of its steps has been going for over an hour.'}",
            f"See `pgflowq show {run_id}`. Mend what it waits for, or let the next run go with "
            f"`pgflowq cancel {run_id}`.",
        )
    if len(rows) > _MOST_KEYS:
        message = f"More keys are held up than these {_MOST_KEYS}."
        yield warning(message, "Deal with those, and then run `pgflowq doctor` again.")


@all_clear("No limit is paused for long.")
def paused_limits(database: Database) -> Iterator[Finding]:
    now = database.now()
    for limit in list_limits(database, _MOST_KEYS):
        at_least = "at least " if limit.is_capped else ""
        pauses: list[tuple[str | None, datetime | None, int]] = [
            (None, limit.paused_until, limit.waiting),
            *((key.key, key.paused_until, key.waiting) for key in limit.keys),
        ]
        for key, until, waiting in pauses:
            if until is None or until < now + _LONG_PAUSE:
                continue
            end = f"{until.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
            option = "" if key is None else f" --key {quote(key)}"
            yield warning(
                f"{subject(limit.name, key)} is paused until "
                f"{'it is resumed' if is_endless(until) else end}, "
                f"and holds {at_least}{counted(waiting, 'task')}.",
                f"Run `pgflowq limits resume {quote(limit.name)}{option}`.",
            )

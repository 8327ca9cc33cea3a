"""Ends the waits of a run that has nothing else to do, so that no test has to wait for them."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from pgflowq.client.client import Client
from pgflowq.db.statements import statements
from pgflowq.errors import RunStateError
from pgflowq.testing.mocks import NO_MOCK, RunMocks

SQL = statements(__file__)

_MOST_SKIPS = 1000


class _Wait(NamedTuple):
    run_id: str
    step_id: int
    task_index: int | None
    """None for a `wait_for` step, which has no task."""
    name: str
    flow_name: str
    step_name: str
    is_for_signal: bool
    ends_by_itself: bool


class Waits:
    """The `wait_for` steps, and the handlers' sleeps and waits for signals, of a run's family."""

    def __init__(self, client: Client, run_id: str, mocks: RunMocks) -> None:
        self._client = client
        self._database = client.database
        self._family = {"run": run_id}
        self._mocks = mocks
        self._skips: Counter[object] = Counter()

    def end_one(self) -> bool:
        """Send a mock's signal, or else skip to the first end of a sleep or a timeout."""
        waits = list(map(_Wait._make, self._database.fetch(SQL["waits"], self._family)))
        for wait in waits:
            payload = self._mocks.for_signal(wait.flow_name, wait.name)
            if wait.is_for_signal and payload is not NO_MOCK:
                return self._client.get_run(wait.run_id).signal(wait.name, payload)
        if waits:
            self._skip(waits[0])
        return bool(waits)

    def awaited_signals(self) -> list[tuple[str, str]]:
        """The flow and the name of every signal that a handler has ever waited for."""
        return self._database.fetch(SQL["awaited_signals"], self._family)

    def _skip(self, wait: _Wait) -> None:
        is_step = wait.task_index is None
        if not wait.ends_by_itself:
            what = "a signal" if is_step else f'the signal "{wait.name}"'
            raise RunStateError(
                f'step "{wait.step_name}" waits for {what}, and has no timeout. Give it its '
                f'payload with mocks={{"{wait.flow_name}.{wait.name}": ...}}, or signal the run '
                "first."
            )
        if is_step:
            self._database.fetch_once(SQL["skip_timeout"], wait._asdict())
            self._database.fetch_once(SQL["expire_waits"])
            return
        task = wait.run_id, wait.step_id, wait.task_index
        self._skips[task] += 1
        if self._skips[task] > _MOST_SKIPS:
            raise RunStateError(
                f'step "{wait.step_name}" has slept or timed out {_MOST_SKIPS:,} times. No time '
                "passes here, so mock the step, or what it waits for."
            )
        self._database.fetch_once(SQL["skip_handlers_wait"], wait._asdict())

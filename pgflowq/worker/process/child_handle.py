"""A child process, from the supervisor's side."""

from __future__ import annotations

import os
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from pgflowq.worker.in_flight import InFlightTask
from pgflowq.worker.process.child import Descriptors
from pgflowq.worker.process.fork_server import ForkServer, kill_group
from pgflowq.worker.process.process_table import ProcessTable
from pgflowq.worker.process.protocol import TICKET_BYTES, Channel

Listener = Callable[["ChildProcess", list[Any]], None]


class ChildProcess:
    def __init__(
        self, forker: ForkServer, greeting: object, on_news: Listener, on_questions: Listener
    ) -> None:
        self.pid: int | None = None
        self.is_ready = False
        self.is_retiring = False
        self.was_killed = False
        self.tasks_given = 0
        self.queued: deque[InFlightTask] = deque()
        """The sync tasks that it has been handed. The first is the one that runs."""
        self.overlapping: dict[int, InFlightTask] = {}

        work, their_work = socket.socketpair()
        control, their_control = socket.socketpair()
        questions, their_questions = socket.socketpair()
        self._ticket_slot, self._ticket_tray = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        theirs = (their_work, self._ticket_tray, their_control, their_questions)
        forker.request(Descriptors._make([*(end.fileno() for end in theirs), their_lifeline]))
        os.close(their_lifeline)
        for end in (their_work, their_control, their_questions):
            end.close()
        self._work = Channel(work, lambda messages: on_news(self, messages))
        self._control = Channel(control, lambda messages: on_news(self, messages))
        self._questions = Channel(questions, lambda messages: on_questions(self, messages))
        self._questions.send(greeting)

    @property
    def running(self) -> list[InFlightTask]:
        head = [self.queued[0]] if self.queued else []
        return [*head, *self.overlapping.values()]

    def run_in_turn(self, assignments: list[InFlightTask]) -> None:
        self.queued.extend(assignments)
        self._work.send(self._orders(assignments))
        self._ticket_slot.sendall(b"".join(a.job.token.to_bytes(TICKET_BYTES) for a in assignments))

    def run_overlapping(self, assignments: list[InFlightTask]) -> None:
        self.overlapping.update((a.job.token, a) for a in assignments)
        self._control.send(("run", self._orders(assignments)))

    def take_back(self) -> list[InFlightTask]:
        """Take back, in order, the sync tasks that have not started."""
        taken: list[InFlightTask] = []
        while True:
            try:
                tickets = self._ticket_tray.recv(65536, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            if not tickets:
                break
            taken += (self.queued.pop() for _ in range(len(tickets) // TICKET_BYTES))
        for assignment in taken:
            assignment.child = assignment.began_at = None
        self.tasks_given -= len(taken)
        return taken[::-1]

    def interrupt(self, assignment: InFlightTask) -> None:
        self._control.send(("stop", assignment.job.token, assignment.why_stopped()))

    def answer(self, payload: str | None) -> None:
        self._questions.send(payload)

    def dismiss(self) -> None:
        """Let an idle child exit."""
        self._ticket_slot.close()

    def kill(self) -> None:
        self.was_killed = self.is_retiring = True
        if self.pid:
            started = ProcessTable().started_by(self.pid)  # Some may have left its group.
            kill_group(self.pid)
            for process in started:
                process.kill()

    def read_last_words(self) -> None:
        while self._work.read() or self._control.read():
            pass

    def close(self) -> None:
        for link in (self._work, self._control, self._questions):
            link.close()
        self._ticket_slot.close()
        self._ticket_tray.close()
        os.close(self._lifeline)

    def _orders(self, assignments: list[InFlightTask]) -> list[tuple[Any, ...]]:
        self.tasks_given += len(assignments)
        for assignment in assignments:
            assignment.child = self
        return [assignment.order for assignment in assignments]

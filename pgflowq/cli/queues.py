"""`pgflowq queues`."""

from __future__ import annotations

from datetime import timedelta

import click

from pgflowq.cli.groups import ListingGroup
from pgflowq.cli.options import json_option, with_database
from pgflowq.cli.output import console, print_json, print_table, say, shortened, text
from pgflowq.db.database import Database
from pgflowq.operations.dead_letters import (
    DeadLetter,
    discard_set_aside,
    list_set_aside,
    replay_set_aside,
)
from pgflowq.operations.queues import face_of, list_queues, pause_queue, purge_queue, resume_queue
from pgflowq.operations.wording import counted
from pgflowq.payloads.encoding import JsonText

_ID = click.IntRange(1, 2**63 - 1)
_WHOLE_BODY = 2**31 - 1
_ids_argument = click.argument("ids", metavar="[ID]...", nargs=-1, type=_ID)
_yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")


@click.group(cls=ListingGroup)
def queues() -> None:
    """See, pause and purge queues, and replay what was set aside."""


@queues.command("list")
@json_option
@with_database
def list_(database: Database, as_json: bool) -> None:
    """List the queues of flows and of Celery. This is the default."""
    found = list_queues(database)
    if as_json:
        print_json([queue._asdict() for queue in found])
        return
    rows = [
        (
            *(q.name, q.face, text("paused", "yellow") if q.paused else "open"),
            *(q.depth, q.delayed, q.running),
            *(q.oldest_age and timedelta(seconds=q.oldest_age), q.set_aside),
        )
        for q in found
    ]
    headers = ["Queue", "Of", "State", "Depth", "Delayed", "Running", "Oldest", "Set aside"]
    print_table(headers, rows, empty="There is no queue yet. A worker or a start makes them.")


@queues.command()
@click.argument("queue")
@with_database
def pause(database: Database, queue: str) -> None:
    """Stop workers from taking more. What they hold is finished, and starts still queue."""
    say(f'"{queue}" ', "is paused." if pause_queue(database, queue) else "was paused already.")
    if face_of(database, queue) == "celery":
        say("Tasks that Celery workers have prefetched will still start.")


@queues.command()
@click.argument("queue")
@with_database
def resume(database: Database, queue: str) -> None:
    """Let workers take from a paused queue again."""
    say(f'"{queue}" ', "is resumed." if resume_queue(database, queue) else "was not paused.")


@queues.command()
@click.argument("queue")
@_yes_option
@json_option
@with_database
def purge(database: Database, queue: str, yes: bool, as_json: bool) -> None:
    """Remove what waits in a queue, due or not.

    A Celery queue's messages are deleted. In a flow queue, each run that has a task waiting there
    is cancelled, and `pgflowq retry` can take it up again.
    """
    if is_celery := face_of(database, queue) == "celery":
        _confirm(yes, f"Delete every message that waits in {queue!r}?")
    else:
        _confirm(yes, f"Cancel every run that has a task waiting in {queue!r}?")
    with console(stderr=True).status("Purging"):
        purged = purge_queue(database, queue)
    if as_json:
        print_json(purged._asdict())
        return
    if not is_celery:
        say(f"Cancelled {counted(purged.cancelled_runs, 'run')}.")
    if is_celery or purged.deleted_messages:
        say(f"Deleted {counted(purged.deleted_messages, 'message')}.")


@queues.command("set-aside")
@click.argument("queue", required=False)
@click.option(
    "-n", "--limit", type=click.IntRange(1, 10_000), default=20, show_default=True, help="How many."
)
@click.option("--before", type=_ID, metavar="ID", help="Only those older than this one.")
@json_option
@with_database
def set_aside(
    database: Database, queue: str | None, limit: int, before: int | None, as_json: bool
) -> None:
    """List messages that were set aside, newest first. --json has their whole bodies."""
    length = _WHOLE_BODY if as_json else 100
    found = list_set_aside(database, queue, before=before, limit=limit, body_length=length)
    if as_json:
        print_json([m._asdict() | {"body": m.body and JsonText(m.body)} for m in found])
        return
    rows = [(m.set_aside_id, m.queue_name, m.set_aside_at, m.reason, _gist(m)) for m in found]
    print_table(["Id", "Queue", "When", "Reason", "Message"], rows, empty="Nothing is set aside.")


@queues.command()
@click.argument("queue")
@_ids_argument
@with_database
def replay(database: Database, queue: str, ids: tuple[int, ...]) -> None:
    """Send a Celery queue's set-aside messages again: those given, or all."""
    say(f"Replayed {counted(replay_set_aside(database, queue, ids or None), 'message')}.")


@queues.command()
@click.argument("queue")
@_ids_argument
@_yes_option
@with_database
def discard(database: Database, queue: str, ids: tuple[int, ...], yes: bool) -> None:
    """Delete a queue's set-aside messages: those given, or all."""
    face_of(database, queue)
    _confirm(yes or bool(ids), f"Delete every message that {queue!r} has set aside?")
    say(f"Discarded {counted(discard_set_aside(database, queue, ids or None), 'message')}.")


def _gist(message: DeadLetter) -> str | None:
    """A Celery task as Celery's logs name it, or else the start of the body."""
    if message.task:
        return f"{shortened(message.task, 60)}[{shortened(message.task_id or '', 40)}]"
    return message.body and shortened(message.body, 60)


def _confirm(yes: bool, question: str) -> None:
    if not yes:
        click.confirm(f"{question} (--yes skips this question)", abort=True, err=True)

"""`pgflowq metrics`."""

from __future__ import annotations

import threading

import click

from pgflowq.cli.options import PORT, host_option, with_database
from pgflowq.cli.output import remark
from pgflowq.db.database import Database


@click.command()
@click.option("--port", type=PORT, help="Serve them on this port, instead of printing them once.")
@host_option
@with_database
def metrics(database: Database, port: int | None, host: str) -> None:
    """Print or serve the database's Prometheus metrics. It needs pgflowq's `metrics` extra.

    These are gauges of all queues, runs and workers, read at each scrape, so run only one such
    server. It has no authentication. For a worker's own counts, see `worker --metrics-port`.
    """
    from pgflowq.operations.metrics import as_text, database_registry, serving

    registry = database_registry(database)
    if port is None:
        database.connect().close()  # Fail here, where a scrape would report `pgflowq_up 0`.
        click.echo(as_text(registry), nl=False)
        return
    _ = database.url  # This raises if no database is configured.
    with serving(registry, host, port) as chosen_port:
        remark(f"Serving metrics on http://{host}:{chosen_port}/metrics")
        threading.Event().wait()

"""`pgflowq db` and `pgflowq migrate`."""

from __future__ import annotations

import click

from pgflowq.cli.exits import CLUSTER_IS_STOPPED, Exit, Failure
from pgflowq.cli.options import app_option, database_url_option, json_option, open_database_app
from pgflowq.cli.output import print_json, remark, say
from pgflowq.db import migrator
from pgflowq.db.cluster import project_cluster, start_project_cluster


@click.group()
def db() -> None:
    """Run a private PostgreSQL for this project.

    Apps and commands in the project use it unless they are given another database.
    """


@db.command()
def start() -> None:
    """Start it, creating it the first time, and print its URL."""
    cluster = start_project_cluster()
    remark(f"The local cluster is running, with its data in {cluster.directory}.")
    click.echo(cluster.url())


@db.command()
def stop() -> None:
    """Stop it. Its data is kept."""
    project_cluster().stop()
    remark("The local cluster is stopped.")


@db.command()
def url() -> None:
    """Print its URL, as in: psql "$(pgflowq db url)"."""
    if not (cluster := project_cluster()).is_running():
        raise Failure(CLUSTER_IS_STOPPED, Exit.UNAVAILABLE)
    click.echo(cluster.url())


@click.command()
@click.option("--sql", is_flag=True, help="Print the SQL for psql, and connect to nothing.")
@click.option(
    "--from",
    "version",
    type=click.IntRange(0, migrator.code_version()),
    metavar="VERSION",
    help="With --sql: the schema version that the database has. Else it is taken to be empty.",
)
@json_option
@app_option
@database_url_option
def migrate(
    sql: bool, version: int | None, as_json: bool, reference: str | None, database_url: str | None
) -> None:
    """Create the schema, or bring it up to date."""
    if sql:
        click.echo(migrator.script(after=version or 0), nl=False)
        return
    if version is not None:
        raise click.UsageError("--from goes with --sql. Without it, the database is asked.")
    applied = open_database_app(reference, database_url).database.migrate()
    if as_json:
        print_json({"applied": applied})
        return
    for name in applied:
        say(f"Applied {name}")
    say("The schema is up to date.")

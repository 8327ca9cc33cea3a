"""`pgflowq graph`."""

from __future__ import annotations

import uuid

import click

from pgflowq.cli.completion import flow_names
from pgflowq.cli.options import app_option, database_url_option, open_app, open_database_app
from pgflowq.operations.diagram import FORMATS, flow_diagram, run_diagram


@click.command()
@click.argument("subject", metavar="FLOW|RUN", shell_complete=flow_names)
@click.option(
    "-f",
    "--format",
    "format_name",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    default="mermaid",
    show_default=True,
    help="Mermaid, or DOT for Graphviz.",
)
@app_option
@database_url_option
def graph(subject: str, format_name: str, reference: str | None, database_url: str | None) -> None:
    """Print a flow's graph, or a run's with the state of each step.

    A flow of the app is drawn from its code, with no database. A dashed edge leads to a step with
    a condition.

    \b
    pgflowq graph invoice --format dot > invoice.dot
    """
    if "-" in subject:  # No flow's name has one.
        try:
            run_id = str(uuid.UUID(subject.strip()))
        except ValueError:
            message = f"{subject!r} is neither a flow's name nor a run id."
            raise click.BadParameter(message) from None
        diagram = run_diagram(open_database_app(reference, database_url).database, run_id)
    else:
        diagram = flow_diagram(open_app(reference, database_url), subject)
    click.echo(FORMATS[format_name](diagram))

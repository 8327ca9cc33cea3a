"""The options that choose a flow's steps and its environment, and the plan that follows."""

from __future__ import annotations

from functools import partial

import click

from pgflowq.cli.options import Command
from pgflowq.cli.output import print_json, print_table, text
from pgflowq.client.client import Client
from pgflowq.definitions.graph import Graph
from pgflowq.definitions.options import check_label
from pgflowq.definitions.selection import Selection, plan
from pgflowq.errors import DefinitionError


def _names(_: click.Context, parameter: click.Parameter, groups: tuple[str, ...]) -> list[str]:
    names = [name.strip() for group in groups for name in group.split(",") if name.strip()]
    if groups and not names:  # An unset shell variable must not select the whole graph.
        raise DefinitionError(f"--{parameter.name} is empty. For the whole graph, leave it out.")
    return names


def selection_options(command: Command) -> Command:
    """Adds the options that are the keys of a Selection."""
    names = partial(click.option, multiple=True, callback=_names, metavar="A,B")
    flag = partial(click.option, is_flag=True)
    options = [
        names("--tags", help="Run only the steps with these tags."),
        names("--steps", help="Run only these steps."),
        flag("--include-deps", help="Also run every step upstream of the chosen ones."),
        flag("--include-dependents", help="Also run every step downstream of the chosen ones."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


dry_run_option = click.option("--dry-run", is_flag=True, help="Print the plan, and start nothing.")
environment_option = click.option(
    "--environment", metavar="NAME", help="Overrides the app's environment."
)


def use_environment(client: Client, name: str | None) -> None:
    if name is not None:
        client.app.environment = check_label(name, "an environment")


def print_plan(graph: Graph, selection: Selection, as_json: bool) -> None:
    reasons = plan(graph, selection)
    names = [step["name"] for step in graph["steps"] if step["kind"] != "failure"]
    if as_json:
        why = {name: reasons.get(name, "not_selected") for name in names}
        print_json([{"step": n, "selected": n in reasons, "reason": why[n]} for n in names])
        return
    rows = [
        (name, text("run", "green"), reasons[name])
        if name in reasons
        else (name, text("skip", "dim"), text("not selected", "dim"))
        for name in names
    ]
    print_table(["Step", "Plan", "Why"], rows, empty="")

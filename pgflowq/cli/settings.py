"""`pgflowq settings`."""

from __future__ import annotations

from datetime import timedelta

import click

from pgflowq.cli.groups import ListingGroup
from pgflowq.cli.options import json_option, with_database
from pgflowq.cli.output import print_json, print_table, remark, say
from pgflowq.db.database import Database
from pgflowq.operations.settings import FOREVER, Setting, Value, change_setting, list_settings


@click.group(cls=ListingGroup)
def settings() -> None:
    """Show and change the database's limits and retention."""


@settings.command("list")
@json_option
@with_database
def list_(database: Database, as_json: bool) -> None:
    """List the settings, with their values, defaults and meanings. This is the default."""
    found = list_settings(database)
    if as_json:
        print_json({setting.name: setting.value for setting in found})
        return
    rows = [(s.name, _written(s, s.value), _written(s, s.default), s.meaning) for s in found]
    print_table(["Setting", "Value", "Default", "Meaning"], rows, empty="")


@settings.command("set")
@click.argument("name")
@click.argument("value")
@with_database
def set_(database: Database, name: str, value: str) -> None:
    """Change a setting.

    Workers and applications read the limits when they start, so restart them afterwards. A new
    retention needs no restart.

    \b
    pgflowq settings set retention 7d
    pgflowq settings set retention forever
    pgflowq settings set max_payload_bytes 64MB
    pgflowq settings set disk_budget_bytes 200GB
    """
    _announce(change_setting(database, name, value))


@settings.command()
@click.argument("name")
@with_database
def reset(database: Database, name: str) -> None:
    """Put a setting back to its default."""
    _announce(change_setting(database, name, None))


def _announce(setting: Setting) -> None:
    say(f"{setting.name} is {_written(setting, setting.value)}.")
    if setting.name.startswith("max_"):
        remark("Workers and applications read the limits when they start: restart them.")


def _written(setting: Setting, value: Value) -> str:
    """Write a value without rounding, in a form that `settings set` accepts."""
    if value is None:
        return FOREVER
    amount: float
    if isinstance(value, timedelta):
        amount, units = value.total_seconds(), {"d": 86400, "h": 3600, "min": 60, "s": 1}
    elif setting.name.endswith("_bytes"):
        amount, units = value, {"GB": 2**30, "MB": 2**20, "kB": 2**10, "": 1}
    else:
        return str(value)
    unit = next((unit for unit, size in units.items() if amount % size == 0), "s")
    return f"{amount / units[unit]:.15g}{unit}"

"""A database's schema as text: for people to read, and as pg_dump gives it."""

import re
import subprocess
from pathlib import Path

import psycopg

from pgflowq.db.cluster import find_binaries
from pgflowq.db.statements import statements

SQL = statements(__file__)
READABLE_SCHEMA = Path(__file__).parents[3] / "docs/reference/schema.sql"

_PREFACE = """\
-- The tables, views and types that the migrations add up to. `make schema` writes this file.
-- The reasons for them are in pgflowq/schema/migrations, and the functions in ../functions.
-- docs/reference/sql.md says which are public.

create schema pgflowq;"""
# What only psql or only some servers understand, and what names the server.
_UNPORTABLE = re.compile(
    r"^(\\(un)?restrict |SET transaction_timeout|-- Dumped ).*\n", re.MULTILINE
)
_LITERAL_OR_KEYWORD = re.compile(r"""'[^']*'|"[^"]*"|--.*|([A-Z]+)""")


def readable_schema(url):
    with psycopg.connect(url) as connection:
        definitions = [definition for (definition,) in connection.execute(SQL["definitions"])]
    text = _LITERAL_OR_KEYWORD.sub(
        lambda found: found[0].lower() if found[1] else found[0], "\n\n".join(definitions)
    )
    return f"{_PREFACE}\n\n{text.replace('timestamp with time zone', 'timestamptz')}\n"


def pg_dump(url, *options):
    command = [find_binaries() / "pg_dump", "--no-owner", *options, url]
    return _UNPORTABLE.sub("", subprocess.check_output(command, encoding="utf-8"))


def dumped_schema(url, *options):
    return pg_dump(url, "--schema-only", "--schema=pgflowq", "--no-comments", *options)


def drop_functions(url):
    with psycopg.connect(url) as connection:
        connection.execute("drop schema pgflowq_engine, pgflowq_queues cascade")
        for (statement,) in connection.execute(SQL["drop_functions"]).fetchall():
            connection.execute(statement)

"""The values of all the columns that the manual calls public, for comparing across a migration."""

import re
from pathlib import Path

_MANUAL = Path(__file__).parents[3] / "docs/reference/sql.md"
_ROW = re.compile(r"^\| `(\w+)` \|.*\| (`.*`) \|$", re.MULTILINE)
_EXISTING = """
    select attname from pg_attribute where attrelid = to_regclass(%s) and attname = any (%s)
"""
# The manual says that a century ahead stands for "when the wait ends".
_EXPRESSIONS = {"queued_at": "case when queued_at < now() + interval '99 years' then queued_at end"}


def reader(sql):
    """A function that reads those of the public columns that the database has now."""
    section = _MANUAL.read_text(encoding="utf-8").partition("## Tables")[2].partition("## ")[0]
    reads = {}
    for table, listed in _ROW.findall(section):
        names = [name for (name,) in sql(_EXISTING, f"pgflowq.{table}", re.findall(r"\w+", listed))]
        if names:
            columns = ", ".join(_EXPRESSIONS.get(name, name) for name in names)
            reads[table] = f"select row({columns})::text from pgflowq.{table}"
    assert {"runs", "step_states", "step_tasks", "events"} <= reads.keys()
    return lambda: sorted((table, row) for table, read in reads.items() for (row,) in sql(read))

"""Checks every database function with plpgsql_check, on a throwaway cluster.

PostgreSQL reads a statement in a function only when it first runs, so a misspelt column in a
rare branch would otherwise wait for production.
"""

import os
import sys

import psycopg

from pgflowq.db.cluster import temporary_cluster
from pgflowq.db.database import Database

_IS_AVAILABLE = "select from pg_available_extensions where name = 'plpgsql_check'"
_FINDINGS = """
    select format(
        '%s, line %s: %s: %s', routine.oid::regproc, coalesce(finding.lineno, 1), finding.level,
        concat_ws(' ', finding.message || '.', finding.detail, finding.hint)
    )
    from pg_proc routine
        left join pg_trigger t on t.tgfoid = routine.oid,
        plpgsql_check_function_tb(routine.oid, coalesce(t.tgrelid, 0), fatal_errors => false)
            as finding
    where routine.pronamespace::regnamespace::text like 'pgflowq%'
        and routine.prosrc not like '%this_queue%'
        and routine.prolang = (select oid from pg_language where lanname = 'plpgsql')
        -- Two kinds of warning say nothing about our code: the checker takes an untyped literal
        -- such as '{}' for text, and it cannot tell what dynamic SQL returns.
        and (finding.level = 'error' or coalesce(finding.detail, '') !~ '^cast "text"|dynamic SQL')
        -- A queue's functions all take its name, which only their dispatchers must read.
        and finding.message <> 'unused parameter "queue"'
    order by 1
"""


def findings(connection: psycopg.Connection) -> list[str]:
    """The errors and warnings in the functions of a migrated database."""
    connection.execute("create extension plpgsql_check")
    # Creating a queue compiles its own functions, so that those are checked too.
    connection.execute("select pgflowq.ensure_queue('example', 'flows')")
    return [finding for (finding,) in connection.execute(_FINDINGS)]


def main() -> int:
    with temporary_cluster() as cluster, psycopg.connect(cluster.url()) as connection:
        if not connection.execute(_IS_AVAILABLE).rowcount:
            is_required = bool(os.environ.get("CI"))
            print(
                f"The SQL lint {'cannot run' if is_required else 'was skipped'}: this PostgreSQL "
                "lacks the extension plpgsql_check. On Debian, `scripts/install test-programs` "
                "installs it."
            )
            return int(is_required)
        Database(cluster.url()).migrate()
        found = findings(connection)
    print("\n".join(found) or "plpgsql_check found nothing wrong in the database functions.")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())

"""Checks a signal's payload against the steps that will take it.

Their annotations are stored with the flow's graph, so the check needs only the database.
"""

from __future__ import annotations

from pgflowq.db.database import Database
from pgflowq.db.statements import statements
from pgflowq.errors import DefinitionError, PayloadError
from pgflowq.payloads.decoding import decode
from pgflowq.payloads.portable_schemas import Schema, adapter_for
from pgflowq.suggestions import choices, looks_like_typo

SQL = statements(__file__)


def check_signal(database: Database, run_id: str, name: str, payload: str) -> None:
    """Raise a PayloadError if a step is certain to refuse the payload, which is JSON.

    A wait can outlast a deploy, and the new code then takes the payload. So it is enough that
    the payload fits one of the versions that may serve the run.
    """
    _refuse_typo(database, run_id, name)
    versions = database.fetch(SQL["schemas"], {"run_id": run_id, "name": name, "payload": payload})
    problems = [_problem(schemas, payload) for (schemas,) in versions]
    if problems and all(problems):
        raise PayloadError(f'The signal "{name}" was not sent, because {problems[0]}.')


def _refuse_typo(database: Database, run_id: str, name: str) -> None:
    """A handler may wait for any name, so the database would keep a misspelt signal for it."""
    steps = [
        step for (step,) in database.fetch(SQL["other_waits"], {"run_id": run_id, "name": name})
    ]
    if name not in steps and looks_like_typo(name, steps):
        raise DefinitionError(f'The run does not wait for "{name}". {choices(name, steps)}')


def _problem(schemas_by_step: dict[str, list[Schema]], payload: str) -> str | None:
    for step, schemas in schemas_by_step.items():
        for schema in schemas:
            try:
                decode(adapter_for(schema), payload, "payload")
            except PayloadError as error:
                return f'step "{step}" cannot take it: {error}'
    return None

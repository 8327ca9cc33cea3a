"""One request, as a page sees it: its fields, the database and the templates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import jinja2
from psycopg.rows import namedtuple_row
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from pgflowq.client.client import Client
from pgflowq.dashboard import formats
from pgflowq.dashboard.access import Access
from pgflowq.db.database import Database
from pgflowq.db.statements import statements

Fields = TypeVar("Fields", bound=BaseModel)
Read = Callable[..., list[Any]]
"""Runs a statement with keyword parameters, and returns its rows as named tuples."""

SQL = statements(__file__)

RETRY_SECONDS = 0.5
"""Long enough to replace a stale connection. A visitor is told of anything worse."""

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("pgflowq.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(formats.FILTERS)


class RequestContext:
    def __init__(self, request: Request, client: Client, access: Access) -> None:
        self.request = request
        self.client = client
        self.access = access
        self.form: dict[str, str] = {}

    @property
    def database(self) -> Database:
        return self.client.database

    def check_database(self) -> None:
        """Raise DatabaseUnavailable now, where a page's own statements would wait an outage out."""
        self.database.fetch(SQL["ping"], retry_seconds=RETRY_SECONDS)

    def fields(self, model: type[Fields]) -> Fields:
        """The request's path, query and form fields. An empty one counts as missing."""
        given = {**self.request.query_params, **self.form, **self.request.path_params}
        if any("\0" in value for value in given.values()):
            raise HTTPException(400, "A field has a NUL character, which no name or value has.")
        try:
            return model.model_validate({name: value for name, value in given.items() if value})
        except ValidationError as error:
            problem = error.errors()[0]
            raise HTTPException(400, f'"{problem["loc"][0]}": {problem["msg"]}.') from None

    @contextmanager
    def snapshot(self) -> Iterator[Read]:
        """Read the database as of one moment, so that the parts of a page agree."""
        with self.database.connection() as connection, connection.transaction():
            cursor = connection.cursor(row_factory=namedtuple_row)
            cursor.execute(SQL["begin_snapshot"])
            yield lambda statement, **params: cursor.execute(statement, params).fetchall()

    def url(self, path: str, **query: object) -> str:
        """A link to a page, wherever the dashboard is mounted."""
        given = urlencode({name: value for name, value in query.items() if value is not None})
        prefix = quote(self.request.scope.get("root_path", "").rstrip("/"))
        return f"{prefix}{path}{given and '?'}{given}"

    def render(self, template: str, context: Mapping[str, Any], status: int = 200) -> Response:
        shared = {"url": self.url, "access": self.access, "query": self.request.query_params}
        return HTMLResponse(
            _templates.get_template(template).render(shared | dict(context)), status
        )

    def redirect(self, path: str, **query: object) -> Response:
        return RedirectResponse(self.url(path, **query), 303)

"""The fields by which the pages choose runs."""

from __future__ import annotations

import shlex
import uuid
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from pgflowq.client.search import RunFilter
from pgflowq.client.states import RunStatus


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError as error:
        raise ValueError(error) from None


def _parsed_labels(written: str) -> dict[str, str]:
    """Labels as a shell would take them: `tenant=acme city="New York"`."""
    labels: dict[str, str] = {}
    try:
        pairs = shlex.split(written)
    except ValueError:
        pairs = [written]  # A lone quote, as in O'Brien, is part of the value.
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals or not name:
            raise ValueError('Write each label as name=value, or as name="a value with spaces"')
        if labels.setdefault(name, value) != value:
            raise ValueError(f'The label "{name}" is given two values, and it has one')
    return labels


def _checked_labels(written: str) -> str | None:
    return written if _parsed_labels(written) else None


_Moment = Annotated[datetime, AfterValidator(_in_utc)]


class FilterFields(BaseModel):
    flow: str | None = None
    status: RunStatus | None = None
    workflow: str | None = None
    labels: Annotated[str, AfterValidator(_checked_labels)] | None = None
    error: str | None = None
    error_group: str | None = None
    since: _Moment | None = None
    until: _Moment | None = None
    failed_since: _Moment | None = None
    before: uuid.UUID | None = None

    def run_filter(self) -> RunFilter:
        given = self.model_dump(include=set(FilterFields.model_fields))
        given["labels"] = _parsed_labels(self.labels) if self.labels else None
        return RunFilter(**given)

    def for_links(self) -> dict[str, Any]:
        """The fields that are set, without the place of a page."""
        names = set(FilterFields.model_fields) - {"before"}
        return self.model_dump(mode="json", include=names, exclude_none=True)

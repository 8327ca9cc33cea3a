"""Starts a flow that is given by name, with inputs that are given as JSON text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from pgflowq.client.client import Client
from pgflowq.client.starting import StartOptions, encoded_inputs, start, start_version
from pgflowq.client.versions import current_version, version_in_environment
from pgflowq.db.connection import Connection
from pgflowq.definitions.selection import plain_selection, selected_steps
from pgflowq.errors import DefinitionError, PayloadError
from pgflowq.payloads.encoding import JsonText, encode

_RUNS_PER_REPORT = 1000


class Launcher:
    """An app with flows starts its own version, and checks inputs against its annotations.

    One with none starts the database's current version, as `pgflowq.start_flow` does.
    """

    def __init__(self, client: Client, flow_name: str, options: StartOptions) -> None:
        self._options = options
        self._environment = client.app.environment
        self._database = database = client.database
        self._client = client
        self._flow = client.app.flow_named(flow_name) if client.app.flows else None
        if self._flow:
            version_id = client.version_of(self._flow)
        else:
            version_id = database.retry(lambda: current_version(database, flow_name))
        self._variant = version_in_environment(database, version_id, client.app.environment)
        self.graph = self._variant.graph
        self.selection = plain_selection(options)
        self._selected = selected_steps(self.graph, self.selection)

    def check(self, input: JsonText) -> JsonText:
        """Return an input that can be started, or raise a PayloadError."""
        if self._flow:
            (encoded,) = encoded_inputs(
                self._flow, [input], self._database.payload_limits, self._selected, self._variant
            )
        else:
            encoded = self._variant.overridden(
                encode(input, "input", self._database.payload_limits)
            )
        return JsonText(encoded.decode())

    def check_lines(self, lines: Iterable[tuple[int, JsonText]]) -> list[JsonText]:
        inputs = []
        for number, line in lines:
            try:
                inputs.append(self.check(line))
            except PayloadError as error:
                problem = str(error).removesuffix(".")
                raise PayloadError(f"Line {number}: {problem}. Nothing was started.") from None
        return inputs

    def start(
        self, inputs: Sequence[JsonText], on_progress: Callable[[int], object] = int
    ) -> list[str]:
        """Start checked inputs in one transaction, and return their runs' ids."""
        if len(inputs) > 1 and self._options.get("idempotency_key") is not None:
            raise DefinitionError("An idempotency key names one run. Start keyed runs one by one.")
        run_ids: list[str] = []
        with self._database.connection() as connection, connection.transaction():
            while batch := inputs[len(run_ids) : len(run_ids) + _RUNS_PER_REPORT]:
                run_ids += self._start_batch(connection, batch)
                on_progress(len(batch))
        return run_ids

    def _start_batch(self, connection: Connection, inputs: Sequence[JsonText]) -> list[str]:
        options = self._options
        if self._flow:
            return start(self._client, self._flow, inputs, options | {"connection": connection})
        fields = {
            "version_id": self._variant.version_id,
            "environment": self._environment,
            "selected_steps": self._selected,
        }
        return start_version(connection, [each.text.encode() for each in inputs], options, fields)

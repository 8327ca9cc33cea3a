"""One step of a flow: its place in the graph, and the code that serves it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from pgflowq.db.settings import Settings
from pgflowq.errors import PayloadError
from pgflowq.flows.annotations import or_none
from pgflowq.flows.binding import StepBinding, TaskBinding
from pgflowq.flows.graph import StepSpec
from pgflowq.flows.handler import Handler
from pgflowq.flows.payload import encode
from pgflowq.flows.reading import Reader

if TYPE_CHECKING:
    from pgflowq.flows.flow import Flow


@dataclass(eq=False)
class Step:
    """A subflow has a `child`, a wait has neither, and any other step has a `handler`."""

    flow: Flow
    spec: StepSpec
    handler: Handler | None = None
    child: Flow | None = None
    retry_on: Callable[[BaseException], bool] | None = None
    takes_arguments: bool = False

    @property
    def name(self) -> str:
        return self.spec["name"]

    @cached_property
    def binding(self) -> StepBinding | TaskBinding:
        assert self.handler
        if self.takes_arguments:
            return TaskBinding(self.handler)
        return StepBinding(self.handler, self.spec, self.flow._specs)

    @property
    def output_type(self) -> Any:
        returned: Any = self.handler.returns if self.handler else Any
        if self.child:
            returned = dict[str, Any]
        if self.spec["kind"] != "map":
            return returned
        if self.spec["when_item_exhausted"] == "skip":
            returned = or_none(returned)
        return list[returned]

    @cached_property
    def output_reader(self) -> Reader:
        return Reader(self.output_type, TypeAdapter(self.output_type), self.name)

    def encode_result(self, result: object, settings: Settings) -> bytes:
        """What its handler has returned, as JSON. Raises PayloadError if that would change it."""
        encoded = encode(result, "the output", settings)
        if (reader := self._result_reader).can_change:
            try:
                arrived = reader(encoded)
            except PayloadError:  # A result need not fit its annotation. It is read as plain JSON.
                return encoded
            reader.refuse_changes(result, arrived)
        return encoded

    @cached_property
    def _result_reader(self) -> Reader:
        assert self.handler
        return self.handler.reader(self.handler.returns, "the output")

    def __repr__(self) -> str:
        return f"<Step {self.flow.name}.{self.name}>"

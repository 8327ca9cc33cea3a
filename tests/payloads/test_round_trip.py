"""What a handler gets equals what was sent, or the start is refused with the true cause."""

import dataclasses
import enum
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict
from uuid import UUID

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, create_model

from pgflowq import App, PayloadError, RunFailed, RunNotFound, testing
from pgflowq.payloads.encoding import JsonText
from tests.support.apps import register


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Counter:
    name: str
    count: int = dataclasses.field(default=0, init=False)


def counter(count):
    made = Counter("visits")
    made.count = count
    return made


class Point(NamedTuple):
    x: int
    label: str | Path


class Price(BaseModel):
    amount: Decimal = Field(alias="sum", max_digits=19)
    weight: float = 0.0


class Tag(BaseModel, frozen=True):
    tag_name: str = Field("none", serialization_alias="tagName")
    note: str | None = None


class Post(BaseModel):
    tags: list[Tag] = Field(serialization_alias="allTags")
    pinned: set[Tag] = Field(set(), alias="top")


class Fee(TypedDict):
    amount: Decimal


@pytest.fixture(scope="module")
def send(module_url):
    """Starts a task whose parameter has an annotation, and returns what its function would get."""
    app = App(module_url)

    def send(annotation, value):
        def take(value): ...

        take.__annotations__ = {"value": annotation}
        app._definition.flows.clear()
        task = app.task(take)
        run = task.flow.start(value) if type(value) is JsonText else task.delay(value)
        ((stored,),) = app._client.database.fetch(
            "select input::text from pgflowq.runs where run_id = %s", [run.id]
        )
        return task._step.binding._decode(stored)["value"]

    yield send
    app.close()


OFFSETS = st.integers(-86399, 86399).map(lambda seconds: timezone(timedelta(seconds=seconds)))
ZONES = st.none() | st.just(UTC) | OFFSETS
SCALARS = st.sampled_from(
    [
        (int, st.integers()),
        (float, st.floats()),
        (bool, st.booleans()),
        (type(None), st.none()),
        (str, st.text(max_size=3) | st.sampled_from(["1", "None", "true", "red", "2027-01-01"])),
        (bytes, st.binary(max_size=2)),
        (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
        (UUID, st.uuids()),
        (Path, st.just(Path("/a b"))),
        (date, st.dates()),
        (datetime, st.datetimes(timezones=ZONES)),
        (time, st.times(timezones=ZONES)),
        (timedelta, st.timedeltas()),
        (Size, st.sampled_from(Size)),
        (Colour, st.sampled_from(Colour)),
    ]
)


def union(one, other):
    return one[0] | other[0], one[1] | other[1]


def pair(one, other):
    return tuple[one[0], other[0]], st.tuples(one[1], other[1])


def collection(kind, item):
    return kind[item[0]], st.lists(item[1], max_size=3).map(kind)


def mapping(key, item):
    return dict[key[0], item[0]], st.dictionaries(key[1], item[1], max_size=3)


def model(item):
    kind = create_model("Model", held=(item[0], ...))
    return kind, item[1].map(lambda value: kind.model_construct(held=value))


def dataclass(item):
    kind = dataclasses.make_dataclass("Record", [("held", item[0])])
    return kind, item[1].map(kind)


HASHABLE = SCALARS | st.builds(union, SCALARS, SCALARS) | st.builds(pair, SCALARS, SCALARS)
KINDS = st.recursive(
    HASHABLE | st.just((Counter, st.integers(0, 1).map(counter))),
    lambda inner: st.one_of(
        st.builds(union, inner, inner),
        st.builds(pair, inner, inner),
        st.builds(collection, st.just(list), inner),
        st.builds(collection, st.sampled_from([set, frozenset]), HASHABLE),
        st.builds(mapping, HASHABLE, inner),
        st.builds(model, inner),
        st.builds(dataclass, inner),
    ),
    max_leaves=4,
)
TRUE_CAUSES = "cannot hold|cannot store|JSON's keys|would arrive|would change|init=False"


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(KINDS, st.data())
def test_any_value_of_any_annotation_arrives_equal_or_is_refused(send, kind, data):
    annotation, values = kind
    value = data.draw(values)
    try:
        arrived = send(annotation, value)
    except PayloadError as refusal:
        assert any(cause in str(refusal) for cause in TRUE_CAUSES.split("|")), refusal
    else:
        assert arrived == value


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (list[Counter], [counter(5)], r"value\[0\]\.count is a field with init=False"),
        (dict[str | None, int], {None: 1}, "value has the key None, which would arrive as another"),
        (dict[Size, int], {Size.SMALL: 1}, "value has the key '1': JSON's keys are text"),
        (set, {(1, 2)}, r"as a list or a dict.*set\[tuple\[int, int\]\]"),
        (set[str | date], {date(2027, 1, 1)}, "value has the item datetime.date"),
        (list[time] | list[Size], [Size.SMALL], r"value\[0\] is of type Size and would arrive as"),
        (Point, Point(1, Path("a")), r"value\[1\] is of type PosixPath and would arrive as str"),
    ],
)
def test_what_would_change_is_refused(send, annotation, value, cause):
    with pytest.raises(PayloadError, match=cause):
        send(annotation, value)


@pytest.mark.parametrize(
    ("annotation", "value", "arrived"),
    [
        (Counter, counter(0), counter(0)),
        (set[tuple[int, int]], {(1, 2)}, {(1, 2)}),
        (int | Path, "5", Path("5")),
        (dict[Colour, Any], {Colour.RED: (1,)}, {Colour.RED: [1]}),
        (Annotated[str | Path, AfterValidator(lambda text: Path(text))], "a", Path("a")),
        (Post, *[Post(tags=[Tag(tag_name="a")], top={Tag(tag_name="b")})] * 2),
    ],
)
def test_what_is_kept_or_converted_on_purpose_is_not(send, annotation, value, arrived):
    assert send(annotation, value) == arrived


EXACT = "12345678901234567.89"


@pytest.mark.parametrize(
    ("annotation", "written", "arrived"),
    [
        (Decimal, EXACT, Decimal(EXACT)),
        (Decimal | None, "1.10", Decimal("1.10")),
        (Decimal, "1" + "0" * 30, Decimal(10**30)),
        (tuple[Decimal, float, Any], "[0.10, 0.10, 0.10]", (Decimal("0.10"), 0.1, 0.1)),
        (tuple[str, Decimal], '["\\" 0.10", 0.10]', ('" 0.10', Decimal("0.10"))),
        (dict[str, Fee], f'{{"a": {{"amount": {EXACT}}}}}', {"a": {"amount": Decimal(EXACT)}}),
        (Price, f'{{"sum": {EXACT}, "weight": 1.50}}', Price(sum=EXACT, weight=1.5)),
        (float | Decimal, "1.10", 1.1),
    ],
)
def test_a_json_number_reaches_a_decimal_exactly(send, annotation, written, arrived):
    assert repr(send(annotation, JsonText(f'{{"value": {written}}}'))) == repr(arrived)


def test_so_does_one_from_sql_as_an_argument_an_item_or_a_signal(app, sql):
    @app.task
    def pay(amount: Decimal, **fees: Decimal) -> list[Decimal]:
        return [amount, *fees.values()]

    flow = app.flow("approve")
    flow.wait_for("limit")

    @flow.map(depends_on=["limit"])
    def each(amount: Decimal, limit: Decimal):
        return [amount, limit]

    both = [EXACT, "0.10"]
    register(app)
    ((paid,),) = sql("select pgflowq.start_flow('pay', %s)", f'{{"amount": {EXACT}, "fee": 0.10}}')
    ((approved,),) = sql("select pgflowq.start_flow('approve', %s)", f"[{EXACT}]")
    sql("select pgflowq.signal(%s, 'limit', '0.10')", approved)
    assert list(map(str, testing.run(pay.get_run(paid)).get(0))) == both
    assert testing.run(app.get_run(approved)).get(0) == {"each": [both]}


def test_a_result_that_would_change_fails_its_task(app):
    @app.task
    def count() -> Counter:
        return counter(5)

    with pytest.raises(RunFailed, match=r"the output\.count is a field with init=False"):
        testing.run(count)


def test_metadata_without_a_hash_may_default_to_none(app):
    @app.task
    def page(size: Annotated[int, {"unit": "rows"}] = None):  # noqa: RUF013
        return size

    assert [testing.run(page, {"size": size}).get(0) for size in (None, "5")] == [None, 5]


def test_a_task_finds_its_own_runs_with_their_result(app):
    @app.task
    def due() -> date:
        return date(2027, 1, 1)

    run = testing.run(due)
    assert due.get_run(UUID(run.id)).get(0) == date(2027, 1, 1)
    assert app.get_run(run.id).get(0) == {"due": date(2027, 1, 1)}
    with pytest.raises(RunNotFound, match='is of "due", not of task "other"'):
        app.task(name="other")(lambda: None).get_run(run.id)

"""Random limits, flows and inputs for the model test. No handler is ever called."""

from dataclasses import dataclass

from pgflowq import Flow
from tests.keys import model

FIELDS = ["tenant", "host"]
KEYS = ["a", "b", "c"]
MOST_ITEMS = 5


@dataclass
class RandomFlow:
    flow: Flow
    keys: model.Keys
    limits: dict
    """For each step's name, its limits, each with a cost or with the name of the field for it."""
    batch: int | None


def random_limit(app, random, name):
    has_costs = random.random() < 0.3
    size = random.randint(2, 4) if has_costs else random.randint(1, 2)
    concurrency, burst = random.choice([(size, None)] * 4 + [(None, size), (size, size)])
    limit = model.Limit(name, random.choice([None, *FIELDS]), concurrency, burst, has_costs)
    rate = f"{3600 // model.SECONDS_PER_TOKEN}/hour" if burst else None
    app.limit(name, concurrency=concurrency, rate=rate, burst=burst, per=limit.per)
    return limit


def random_flow(app, random, name, limits):
    options = _random_key_options(random)
    flow = app.flow(name, queue="default", max_attempts=2, base_delay=0, **options)
    made = RandomFlow(flow, model.Keys(options), {}, random.choice([None, 2, 3]))

    def limited(step):
        made.limits[step] = [
            (limit, random.choice([1, 2, "tokens"]) if limit.has_costs else 1)
            for limit in random.sample(limits, random.choice([0, 1, 1, 2]))
        ]
        costs = {limit.name: cost for limit, cost in made.limits[step]}
        return {"name": step} | ({"limit": costs} if costs else {})

    flow.step(**limited("first"))(lambda order: None)
    shape = random.choice(["task", "task", "chain", "map", "map"])
    if shape == "chain":
        flow.step(depends_on=["first"], **limited("second"))(lambda: None)
    elif shape == "map":
        batch = {"batch": made.batch} if made.batch else {}
        flow.map(over="first", **batch, **limited("each"))(lambda item: None)
    if shape != "task" and random.random() < 0.3:
        flow.on_failure(**limited("undo"))(lambda: None)
    return made


def random_input(random, serial):
    items = [
        {"number": number, "host": random.choice(KEYS)}
        for number in range(random.randint(0, MOST_ITEMS))
    ]
    keys = {name: random.choice(KEYS) for name in FIELDS}
    keys["ticket"] = random.choice([None, *KEYS])
    return {"serial": serial, "tokens": random.randint(0, 2), "items": items, **keys}


def _random_key_options(random):
    options = {
        option: random.choice(fields)
        for option, fields in [
            ("fair_by", FIELDS),
            ("ordered_by", FIELDS),
            (random.choice(["unique_by", "debounce_by"]), [*FIELDS, "ticket"]),
        ]
        if random.random() < 0.5
    }
    if "debounce_by" in options:
        options["debounce"] = model.DEBOUNCE
        if random.random() < 0.5:
            options["debounce_max"] = model.DEBOUNCE_MAX
    return options

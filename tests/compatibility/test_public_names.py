"""Every public name of the released package is still there, and takes the same arguments."""

import json

import pytest

pytestmark = pytest.mark.slow

# One name of each kind, to show that the search for released names finds that kind.
SAMPLES = {
    "python": [
        "pgflowq.App.task is called",
        "pgflowq.Run.steps has output",
        "pgflowq.errors.PayloadError",
        "pgflowq.testing.run",
    ],
    "commands": ["pgflowq worker --burst", "pgflowq queues list"],
    "routes": ["POST /runs/{}/cancel"],
    "sql": ["function start_flow returns uuid", "column runs.run_id uuid"],
}
# Each has its upgrade step in the changelog.
REMOVED = ("pgflowq queues set-aside", "GET /queues/set-aside", "HEAD /queues/set-aside")


@pytest.fixture(scope="module")
def names(checkouts, python, cluster, create_database):
    """The public names of each version, read from its own code and its own schema."""
    found = {}
    for version, checkout in checkouts.items():
        url = cluster.url(create_database())
        program = ["-m", "tests.compatibility.public_names", checkouts["released"]]
        found[version] = json.loads(python(version, url, *program))
        assert found[version]["checkout"] == str(checkout)
    return found


def broken_calls(released, current):
    """How a call that fits the released parameters could fail to fit the current ones."""
    for name, (position, _) in released.items():
        if name not in current:
            yield f"no longer takes {name}"
        elif position is not None and current[name][0] != position:
            yield f"has moved {name}"
    for name, (_, is_required) in current.items():
        if is_required and not released.get(name, (None, False))[1]:
            yield f"now requires {name}"


@pytest.mark.parametrize("kind", SAMPLES)
def test_released_names_still_work(names, kind):
    released, current = names["released"][kind], names["current"][kind]
    released = {name: each for name, each in released.items() if not name.startswith(REMOVED)}
    assert released.keys() >= set(SAMPLES[kind])
    assert sorted(released.keys() - current.keys()) == []
    assert [
        f"{name} {how}"
        for name, parameters in released.items()
        if parameters is not None
        for how in broken_calls(parameters, current[name] or {})
    ] == []

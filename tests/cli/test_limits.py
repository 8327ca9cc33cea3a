"""`pgflowq limits`, and what the other commands show of labels, keys and batches."""

import json

import pytest


@pytest.fixture
def app(app, url, project, monkeypatch):
    monkeypatch.setenv("PGFLOWQ_DATABASE_URL", url)
    return app


@pytest.fixture
def call(app):
    limits = [
        app.limit("pair", concurrency=2, per=("tenant", "zone")),
        app.limit("all", rate="9/s"),
    ]
    return app.task(lambda tenant, zone: None, name="call", limit=limits)


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_a_key_is_listed_paused_and_resumed(cli, call):
    run = call.delay("\x1b[2J", 1)
    key = r'["\u001b[2J","1"]'
    assert lines(cli("limits")) == [
        "Limit Concurrency Rate Burst Per In use Waiting State",
        "all - 9/s - - - 1 open",
        "pair 2 - - tenant, zone 0 1 open",
        "",
        "Limit Key In use Waiting State",
        f"pair {key} 0 1 open",
    ]
    paused = cli("limits", "pause", "pair", "--key", r'["\u001b[2J", 1]', "--for", "10min")
    assert 'of limit "pair" is paused until 2' in paused.stdout
    assert "which is paused until 2" in run.why_waiting()
    _, listed = json.loads(cli("limits", "--json").stdout)
    assert (listed["paused_until"], listed["paused_keys"]) == (None, 1)
    assert [(each["key"], bool(each["paused_until"])) for each in listed["keys"]] == [(key, True)]

    assert cli("limits", "pause", "pair").stdout == 'Limit "pair" is paused until it is resumed.\n'
    refused = cli("limits", "resume", "pair", "--key", key, exits=1)
    assert "is still paused, because the whole limit is" in refused.stderr
    assert not refused.stdout
    assert cli("limits", "resume", "pair").stdout == 'Limit "pair" is resumed.\n'
    assert cli("limits", "resume", "pair").stdout == 'Limit "pair" was not paused.\n'


def test_a_key_outside_the_busiest_is_found_by_a_part_of_it(cli, call):
    call.delay_many([(f"busy{number}", 1) for number in range(10)] * 2 + [("quiet", 1)])
    assert "quiet" not in cli("limits").stdout
    assert lines(cli("limits", "list", "--search", "qui"))[-2:] == [
        "Limit Key In use Waiting State",
        'pair ["quiet","1"] 0 1 open',
    ]


def test_resuming_a_key_under_a_paused_limit_reports_no_effect(app):
    limit = app.limit("each", concurrency=1, per="tenant")
    limit.pause(3600, key="acme")
    limit.pause(3600)
    assert limit.resume(key="acme") is False
    assert limit.resume() is True


def test_a_mistaken_pause_is_refused(cli, call):
    run = call.delay("a", "b")
    for arguments, message in [
        (["piar"], 'Did you mean "pair"?'),
        (["all", "--key", "a"], "has no per="),
        (["pair", "--key", "a"], "is a JSON array"),
        (["pair", "--key", '["a"]'], '["tenant", "zone"]'),
        (["pair", "--for", "5"], "it needs a unit"),
    ]:
        assert message in cli("limits", "pause", *arguments, exits=2).stderr
    assert "paused" not in run.why_waiting()


def test_a_run_is_started_with_labels_and_shown_with_why_it_waits(cli, call):
    call.delay("a", "b")
    start = ["start", "call", '{"tenant": "a", "zone": "b"}', "--label", "plan=x=y"]
    run_id = cli(*start, "--label", "by=ann").stdout.strip()
    cli("limits", "pause", "all")
    reason = 'Step "call" waits for the limit "all", which is paused until it is resumed.'
    assert {f"Waiting {reason}", "Labels by=ann, plan=x=y"} <= set(lines(cli("show", run_id)))
    shown = json.loads(cli("show", run_id, "--json").stdout)
    assert (shown["labels"], shown["why_waiting"]) == ({"plan": "x=y", "by": "ann"}, reason)

    assert "is not NAME=VALUE" in cli(*start, "--label", "plan", exits=2).stderr
    assert "two values" in cli(*start, "--label", "plan=z", exits=2).stderr
    assert "cannot name a label" in cli(*start, "--label", "a b=c", exits=2).stderr


def test_a_batched_map_is_shown_with_its_batches_and_limits(cli, app):
    limits = [app.limit(name, concurrency=1) for name in ("a", "b")]
    flow = app.flow("embed")
    flow.map(name="vectors", batch=10, limit=limits)(lambda items: items)
    run = flow.start(list(range(25)))
    assert "in batches of 10<br>limited by a, b" in cli("graph", run.id).stdout
    assert "0/3  batches of 10" in cli("show", run.id).stdout

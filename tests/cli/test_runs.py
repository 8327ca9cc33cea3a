"""The commands that start and steer runs, against one real worker."""

import json
import threading
import uuid
from decimal import Decimal

import psycopg
import pytest
from click.testing import CliRunner

from pgflowq.cli import main
from tests.support.waiting import eventually
from tests.support.workers import Worker

APP = "tests.cli.sample_app:app"
ORDER = '{"customer": "ann", "amounts": [1, 2, 3]}'
EXACT = '{"big": 123456789012345678901234567890, "price": 0.10000000000000000001, "cents": 1.50}'
HOSTILE = "[bold]x[/] :smile: \x1b]0;title\x07\x1b[2J \x9b31m \u202e"


@pytest.fixture(scope="module")
def url(module_url):
    with Worker(APP, module_url, "-c", 2, "-Q", "default,total,compensated") as worker:
        worker.ready()
        yield module_url


@pytest.fixture
def pgflowq(cli, url):
    """Runs a command that has the database, and no app unless it names one."""
    return lambda *arguments, **options: cli(*arguments, "--database-url", url, **options)


@pytest.fixture(params=[["-A", APP], []], ids=["with_app", "without_app"])
def start(request, pgflowq):
    return lambda *arguments, **options: pgflowq("start", *arguments, *request.param, **options)


@pytest.fixture
def count_runs(sql):
    return lambda: sql("select count(*) from pgflowq.runs")[0][0]


def test_waiting_prints_progress_apart_from_the_output(start):
    result = start("total", ORDER, "--wait")
    assert json.loads(result.stdout) == {"summed": 12}
    assert "doubled: completed, 3/3, 1 failed attempt, ValueError: not yet" in result.stderr
    assert "gift: skipped, its condition is unmet" in result.stderr


def test_progress_is_drawn_on_a_terminal(pgflowq):
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm"}
    result = pgflowq("start", "total", ORDER, "--wait", env=terminal)
    assert "━" * 20 in result.stderr
    assert json.loads(result.stdout) == {"summed": 12}


def test_numbers_stay_exact_from_the_shell_to_the_database_and_back(start, pgflowq, sql):
    run_id = start("approval", EXACT).stdout.strip()
    pgflowq("signal", run_id, "answer", "-", input=EXACT)
    assert sql("select input = %s::jsonb from pgflowq.runs where run_id = %s", EXACT, run_id)[0][0]
    shown = json.loads(pgflowq("show", run_id, "--json").stdout, parse_float=Decimal)
    expected = json.loads(EXACT, parse_float=Decimal)
    assert shown["input"] == shown["output"]["answer"] == expected
    assert shown["steps"]["answer"]["output"] == expected
    assert "0.10000000000000000001" in pgflowq("show", run_id).stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_input_comes_from_a_file_or_standard_input(pgflowq, sql, tmp_path, encoding):
    saved = '{\r\n  "name": "Zoë"\r\n}\r\n'.encode(encoding)
    (tmp_path / "input.json").write_bytes(saved)
    for result in (
        pgflowq("start", "approval", "--file", tmp_path / "input.json"),
        pgflowq("start", "approval", "-", input=saved),
    ):
        stored = sql("select input from pgflowq.runs where run_id = %s", result.stdout.strip())
        assert stored == [({"name": "Zoë"},)]


def test_lines_start_in_order_across_batches(start, sql):
    lines = "\ufeff" + "".join(f'["\u2028", {n}]\r\n\r\n' for n in range(1001))
    run_ids = start("approval", "--lines", "-", input=lines).stdout.split()
    inputs = dict(sql("select run_id::text, input from pgflowq.runs"))
    assert [inputs[run_id] for run_id in run_ids] == [["\u2028", n] for n in range(1001)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{'a': 1}", "double quotes at column 2, where it has `'a': 1}`"),
        (b'1}, {"run_id": 2', "is not JSON"),
        (b"[NaN]", "has NaN"),
        (b"1e999999999", "more than 4300 digits"),
        (b"9" * 5000, "more than 4300 digits"),
        (b'{"a": "\\u0000"}', "input.a has a NUL"),
        (b'"\\ud800"', "lone surrogate"),
        (b'"caf\xe9"', "not UTF-8"),
        (b"[" * 200 + b"]" * 200, "max_nesting"),
        (b"[" * 100_000, "max_nesting"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_nothing_starts(start, count_runs, line, cause):
    before = count_runs()
    result = start("approval", "--lines", "-", input=b"{}\n\n" + line + b"\n{}\n", exits=2)
    assert "Line 3: " in result.stderr
    assert cause in result.stderr
    assert (result.stdout, count_runs()) == ("", before)


def test_a_bad_line_leaves_no_thread_of_the_progress_bar(start):
    result = start("approval", "--lines", "-", input="{}\n{\n{}\n", exits=2)
    assert [
        each for each in threading.enumerate() if type(each).__module__.startswith("rich")
    ] == []
    assert "Line 2: " in result.stderr


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("app", [(), ("-A", APP)])
def test_a_json_array_in_place_of_lines_is_named(pgflowq, count_runs, indent, app):
    before, array = count_runs(), json.dumps([json.loads(ORDER)] * 2, indent=indent)
    said = pgflowq("start", "total", "--lines", "-", *app, input=array, exits=2).stderr
    assert "not a JSON array" in " ".join(said.split())
    assert count_runs() == before


def test_the_app_checks_lines_by_its_annotations(pgflowq):
    lines = f'{ORDER}\n{{"customer": "bob", "amounts": ["x"]}}'
    said = pgflowq("start", "total", "--lines", "-", "-A", APP, input=lines, exits=2).stderr
    assert "Line 2: " in said
    assert "input.amounts[0]" in said


def test_a_refusal_by_the_database_takes_back_earlier_batches(start, sql, count_runs):
    sql("alter table pgflowq.runs add constraint picky check (input <> '\"last\"')")
    try:
        before = count_runs()
        result = start("approval", "--lines", "-", input="0\n" * 1000 + '"last"', exits=1)
        assert "picky" in result.stderr
        assert count_runs() == before
    finally:
        sql("alter table pgflowq.runs drop constraint picky")


@pytest.mark.parametrize(
    ("saved", "cause"), [(b"", "it is empty"), ("{}".encode("utf-16")[:-1], "damaged utf-16")]
)
def test_a_file_that_was_cut_short_is_refused(pgflowq, saved, cause):
    assert cause in pgflowq("start", "approval", "-", input=saved, exits=2).stderr


def test_an_endless_input_is_refused(pgflowq):
    for option in ("--file", "--lines"):
        said = pgflowq("start", "approval", option, "/dev/zero", exits=2).stderr
        assert "max_payload_bytes" in said


def test_waiting_for_lines_prints_each_outcome(pgflowq, tmp_path):
    (tmp_path / "there").write_text("found")
    lines = "\n".join(json.dumps({"path": str(tmp_path / name)}) for name in ("there", "missing"))
    result = pgflowq("start", "read", "--lines", "-", "--wait", input=lines, exits=1)
    first, second = map(json.loads, result.stdout.splitlines())
    assert (first["status"], first["output"]) == ("completed", {"read": "found"})
    assert (second["status"], second["failed_step"]) == ("failed", "read")
    assert "1 of 2 runs did not complete" in result.stderr


def test_start_options_reach_the_run(start, sql):
    options = ["--priority", 7, "--delay", 3600, "--idempotency-key", uuid.uuid4(), "--json"]
    first, second = (json.loads(start("stranded", *options).stdout) for _ in range(2))
    assert first == second
    held = "select priority, not_before > now() + '59 min' from pgflowq.runs where run_id = %s"
    assert sql(held, first["run_id"]) == [(7, True)]
    assert "one run" in start("approval", "--lines", "-", *options, input="1\n2", exits=2).stderr


def test_an_unknown_flow_lists_the_known_ones(start):
    assert "approval, compensated" in start("totl", exits=2).stderr


def test_a_timeout_says_that_no_worker_serves_the_step(pgflowq):
    said = pgflowq("start", "stranded", "--timeout", 0, exits=5).stderr
    assert 'no worker serves it on queue "unserved"' in said


def test_a_failed_run_is_shown_and_retried(pgflowq, tmp_path):
    path = tmp_path / "late"
    failed = pgflowq("start", "read", json.dumps({"path": str(path)}), "-w", "--json", exits=1)
    run_id = json.loads(failed.stdout)["run_id"]
    assert f"pgflowq retry {run_id}" in failed.stderr
    shown = pgflowq("show", run_id).stdout
    assert 'Step "read" failed: FileNotFoundError' in shown
    assert "sample_app.py" in shown

    path.write_text("now")
    assert json.loads(pgflowq("retry", run_id, "--wait").stdout) == {"read": "now"}
    assert "only a failed or cancelled run" in pgflowq("retry", run_id, exits=1).stderr
    assert "already ended" in pgflowq("cancel", run_id, exits=1).stderr


def test_retry_needs_force_after_a_failure_handler(pgflowq, sql):
    run_id = json.loads(pgflowq("start", "compensated", "-w", "--json", exits=1).stdout)["run_id"]
    eventually(lambda: "✓ refund" in pgflowq("show", run_id).stdout)
    assert "--force" in pgflowq("retry", run_id, exits=1).stderr
    assert json.loads(pgflowq("retry", run_id, "--force", "--json").stdout)["status"] == "started"


def test_cancel_checks_every_id_first_and_can_be_repeated(pgflowq):
    run_ids = pgflowq("start", "approval", "--lines", "-", input="1\n2").stdout.split()
    pgflowq("cancel", *run_ids, uuid.uuid4(), exits=3)
    assert "waiting for its signal" in pgflowq("show", run_ids[0]).stdout
    for _ in range(2):
        states = json.loads(pgflowq("cancel", *run_ids, "--json").stdout)
        assert states == [{"run_id": run_id, "status": "cancelled"} for run_id in run_ids]


def test_only_the_first_signal_counts(pgflowq):
    run_id = pgflowq("start", "approval").stdout.strip()
    assert 'Did you mean "answer"?' in pgflowq("signal", run_id, "answr", exits=2).stderr
    assert "is not JSON" in pgflowq("signal", run_id, "answer", "yes", exits=2).stderr
    pgflowq("signal", run_id, "answer", "false")
    pgflowq("signal", run_id, "answer", "true", exits=1)
    shown = pgflowq("show", run_id, "--follow", "--json").stdout
    assert json.loads(shown)["output"] == {"answer": False}


def test_runs_filters_and_puts_the_newest_first(pgflowq, sql):
    old, new = (pgflowq("start", "approval").stdout.strip() for _ in range(2))
    pgflowq("cancel", old)
    sql("update pgflowq.runs set workflow_name = 'nightly' where run_id = %s", old)

    def listed(*options):
        return [run["run_id"] for run in json.loads(pgflowq("runs", "--json", *options).stdout)]

    assert listed("--flow", "approval", "-n", 2) == [new, old]
    assert listed("--status", "CANCELLED", "-n", 1) == listed("--workflow", "nightly") == [old]
    assert listed("--flow", "nothing") == []
    header, row = pgflowq("runs", "--workflow", "nightly").stdout.splitlines()
    assert header.split() == ["Run", "Flow", "Workflow", "Status", "Started", "Took"]
    assert row.split()[:4] == [old, "approval", "nightly", "cancelled"]


def test_users_text_is_shown_and_never_obeyed(pgflowq, sql):
    failed = pgflowq("start", "explode", json.dumps({"message": HOSTILE}), "-w", "--json", exits=1)
    run_id = json.loads(failed.stdout)["run_id"]
    as_json = pgflowq("show", run_id, "--json")
    sql("update pgflowq.runs set workflow_name = %s where run_id = %s", HOSTILE, run_id)
    for result in (failed, as_json, pgflowq("show", run_id), pgflowq("runs", "--flow", "explode")):
        assert "[bold]x[/] :smile:" in result.output
        assert not set(result.output) & set("\x1b\x07\x9b\u202e")
    assert json.loads(as_json.stdout)["input"] == {"message": HOSTILE}


def test_a_terminal_that_is_not_utf_8_gets_escapes(pgflowq, url):
    run_id = pgflowq("start", "approval", '"5 €"').stdout.strip()
    shown = CliRunner(charset="latin-1").invoke(main, ["show", run_id, "--database-url", url])
    assert shown.exit_code == 0
    assert '"5 \\u20ac"' in shown.stdout


def test_the_shell_is_offered_commands_flows_and_runs(cli, pgflowq, url):
    def offered(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        result = cli(env={"_PGFLOWQ_COMPLETE": "bash_complete", **words}, prog_name="pgflowq")
        return [item.removeprefix("plain,") for item in result.stdout.split()]

    run_id = pgflowq("start", "approval").stdout.strip()
    assert offered("pgflowq mig") == ["migrate"]
    assert offered(f"pgflowq start -A {APP} to") == ["total"]
    assert offered(f"pgflowq show --database-url {url} {run_id[:-1]}") == [run_id]
    assert offered("pgflowq start -A no_such_module to") == []
    assert "_PGFLOWQ_COMPLETE=zsh_complete" in cli("completion", "zsh").stdout


def test_any_other_refusal_by_postgresql_is_one_line(cli, empty_url):
    cli("migrate", "--database-url", empty_url)
    with psycopg.connect(empty_url) as connection:
        connection.execute("alter table pgflowq.runs rename to gone")
    said = cli("runs", "--database-url", empty_url, exits=1).stderr
    assert said == 'Error: PostgreSQL refused: relation "pgflowq.runs" does not exist\n'

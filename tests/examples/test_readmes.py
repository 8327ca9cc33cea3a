"""Each example runs by the commands in its README, and prints what that promises."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from pgflowq.db.cluster import free_port
from tests.support.workers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def follow_readme(tmp_path, empty_url):
    def follow(example, changes=()):
        directory = shutil.copytree(ROOT / "examples" / example, tmp_path / example)
        readme = (directory / "README.md").read_text()
        readme = re.sub(r"(?m)^(pip install .*|pgflowq db stop)\n", "", readme)
        ports = {port: free_port() for port in ("8000", "8001")}
        new = {"$(pgflowq db start)": empty_url, **ports, **dict(changes)}
        # In one pass, or a port that was put in could be taken for one of the README's numbers.
        old = rf"(?<!\w)({'|'.join(map(re.escape, new))})(?!\w)"
        readme = re.sub(old, lambda match: str(new[match[0]]), readme)
        output = _run_script("".join(_blocks("sh", readme)), directory, empty_url)
        promised = "".join(_blocks("text", readme)).splitlines()
        assert promised
        assert [line for line in promised if line not in output] == [], output
        return output

    return follow


def _blocks(language, readme):
    return re.findall(rf"(?s)```{language}\n(.*?)```", readme)


def _run_script(script, directory, url):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PGFLOWQ_TEST_SERVER_URL": url, "no_proxy": "*"}
    log = directory / "output.log"
    with log.open("a") as file:
        command = ["bash", "-e", "-c", script]
        shell = subprocess.Popen(
            command, cwd=directory, env=env, stdout=file, stderr=file, start_new_session=True
        )
        try:
            assert shell.wait(timeout=150) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            print(log.read_text())
    return log.read_text()


def test_the_shop(follow_readme):
    output = follow_readme("shop")
    assert "To: first@example.com" in output
    assert "To: second@example.com" in output


def test_the_ingestion_service(follow_readme):
    output = follow_readme("ingestion", {"20000": 100, "200": 1})
    assert 1 <= int(re.findall(r'"most_requests_at_once":(\d+)', output)[-1]) <= 5


def test_the_approval_process(follow_readme):
    assert "6 passed" in follow_readme("approval")


def test_the_nightly_etl(follow_readme):
    assert "warehouse.db is compacted" not in follow_readme("nightly_etl")


def test_the_celery_app(follow_readme):
    assert "Traceback" not in follow_readme("signups")


def test_the_webhook_sender(follow_readme):
    # Without fair_by, each of its ten webhooks would wait for about a hundred others.
    assert int(re.findall(r"delivery number (\d+)", follow_readme("webhooks"))[0]) < 500


def test_the_agent(follow_readme):
    # The second request resumes after the fourth item, and the second worker repeats none.
    assert re.findall(r"(?m)^id: (\d+)$", follow_readme("agent")) == ["1", "2", "3", "4", "5"]

"""Fetches the upstream tests, and runs one shard of them on servers of its own."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from pgflowq.db.cluster import free_port
from tests.support.waiting import eventually

HERE = Path(__file__).parent

FILES = {
    "celery": [f"t/integration/test_{name}.py" for name in ("canvas", "tasks", "inspect")],
    "kombu": ["t/integration/kombu_suite.py"],
}

# It names hosts on other networks, and tests nothing of a broker.
LEFT_OUT = "multiserver"

_SKIP_UNLESS_REDIS = re.compile(r"""(not [\w.]+result_backend\.startswith\()(.redis.|\(.*?\))""")


def fetch(directory):
    """Unpack the tests of the installed Celery and kombu, and install what only they need."""
    if (directory / "packages").exists():
        return
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    releases = [f"{name}=={version(name)}" for name in FILES]
    sources_only = ["--no-deps", "--no-binary", ",".join(FILES)]
    subprocess.run([*pip, "download", *sources_only, "-d", directory, *releases], check=True)
    for name in FILES:
        release = f"{name}-{version(name)}"
        with tarfile.open(directory / f"{release}.tar.gz") as archive:
            tests = [member for member in archive if member.name.startswith(f"{release}/t/")]
            archive.extractall(directory, tests, filter="data")
        (directory / release).rename(directory / name)
        (directory / name / "pytest.ini").write_text(
            "[pytest]\npython_classes = test_*\nfilterwarnings = ignore\n"
        )
    for file in FILES["celery"]:
        path = directory / "celery" / file
        path.write_text(_SKIP_UNLESS_REDIS.sub(r'\1("redis", "pgflowq")', path.read_text()))
    shutil.copy(HERE / "kombu_suite.py", directory / "kombu" / FILES["kombu"][0])
    subprocess.run([*pip, "install", "--target", directory / "packages", "redis"], check=True)


def run_shard(directory, suite, label, shard, *, broker, backend, our_worker, selection):
    """Returns each test's outcome. A broker or backend of None is Redis.

    Redis is always there, since some tests use it to count what ran.
    """
    outcomes = directory / f"{label}.outcomes"
    outcomes.unlink(missing_ok=True)
    with _redis(directory) as port, (directory / f"{label}.log").open("w") as log:
        redis = f"redis://127.0.0.1:{port}"
        environment = os.environ | {
            "TEST_BROKER": broker or redis,
            "TEST_BACKEND": backend or redis,
            "REDIS_HOST": "127.0.0.1",
            "REDIS_PORT": str(port),
            "C_FORCE_ROOT": "1",
            "UPSTREAM_SHARD": shard,
            "UPSTREAM_OUTCOMES": str(outcomes),
            "UPSTREAM_LOG": log.name,
            "PYTHONPATH": f"{HERE.parents[1]}{os.pathsep}{directory / 'packages'}",
        }
        chosen = f"not {LEFT_OUT}" + (f" and ({selection})" if selection else "")
        runner = "tests.upstream.worker" if our_worker else "pytest"
        command = [sys.executable, "-m", runner, "-v", "--tb=short", "-k", chosen, *FILES[suite]]
        command += ["-p", "tests.upstream.plugin", "-p", "celery.contrib.pytest"]
        with _process_group(command, cwd=directory / suite, env=environment, stdout=log) as pytest:
            if pytest.wait() not in (0, 1, 5):  # Passed, failed, or none selected.
                raise SystemExit(f"pytest broke down:\n{Path(log.name).read_text()[-3000:]}")
    return {f"{suite}/{test}": end for test, end in json.loads(outcomes.read_text()).items()}


@contextmanager
def _redis(directory):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]

    def accepts():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with _process_group(command, cwd=directory, stdout=subprocess.DEVNULL):
        eventually(accepts)
        yield port


@contextmanager
def _process_group(command, **options):
    process = subprocess.Popen(command, stderr=subprocess.STDOUT, process_group=0, **options)
    running.add(process)
    try:
        yield process
    finally:
        end(process)


running = set()


def end(process):
    """End a process and its children. A worker that hung may have left some."""
    running.discard(process)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()

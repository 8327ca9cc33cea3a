import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from pgflowq import ConfigurationError
from pgflowq.db.cluster import BINARIES_VARIABLE, Cluster, find_binaries, free_port


@pytest.fixture
def unborn():
    """A cluster that does not exist yet, at a path that a shell or a socket could trip over."""
    parent = Path(tempfile.mkdtemp(dir="/tmp"))
    parent.chmod(0o755)
    cluster = Cluster(parent / f"ann's project {'x' * 120}", settings={"fsync": "off"})
    yield cluster
    cluster.stop("immediate")
    shutil.rmtree(parent)


def test_rival_starts_make_one_private_cluster_that_survives_a_crash(unborn):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(Cluster.start, [unborn] * 3))
    assert stat.S_IMODE(unborn.socket_directory.stat().st_mode) == 0o700
    with psycopg.connect(unborn.url()) as connection:
        connection.execute("create table kept as select 7")
    unborn.stop("immediate")
    assert not unborn.is_running()
    assert not unborn.socket_directory.exists()

    unborn.start()
    with psycopg.connect(unborn.url()) as connection:
        assert connection.execute("table kept").fetchall() == [(7,)]


def test_named_binaries_are_never_replaced_by_others(tmp_path, monkeypatch):
    monkeypatch.setenv(BINARIES_VARIABLE, str(tmp_path))
    with pytest.raises(ConfigurationError, match=f"{BINARIES_VARIABLE} names {tmp_path}"):
        find_binaries()
    for program in ("initdb", "postgres"):
        (tmp_path / program).touch()
    assert find_binaries() == tmp_path


def test_a_port_is_given_to_no_other_process_before_its_server_has_started():
    ours = [free_port() for _ in range(3)]
    program = "from pgflowq.db.cluster import free_port; print(free_port())"
    theirs = int(subprocess.check_output([sys.executable, "-c", program]))
    assert len({*ours, theirs}) == 4
    with socket.create_server(("127.0.0.1", 0)) as chosen_by_the_kernel:
        assert max(ours) < chosen_by_the_kernel.getsockname()[1]


def test_a_server_that_cannot_start_says_why(unborn):
    unborn.port = free_port()
    rival = socket.create_server(("127.0.0.1", unborn.port))
    with rival, pytest.raises(ConfigurationError, match="Address already in use"):
        unborn.start()

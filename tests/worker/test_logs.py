import logging
import os
import pty
import subprocess
import sys

import pytest

from pgflowq.worker.logs import _Structured

PROGRAM = """
import logging
from pgflowq.worker import logs
logs.configure()
logging.getLogger("pgflowq.worker").warning("retrying \\x1b[2J", extra={"attempt": 2})
"""


@pytest.mark.parametrize(("no_color", "is_coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_readable_lines(no_color, is_coloured):
    screen, terminal = pty.openpty()
    env = os.environ | {"NO_COLOR": no_color}
    subprocess.run([sys.executable, "-c", PROGRAM], stderr=terminal, env=env, check=True)
    line = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert "retrying \\u001b[2J" in line
    assert "attempt=2" in line
    assert ("\x1b[33m" in line) == is_coloured


def test_a_message_cannot_forge_a_field_or_a_line():
    record = logging.makeLogRecord({"msg": 'a" level=error\nb', "levelname": "INFO", "name": "x"})
    assert (
        _Structured().format(record).endswith('level=info logger=x message="a\\" level=error\\nb"')
    )

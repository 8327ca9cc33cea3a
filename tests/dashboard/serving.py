import html
import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import uvicorn


@contextmanager
def served(asgi_app):
    """Serve an app on loopback, and give a client that posts as the app's own pages do."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(asgi_app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with local_client(origin) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def dashboard_command(url, *options, token=""):
    """Run `pgflowq dashboard`, and give the link that it prints."""
    command = [sys.executable, "-m", "pgflowq", "dashboard", "--port", "0", *options]
    env = os.environ | {"PGFLOWQ_DATABASE_URL": url, "PGFLOWQ_DASHBOARD_TOKEN": token}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def local_client(origin):
    # Loading certificates that loopback never needs would cost more than most tests.
    options = {"trust_env": False, "verify": False, "timeout": 60, "follow_redirects": True}
    # httpx and uvicorn both drop an idle connection after 5 s, and a request can fall in between.
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(base_url=origin, headers={"origin": origin}, limits=limits, **options)


def words(response):
    """A page's text, with single spaces between its blocks."""
    joined = re.sub(r"</?(span|a|time)\b[^>]*>", "", re.sub(r"</a>\s*<", "</a> <", response.text))
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", joined)).split())

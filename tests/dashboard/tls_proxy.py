"""A reverse proxy on loopback, set up as the manual asks: TLS, `Host` and `X-Forwarded-Proto`."""

import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.dashboard.browsing import PUBLIC_NAME
from tests.support.programs import require_program

# Only ever written in a header, so that the visitor seems to be on another machine.
_VISITOR = "192.0.2.7"


class _Forwarder(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(OSError):  # A browser drops connections as it likes.
            super().handle()

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {**self.headers, "X-Forwarded-Proto": "https", "X-Forwarded-For": _VISITOR}
        upstream = HTTPConnection("127.0.0.1", self.server.upstream_port)
        try:
            upstream.request(self.command, self.path, body, headers)
            answer = upstream.getresponse()
            content = answer.read()
        except ConnectionError:
            self.send_error(502)
            return
        finally:
            upstream.close()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def tls_proxy(upstream_port, directory):
    """Gives the proxy's public origin. Its certificate is self-signed."""
    key, certificate = directory / "proxy.key", directory / "proxy.crt"
    subprocess.run(
        [
            require_program("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={PUBLIC_NAME}",
            "-newkey", "rsa:2048", "-keyout", key, "-out", certificate,
        ],
        check=True, capture_output=True,
    )  # fmt: skip
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Forwarder) as server:
        server.upstream_port = upstream_port
        server.socket = context.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"https://{PUBLIC_NAME}:{server.server_port}"
        finally:
            server.shutdown()

"""A stand-in for the tenants' servers. It refuses some webhooks once, and logs every request."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

RETRY_AFTER = 2

requests: list[dict[str, Any]] = []
refused: set[str] = set()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        # One endpoint in ten is too busy for its third event.
        is_busy = self.path.endswith("7") and event["number"] == 3 and self.path not in refused
        wait = RETRY_AFTER if is_busy else None
        requests.append({"path": self.path, "at": time.monotonic(), "wait": wait, **event})
        self.send_response(429 if is_busy else 204)
        if is_busy:
            refused.add(self.path)
            self.send_header("Retry-After", str(wait))
        self.end_headers()

    def do_GET(self) -> None:
        """Hands over the log, and starts afresh."""
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(requests).encode())
        requests.clear()
        refused.clear()

    def log_message(self, *_: Any) -> None:
        pass


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Receiver).serve_forever()

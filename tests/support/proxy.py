"""A TCP proxy on loopback that fails the way networks do."""

import re
import socket
import threading
from contextlib import suppress

# PostgreSQL's ReadyForQuery with no transaction open: whatever came before it is committed.
_READY_AND_IDLE = b"Z\0\0\0\x05I"
# The messages that give a statement a name, and that run one by its name.
_PARSE = re.compile(rb"P....(\w+)\0([^\0]*)", re.DOTALL)
_BIND = re.compile(rb"B....\0(\w+)\0", re.DOTALL)


class Proxy:
    """Forwards `self.port` to `target_port`. Use it in a `with` block."""

    def __init__(self, target_port):
        self._target_port = target_port
        self._server = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._server.getsockname()[1]
        self._lock = threading.Lock()
        self._links = set()
        self._cuts = {}
        self._is_silent = False
        self._is_closed = False
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def cut_after_commit(self, text):
        """Let the next statement that has this text commit, and hang up instead of answering.

        Returns an event that is set once that has happened.
        """
        with self._lock:
            return self._cuts.setdefault(text.encode(), threading.Event())

    def call_off_cuts(self):
        with self._lock:
            self._cuts.clear()

    def fall_silent(self):
        """Keep every connection open, new ones too, and forward nothing on them ever again."""
        with self._lock:
            self._is_silent = True
            for link in self._links:
                link.is_silent = True

    def serve_new_connections(self):
        self._is_silent = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._is_closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()  # Ends the wait in accept.
        self._accepting.join()
        self._server.close()
        for link in list(self._links):
            link.hang_up()

    def _accept(self):
        while True:
            client, _ = self._server.accept()
            if self._is_closed:
                client.close()
                return
            threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        address = ("127.0.0.1", self._target_port)
        with client, suppress(OSError), socket.create_connection(address) as server:
            link = _Link(client, server)
            with self._lock:
                link.is_silent = self._is_silent
                self._links.add(link)
            answers = threading.Thread(target=link.forward_answers, daemon=True)
            answers.start()
            link.forward_requests(self._cut_for)
            answers.join()
            with self._lock:
                self._links.remove(link)

    def _cut_for(self, request):
        with self._lock:
            text = next((text for text in self._cuts if text in request), None)
            return text and self._cuts.pop(text)


class _Link:
    def __init__(self, client, server):
        self.is_silent = False
        self._client = client
        self._server = server
        self._cut = None
        self._prepared = {}
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def forward_requests(self, cut_for):
        with suppress(OSError):
            while request := self._client.recv(65536):
                if not self.is_silent:
                    self._cut = self._cut or cut_for(self._text_run_by(request))
                    self._server.sendall(request)
        self._pass_on_the_end()

    def forward_answers(self):
        with suppress(OSError):
            while answer := self._server.recv(65536):
                if self._cut and answer.endswith(_READY_AND_IDLE):
                    self._cut.set()
                    break
                if not self.is_silent:
                    self._client.sendall(answer)
        self._pass_on_the_end()

    def hang_up(self):
        for end in (self._client, self._server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _text_run_by(self, request):
        if parse := _PARSE.match(request):
            self._prepared[parse[1]] = parse[2]
        bind = _BIND.match(request)
        return self._prepared.get(bind[1], request) if bind else request

    def _pass_on_the_end(self):
        if not self.is_silent:
            self.hang_up()

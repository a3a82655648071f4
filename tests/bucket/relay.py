"""An HTTP relay on loopback, in front of a storage server: it counts, slows down and breaks."""

import http.client
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

FAULTS = ("429", "503", "reset", "stall", "short", "lost")  # "lost": done, but never answered
_PIECE = 2**18


@dataclass
class Request:
    method: str
    path: str  # "/bucket/key"
    query: str
    range: tuple[int, int] | None  # [start, stop)
    received: int = 0  # bytes of its body
    sent: int = 0  # bytes of the answer's body
    status: int | None = None


class Link:
    """One direction. All connections share its rate, in bytes a second."""

    def __init__(self):
        self._lock, self._free = threading.Lock(), 0.0

    def carry(self, nbytes, rate):
        if rate:
            with self._lock:
                # A little credit, so that a thread which wakes late does not waste the link.
                self._free = done = max(self._free, time.monotonic() - 0.005) + nbytes / rate
            time.sleep(max(0, done - time.monotonic()))


class Relay(ThreadingHTTPServer):
    """Set `delay`, `rate` and `hook` at any time.

    `hook(request)` is called before each request is passed on. It may return one of FAULTS.
    """

    daemon_threads, request_queue_size = True, 512

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream_port, self.url = upstream_port, f"http://127.0.0.1:{self.server_port}"
        self.delay = 0.0  # seconds, for each request
        self.rate: float | None = None  # of each direction
        self.hook: Callable[[Request], str | None] = lambda request: None
        self.requests: list[Request] = []
        self.up, self.down, self.closed = Link(), Link(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up, and are killed."""

    def matching(self, method, part=""):
        return [r for r in self.requests if r.method == method and part in r.path]

    def fetched(self, part=""):
        """The bytes read of the objects whose path holds `part`. Listings do not count."""
        return sum(r.sent for r in self.matching("GET", part) if not r.query)

    def stored(self, part=""):
        return sum(r.received for r in self.matching("PUT", part))

    def fail(self, fault, method, part="", times=1):
        """The next such requests get this fault."""
        left = iter([fault] * times)
        self.hook = lambda r: next(left, None) if r.method == method and part in r.path else None


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)

    def finish(self):
        self.upstream.close()
        with suppress(OSError):
            super().finish()

    def log_message(self, *args):
        pass

    def relay(self):
        server = self.server
        path, _, query = self.path.partition("?")
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        span = (int(first), int(last) + 1) if first and last else None
        request = Request(self.command, unquote(path), query, span)
        server.requests.append(request)
        body, length = [], int(self.headers.get("Content-Length", 0))
        while request.received < length:
            if not (piece := self.rfile.read(min(_PIECE, length - request.received))):
                return self.reset()
            server.up.carry(len(piece), server.rate)
            request.received += len(piece)
            body.append(piece)
        fault = server.hook(request)
        time.sleep(server.delay)
        if fault == "stall":
            server.closed.wait()
        if fault in ("reset", "stall"):
            return self.reset()
        if fault in ("429", "503"):
            text = b"<Error><Code>SlowDown</Code></Error>"
            self.begin(request, int(fault), [("Content-Length", len(text))])
            return self.wfile.write(text)
        self.upstream.putrequest(self.command, self.path, True, True)
        for name, value in self.headers.items():  # Host too, as it is signed
            self.upstream.putheader(name, value)
        self.upstream.endheaders(body or None)
        answer = self.upstream.getresponse()
        if fault == "lost":
            return self.reset()
        self.answer(request, answer, cut=fault == "short")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, request, answer, cut):
        headers = [(n, v) for n, v in answer.getheaders() if n.lower() != "transfer-encoding"]
        pieces = iter(lambda: answer.read(_PIECE), b"")
        if answer.getheader("Content-Length") is None:
            pieces = [answer.read()]
            headers.append(("Content-Length", len(pieces[0])))
        self.begin(request, answer.status, headers)
        for piece in pieces:
            piece = piece[: len(piece) // 2] if cut else piece
            self.server.down.carry(len(piece), self.server.rate)
            request.sent += len(piece)
            self.wfile.write(piece)
            if cut:
                self.close_connection = True
                break

    def begin(self, request, status, headers):
        request.status = status
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()  # or the server would shut it down in good order first
        self.close_connection = True

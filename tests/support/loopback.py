"""A small HTTP service on loopback whose failures a test can script. The Hub and the Endpoints API build on it."""

import json
import re
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ") or None


@dataclass
class Response:
    body: object = b""  # Bytes, a generator of bytes to send as they come, or a value to send as JSON.
    status: int = 200
    headers: dict = field(default_factory=dict)


class Refusal(Exception):
    def __init__(self, status, message, code=None, headers=None, **body):
        headers = {
            "X-Error-Message": ascii(message)[1:-1],
            **({"X-Error-Code": code} if code else {}),
            **(headers or {}),
        }
        self.response = Response({"error": message, **body}, status, headers)


@dataclass
class Fault:
    pattern: str
    status: int | None
    drop: bool
    after: bool
    times: float
    skip: int
    headers: dict
    call: Callable | None


def route(methods, pattern):
    """Routes are tried in the order of their definition. The pattern's groups arrive unquoted."""

    def mark(function):
        function.route = (methods.split(), re.compile(pattern))
        return function

    return mark


class Service:
    """Use it as a context manager. `requests` lists what it has received."""

    def __init__(self):
        self.requests, self.faults = [], []
        self.lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Connection)
        self._server.service = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def fail(self, pattern, status=None, *, drop=False, after=False, times=1, skip=0, headers=None, call=None):
        """Disturb the next `times` requests whose "METHOD /path" matches `pattern`, once `skip` of them have passed.

        They get `status`, or with `drop` a closed connection. With `after`, the request takes effect first and only
        its answer is lost. `call()` runs at that moment, as someone else's concurrent change would.
        """
        self.faults.append(Fault(pattern, status, drop, after, times, skip, headers or {}, call))

    def seen(self, pattern):
        return [each for each in self.requests if re.search(pattern, f"{each.method} {each.path}")]

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def answer(self, request):
        """The response, or None to drop the connection."""
        with self.lock:
            self.requests.append(request)
            fault = self._next_fault(f"{request.method} {request.path}")
        if not fault:
            return self._dispatch(request)
        response = self._dispatch(request) if fault.after else None
        if fault.call:
            fault.call()
        if fault.drop:
            return None
        if fault.status:
            return Refusal(fault.status, "Injected failure", headers=fault.headers).response
        return response or self._dispatch(request)

    def _next_fault(self, line):
        for fault in self.faults:
            if fault.times > 0 and re.search(fault.pattern, line):
                if fault.skip:
                    fault.skip -= 1
                    continue
                fault.times -= 1
                return fault
        return None

    def _dispatch(self, request):
        routes = [each for cls in type(self).__mro__ for each in vars(cls).values() if hasattr(each, "route")]
        for function in routes:
            methods, pattern = function.route
            if request.method in methods and (match := pattern.fullmatch(request.path)):
                try:
                    result = function(self, request, *(group and unquote(group) for group in match.groups()))
                except Refusal as refusal:
                    return refusal.response
                return result if isinstance(result, Response) else Response(result)
        return Refusal(404, f"No route for {request.method} {request.path}").response


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # Headers and body are written apart, which would cost 40 ms a request.

    def respond(self):
        url = urlsplit(self.path)
        query = {name: values[-1] for name, values in parse_qs(url.query).items()}
        response = self.server.service.answer(Request(self.command, url.path, query, self.headers, self._body()))
        if response is None:
            self.close_connection = True
            return
        if isinstance(response.body, Generator):
            self._stream(response)
            return
        raw = isinstance(response.body, bytes)
        body = response.body if raw else json.dumps(response.body).encode()
        headers = {"Content-Type": "application/octet-stream" if raw else "application/json", **response.headers}
        try:
            self.send_response(response.status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)
        except ConnectionError:
            self.close_connection = True  # The client gave up first.

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def _stream(self, response):
        try:
            self.send_response(response.status)
            for name, value in (response.headers | {"Transfer-Encoding": "chunked"}).items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in filter(None, response.body):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")
        except ConnectionError:
            self.close_connection = True
        finally:
            response.body.close()

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *_):
        pass

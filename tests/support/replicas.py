"""What the loopback platform runs for each kind of image. Each has `answer(request)` and `close()`.

A replica gets the repo's files at one commit, and the endpoint's variables and no others of the handler's, so one that
an update loses is really gone. One that cannot start raises RuntimeError or ValueError.
"""

import argparse
import hashlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
from starlette.testclient import TestClient

from handlerkit.common.hosting.child import Child
from handlerkit.common.server import rules
from handlerkit.errors import RequestFailed
from handlerkit.local.platform_server import create_app

from .loopback import Response

OF_THE_MACHINE = ("PATH", "HOME", "LANG", "LC_", "LD_", "TMP", "OMP_", "OPENBLAS_", "XDG_", "HANDLER_CACHE")
OF_THE_PACKAGE_INDEX = ("PIP_", "UV_", "SSL_")
INHERITED = (*OF_THE_MACHINE, *OF_THE_PACKAGE_INDEX)
HOP_HEADERS = ("host", "connection", "content-length", "transfer-encoding", "date", "server")
START_SECONDS = 300
KV_CACHE_TOKENS = 32_768


def start_replica(hub, model, log):
    [(kind, image)] = model["image"].items()
    inherited = {name: value for name, value in os.environ.items() if name.startswith(INHERITED)}
    environ = inherited | hub.environ(None) | model["env"] | model["secrets"]
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="replica-")))
        folder = scratch / "repository"
        folder.mkdir()
        hub.download(model["repository"], model["revision"], folder)
        if model.get("command"):
            replica = Command(folder, environ, cleanup, image, [*model["command"], *model.get("args", [])], log)
        elif kind == "vLLM":
            replica = Vllm(folder, model.get("args", []))
        else:
            replica = Toolkit(folder, environ, cleanup)
        replica.close = cleanup.pop_all().close
    return replica


class Toolkit:
    """The default container: the handler in a child process, behind the platform's routes."""

    def __init__(self, folder, environ, cleanup):
        self.child = Child(folder, folder, environ)
        cleanup.callback(self.child.close)
        self.client = cleanup.enter_context(TestClient(create_app(self)))

    def post(self, body, content_type, query=None):
        try:
            return self.child(rules.admit(body, content_type, query))
        except (ValueError, RuntimeError) as error:
            raise RequestFailed(str(error)) from error

    def answer(self, request):
        headers = {name: request.headers[name] for name in ("Content-Type", "Accept") if name in request.headers}
        reply = self.client.request(
            request.method, request.path, params=request.query, content=request.body, headers=headers
        )
        return Response(reply.content, reply.status_code, {"Content-Type": reply.headers["Content-Type"]})


class Command:
    """The endpoint's own command, really run, by a Python that has torch and numpy alone.

    There is no container, so `/repository`, the image's port and the address of all interfaces are replaced by this
    machine's. A command that listens elsewhere than its image says is never found healthy.
    """

    def __init__(self, folder, environ, cleanup, image, command, log):
        from .bare import bare_python

        if "0.0.0.0" not in command or str(image.get("port")) not in command:
            raise RuntimeError(f"Nothing answers on port {image.get('port')} of the container")
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        python = bare_python(folder.with_name("host"))
        swaps = {"python": str(python), "0.0.0.0": "127.0.0.1", str(image["port"]): str(port)}
        words = [swaps.get(word) or word.replace("/repository", str(folder)) for word in command]
        environ = environ | {"PATH": os.pathsep.join([environ["PATH"], os.path.dirname(sys.executable)])}  # For uv.
        self.process = subprocess.Popen(
            words, cwd=folder.parent, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.reader = threading.Thread(target=lambda: log.extend(map(str.rstrip, self.process.stdout)))
        self.reader.start()
        cleanup.callback(self._stop)
        limits = httpx2.Limits(max_connections=None)
        self.client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, limits=limits)
        cleanup.callback(self.client.close)
        self._wait_for(image.get("healthRoute", "/"))

    def answer(self, request):
        headers = {name: value for name, value in request.headers.items() if name.lower() not in HOP_HEADERS}
        sent = self.client.build_request(
            request.method, request.path, params=request.query, content=request.body, headers=headers
        )
        try:
            reply = self.client.send(sent, stream=True)
        except httpx2.TransportError:
            return Response({"error": "Bad Gateway"}, 502)
        headers = {name.title(): value for name, value in reply.headers.items() if name not in HOP_HEADERS}
        return Response(_relay(reply), reply.status_code, headers)

    def _wait_for(self, route):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if self.client.get(route, timeout=5).is_success:
                    return
            time.sleep(0.05)
        raise RuntimeError(f"Endpoint failed to start. Exit code: {self.process.poll()}")

    def _stop(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.reader.join()
        self.process.stdout.close()


def _relay(reply):
    try:
        yield from reply.iter_raw()
    finally:
        reply.close()


class Vllm:
    """vLLM cannot run here, so this has its documented routes and refusals, and no model.

    A reply is the start of the weights' hash, and then the last message.
    """

    def __init__(self, folder, arguments):
        parser = argparse.ArgumentParser()
        parser.add_argument("--served-model-name", nargs="+", default=["/repository"])
        parser.add_argument("--max-num-seqs", type=int)
        parser.add_argument("--max-model-len")
        parser.add_argument("--tensor-parallel-size", "-tp", type=int)
        parser.add_argument("--data-parallel-size", "-dp", type=int)
        parser.add_argument("--enforce-eager", action=argparse.BooleanOptionalAction)
        parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction)
        dashed = [word.replace("_", "-") if word.startswith("--") else word for word in arguments]
        options, unknown = parser.parse_known_args(dashed)
        if unknown:
            raise RuntimeError(f"vllm: error: unrecognized arguments: {' '.join(unknown)}")
        weights = sorted(folder.glob("model*.safetensors"))
        if not (folder / "config.json").is_file() or not weights:
            raise RuntimeError("Invalid repository ID or local directory specified: '/repository'")
        config = json.loads((folder / "config.json").read_text())
        context = options.max_model_len or config.get("max_position_embeddings", 0)
        if context != "auto" and int(context) > KV_CACHE_TOKENS:
            raise RuntimeError(
                f"To serve at least one request with the model's max seq len ({context}), more is needed"
            )
        self.names = options.served_model_name
        self.weights = hashlib.sha256(weights[0].read_bytes()).hexdigest()[:8]

    def answer(self, request):
        if (request.method, request.path) == ("GET", "/health"):
            return Response()
        if (request.method, request.path) == ("GET", "/v1/models"):
            return Response({"object": "list", "data": [{"id": name, "object": "model"} for name in self.names]})
        if (request.method, request.path) == ("POST", "/v1/chat/completions"):
            return self._chat(json.loads(request.body))
        return Response({"detail": "Not Found"}, 404)

    def _chat(self, body):
        if body.get("model", self.names[0]) not in self.names:
            return _error(404, "NotFoundError", f"The model `{body['model']}` does not exist.")
        if not body.get("messages"):
            return _error(400, "BadRequestError", "messages: Field required")
        message = {"role": "assistant", "content": f"{self.weights} {body['messages'][-1]['content']}"}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 0, "model": self.names[0]}
        return Response(head | {"choices": [choice], "usage": usage})


def _error(status, kind, message):
    return Response({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)

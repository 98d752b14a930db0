"""The threshold that `deploy` sets, against the requests that the real server leaves without a status."""

import importlib
import re
import select
import sys
from contextlib import ExitStack

import pytest

from support import write_files
from support.own_server import own_server
from support.serving import eventually

pytestmark = pytest.mark.slow

BATCH = 8
MANIFEST = f'repo = "acme/model"\n[deploy]\nserver = "handlerkit"\nvariables.MAX_CONCURRENT_REQUESTS = "{BATCH}"\n'
BASES = """\
import threading
from dataclasses import dataclass

import common.endpoint
from common import request
from common.fields import field

YES = True

@dataclass(kw_only=True)
class Request(request.Request):
    text: str = field(help="Any.", bare=True)

class Base(common.endpoint.Endpoint):
    request_type = Request

    def load(self, settings):
        self.go = threading.Event()

    def predict(self, item):
        self.go.wait(60)
        return {}

class Threaded(Base):
    concurrent = YES

class Batched(Base):
    def predict_batch(self, items):
        return [self.predict(item) for item in items]

class Streamed(Threaded):
    def stream(self, item):
        yield "a"
        self.go.wait(60)
"""


@pytest.fixture
def push(project):
    def run(definition, manifest=MANIFEST):
        handler = f"import scaling_bases as bases\nfrom scaling_bases import Batched, Threaded\n\n{definition}\n"
        files = {"handler.py": handler, "scaling_bases.py": BASES, "endpoint.toml": manifest, "server.lock": ""}
        write_files(project.folder, files)
        project.cloud.hub.seed("acme/model", {**files, "server.py": ""})

    return run


def threshold(project):
    result = project.deploy("--dry-run")
    assert result.code == 0, result.err
    return float(re.search(r"(\S+) pendingRequests a replica", result.out)[1])


@pytest.fixture
def load(project, monkeypatch):
    def run():
        monkeypatch.syspath_prepend(project.folder)
        monkeypatch.delitem(sys.modules, "handler", raising=False)
        module = importlib.import_module("handler")
        del sys.modules["handler"]
        return module.EndpointHandler()

    yield run
    sys.modules.pop("scaling_bases", None)


def requests_that_scale(handler, limit, *, stream):
    """How many at once it takes for more than `limit` to be pending."""
    with own_server(handler, max_concurrent_requests=BATCH) as server, ExitStack() as clients:
        clients.callback(handler.go.set)
        sent = []

        def answered():
            return len(select.select(sent, [], [], 0)[0])

        while len(sent) - answered() <= limit:
            sent.append(clients.enter_context(server.send_only({"inputs": "a", "stream": stream})))
            eventually(lambda: sum(server.service.load()) == len(sent))
            if stream:
                eventually(lambda: answered() == min(len(sent), BATCH))
        return len(sent)


@pytest.mark.parametrize(
    ("definition", "shares"),
    [
        ("class EndpointHandler(bases.Base):\n    # concurrent = True\n    pass", False),
        ("class EndpointHandler(Threaded): ...", True),
        ("class EndpointHandler(Threaded):\n    concurrent: bool = False", False),
        ("EndpointHandler = bases.Batched", True),
        ("from scaling_bases import Batched as EndpointHandler", True),
        ("class EndpointHandler(bases.Base):\n    def predict_batch(self, items): ...\n    gathers = False", False),
        ("class EndpointHandler(Batched):\n    def __call__(self, data): ...", False),
        ("class Helper:\n    concurrent = True\nclass EndpointHandler(bases.Base): ...", False),
        ("class EndpointHandler:\n    def predict_batch(self, items): ...", False),
        ("class EndpointHandler:\n    concurrent = True", True),
        ("class EndpointHandler(bases.Streamed):\n    def predict(self, item): ...", True),
    ],
)
def test_deploy_and_the_server_agree_on_who_shares_the_model(project, push, load, definition, shares):
    push(definition)
    assert threshold(project) == (BATCH / 2 if shares else 1.5)
    with own_server(load()) as server:
        queue = server.service.queue
        assert bool(queue.abilities.concurrent or queue._batch_key({"inputs": "a"})) == shares


@pytest.mark.parametrize("base", ["Threaded", "Batched"])
def test_whole_requests_add_a_replica_past_half_a_batch(project, push, load, base):
    push(f"class EndpointHandler({base}): ...")
    assert requests_that_scale(load(), threshold(project), stream=False) == BATCH / 2 + 1


def test_streams_add_a_replica_as_soon_as_two_wait(project, push, load):
    push("class EndpointHandler(bases.Streamed):\n    concurrent = True")
    assert requests_that_scale(load(), threshold(project), stream=True) == BATCH + 2


def test_the_manifests_threshold_wins(project, push):
    push("class EndpointHandler(bases.Streamed): ...", MANIFEST + "[hardware]\nscale_out_at = 6")
    assert threshold(project) == 6
    assert " 6 pendingRequests a replica" in project.deploy("--dry-run", "--server", "platform").out


@pytest.mark.parametrize(
    "definition",
    [
        "class EndpointHandler(make_base()): ...",
        "class EndpointHandler(EndpointHandler): ...",
        "from handler import EndpointHandler",
        "class EndpointHandler(bases.Base, Threaded): ...",
        "class EndpointHandler(:",
    ],
)
def test_a_class_that_cannot_be_read_gets_the_platforms_threshold(project, push, definition):
    push(definition)
    assert threshold(project) == 1.5

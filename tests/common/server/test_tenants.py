"""What one caller of a generating handler can cause, or learn, of another."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import openai
import pytest

from common import env
from common.endpoint import Endpoint
from common.engines.eager.engine import TorchEngine
from common.engines.ort.decoder import DecoderEngine
from common.engines.prefixes import Prefixes
from common.errors import Busy, Refusal
from common.fields import field
from common.generate import Job
from common.request import GenerationRequest
from support.engines import decoder, random_ids, scheduler_of
from support.own_server import own_server
from support.serving import eventually

MODEL = decoder(eos_token_id=None)
MODEL.generation_config.suppress_tokens = [1]
HI = [{"role": "user", "content": "Hi"}]


@dataclass(kw_only=True)
class Request(GenerationRequest):
    messages: list = field([], "Not read: every prompt is the same.")
    max_new_tokens: int = 2


class Writer(Endpoint[env.ModelSettings, Request]):
    concurrent = True
    stop = None

    def load(self, settings):
        self.scheduler = scheduler_of(TorchEngine(MODEL, None, 4096), MODEL, max_batch_tokens=1)

    def predict(self, request):
        self.latest = request
        (completion,) = self.scheduler.generate([Job(request, random_ids(200), stop=self.stop)])
        return {"generated_text": str(completion.ids), **completion.report()}

    def stream(self, request):
        reply = self.predict(request)
        yield from "." * reply["usage"]["completion_tokens"]
        return reply

    def chat_models(self):
        return {}


@pytest.fixture
def writer(tmp_path, monkeypatch):
    def start(manifest=""):
        (tmp_path / "endpoint.toml").write_text(manifest)
        monkeypatch.setattr("common.hosting.home.find_folder", lambda *_: tmp_path)
        return Writer()

    return start


@pytest.fixture
def hits(monkeypatch):
    """For each prompt that is read, whether any of it came from the cache."""
    seen, find = [], Prefixes.find

    def watched(self, prompt):
        blocks = find(self, prompt)
        seen.append(bool(blocks))
        return blocks

    monkeypatch.setattr(Prefixes, "find", watched)
    return seen


PRIVATE, PUBLIC, ANY_ACCOUNT = (f'[deploy]\naccess = "{each}"' for each in ("private", "public", "authenticated"))
ANN, BOB = {"user": "ann"}, {"user": "bob"}


@pytest.mark.parametrize(
    ("manifest", "first", "second", "shared"),
    [
        (PRIVATE, ("k", {}), ("k", {}), True),
        ("", ("k", {}), ("k", {}), True),
        (PRIVATE, ("k", {}), ("other", {}), False),
        (PRIVATE, ("k", ANN), ("k", BOB), False),
        (PRIVATE, ("k", ANN), ("k", {}), False),
        (PUBLIC, ("k", {}), ("k", {}), False),
        (PUBLIC, ("k", {"user": ""}), ("k", {"user": ""}), False),
        (ANY_ACCOUNT, ("k", {}), ("k", {}), False),
        ('[stages.demo.deploy]\naccess = "public"', ("k", {}), ("k", {}), False),
        (PUBLIC, ("k", ANN), ("k", ANN), True),
        (ANY_ACCOUNT, ("k", ANN), ("k", ANN), True),
        (ANY_ACCOUNT, ("k", ANN), ("other", ANN), False),
        (PUBLIC, ("k", {"prompt_cache_key": "a"}), ("k", {"prompt_cache_key": "a"}), True),
        (PUBLIC, ("k", {"cache_salt": "a"}), ("k", {"cache_salt": "a"}), True),
        (PUBLIC, ("k", {"cache_salt": "ann"}), ("k", ANN), False),
        (PUBLIC, ("k", ANN | {"cache_salt": "a"}), ("k", ANN | {"cache_salt": "b"}), False),
    ],
)
def test_who_shares_the_prefix_cache(writer, hits, manifest, first, second, shared):
    with own_server(writer(manifest)) as server:
        for key, fields in (first, second):
            client = server.openai.with_options(api_key=key)
            reply = client.chat.completions.create(model="default", messages=HI, extra_body=fields)
            assert reply.warnings == []
    assert hits == [False, shared]


@pytest.mark.parametrize(
    ("manifest", "fields", "shared"),
    [(PRIVATE, {}, True), (PUBLIC, {}, False), (PUBLIC, ANN, True), (ANY_ACCOUNT, ANN, False)],
)
def test_who_shares_it_where_the_server_passes_on_no_credential(writer, hits, manifest, fields, shared):
    handler = writer(manifest)
    handler({"inputs": fields})
    handler({"inputs": {}, "parameters": fields})
    assert hits == [False, shared]


def test_onnx_runtime_keeps_callers_apart_too(writer, hits, tmp_path, monkeypatch):
    monkeypatch.setenv("HANDLER_CACHE", str(tmp_path))
    handler = writer(PUBLIC)
    handler.scheduler = scheduler_of(DecoderEngine(decoder(), "exact", 4096), MODEL)
    for fields in ({}, {}, ANN, BOB, ANN):
        handler({"inputs": fields})
    assert hits == [False, False, False, False, True]


def behind_a_long_job(handler, ask):
    """Runs `ask` while another job holds the model, until the time limit has passed."""
    held, released = threading.Event(), threading.Event()

    def hold(_):
        held.set()
        return released.wait(60)

    handler.scheduler.submit(Job(GenerationRequest(), [5], stop=hold))
    held.wait(60)
    handler.latest = None
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(ask)
        eventually(lambda: handler.latest and handler.latest.deadline < time.monotonic())
        released.set()
        return asked.result()


@pytest.fixture
def hurried(writer, monkeypatch):
    monkeypatch.setenv("REQUEST_TIME_LIMIT", "0.5")
    return writer()


@pytest.mark.parametrize("stream", [False, True])
def test_a_job_that_waited_out_the_time_limit_gets_503(hurried, stream):
    with own_server(hurried) as server, pytest.raises(openai.InternalServerError) as raised:
        create = server.openai.chat.completions.create
        behind_a_long_job(hurried, lambda: create(model="default", messages=HI, stream=stream))
    assert (raised.value.status_code, raised.value.code) == (503, "busy")
    assert "retry-after" in raised.value.response.headers


def test_on_the_platform_its_message_says_so_from_the_first_word(hurried):
    with pytest.raises(Refusal, match=f"^{Busy.OPENING}"):
        behind_a_long_job(hurried, lambda: hurried({"inputs": [{}]}))


def test_a_prompt_that_alone_outlasts_the_limit_is_refused_and_a_begun_reply_is_kept(writer):
    handler = writer()

    def expire(*_):
        handler.latest.deadline = 0

    with MODEL.model.layers[0].register_forward_hook(expire), pytest.raises(Refusal) as raised:
        handler({"inputs": {}})
    handler.stop = expire
    reply = handler({"inputs": {}})
    assert raised.value.kind == "time-limit"
    assert (reply["finish_reason"], reply["usage"]["completion_tokens"]) == ("time_limit", 1)

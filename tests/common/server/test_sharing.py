"""Requests that arrive together: gathered, concurrent or in turn, and never to each other's harm."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from common import request
from common.endpoint import Endpoint, Refusal
from common.env import Settings
from common.fields import field
from support.own_server import own_server
from support.serving import eventually


@dataclass(kw_only=True)
class Request(request.Request):
    text: str = field(help="The text.", bare=True)
    times: int = field(1, "How often.")


class Batcher(Endpoint[Settings, Request]):
    """A batch with an item called "hold" waits for a turn. It reads `times` from the first item alone."""

    def load(self, settings):
        self.turns, self.batches, self.threads, self.latest = threading.Semaphore(0), [], set(), []

    def prepare(self, item):
        self.threads.add(threading.get_ident())
        if item.text == "refuse":
            raise Refusal("Not that.")
        return item

    def predict_batch(self, items):
        texts = [item.text for item in items]
        self.threads.add(threading.get_ident())
        self.batches.append(texts)
        self.latest = items
        if "hold" in texts:
            self.turns.acquire(timeout=60)
        if "crash" in texts:
            raise KeyError("crash")
        return [{"text": text * items[0].times, "extra": b"" if text == "unsendable" else 0} for text in texts]


def together(handler, bodies, **settings):
    """The responses to bodies that queue, in order, behind a request that is running."""
    with own_server(handler, **settings) as server, ThreadPoolExecutor(len(bodies) + 1) as pool:
        sent = []
        for body in [{"inputs": "hold"}, *bodies]:
            sent.append(pool.submit(server.client.post, "/", json=body))
            server.await_load(waiting=len(sent) - 1, running=1)
        handler.turns.release()
        return [each.result() for each in sent[1:]]


def bodies_of(*inputs):
    return [{"inputs": each} for each in inputs]


def test_waiting_requests_share_a_batch_on_one_thread_and_get_their_own_replies():
    handler = Batcher()
    responses = together(handler, bodies_of("a", ["b"], {"text": "c", "colour": 1}, "d"), max_concurrent_requests=3)
    assert handler.batches == [["hold"], ["a", "b", "c"], ["d"]] and len(handler.threads) == 1
    a, (b,), c, d = (each.json() for each in responses)
    assert [(each["text"], len(each["warnings"])) for each in (a, b, c, d)] == [("a", 0), ("b", 0), ("c", 1), ("d", 0)]


MIXED = [{"inputs": "a"}, {"inputs": "b", "parameters": {"times": 2}}, {"inputs": ["c", "d"]}, {"inputs": "e"}]


@pytest.mark.parametrize(
    ("gathers", "batches"),
    [(None, ["ae", "b", "cd"]), (True, ["abcd", "e"]), (False, ["a", "b", "cd", "e"])],
)
def test_gathers_says_which_requests_may_share(gathers, batches, monkeypatch):
    monkeypatch.setenv("MAX_BATCH_ITEMS", "4")
    monkeypatch.setattr(Batcher, "gathers", gathers)
    handler = Batcher()
    together(handler, MIXED)
    assert ["".join(batch) for batch in handler.batches[1:]] == batches


def test_a_bad_request_fails_alone():
    bodies = bodies_of("a", "refuse", {"text": []}, "crash", "b")
    responses = together(Batcher(), bodies)
    assert [each.status_code for each in responses] == [200, 400, 400, 500, 200]
    assert [responses[index].json()["text"] for index in (0, 4)] == ["a", "b"]
    assert [each.status_code for each in together(Batcher(), bodies_of("unsendable", "a"))] == [500, 200]


def test_an_overridden_call_sees_every_request():
    class Wrapped(Batcher):
        def __call__(self, data):
            return {"wrapped": super().__call__(data)["text"]}

    assert [each.json() for each in together(Wrapped(), bodies_of("a", "b"))] == [{"wrapped": "a"}, {"wrapped": "b"}]


def test_a_shared_batch_is_cut_short_only_when_all_its_clients_have_left():
    handler = Batcher()
    with own_server(handler) as server, server.send_only({"inputs": "hold"}):
        server.await_load(waiting=0, running=1)
        one, two, gone = (server.send_only({"inputs": text}) for text in ("hold", "hold", "gone"))
        server.await_load(waiting=3, running=1)
        gone.close()
        server.await_load(waiting=2, running=1)
        handler.turns.release()
        eventually(lambda: len(handler.latest) == 2)
        one.close()
        server.client.get("/health")  # By its reply, the server has seen the client leave.
        assert all(item.deadline > 0 for item in handler.latest)
        two.close()
        eventually(lambda: all(item.deadline == -math.inf for item in handler.latest))
        handler.turns.release()
        server.await_load(waiting=0, running=0)
        assert handler.batches == [["hold"], ["hold", "hold"]]
        eventually(lambda: server.metrics()["handlerkit_requests_total", "abandoned"] == 3)


class Parallel(Endpoint[Settings, Request]):
    concurrent = True

    def load(self, settings):
        self.go, self.inside = threading.Event(), {}

    def predict(self, item):
        self.inside[item.text] = item
        self.go.wait(60)
        return {"text": item.text, "cut": item.deadline < 0}


def test_a_concurrent_handler_takes_many_at_once_and_one_client_leaves_alone():
    handler = Parallel()
    with own_server(handler, max_concurrent_requests=3) as server, ThreadPoolExecutor(4) as pool:
        with server.send_only({"inputs": ["leaver", "never begun"]}):
            server.await_load(waiting=0, running=1)
            sent = [pool.submit(server.post, text) for text in "abc"]
            server.await_load(waiting=1, running=3)
            eventually(lambda: len(handler.inside) == 3)
        eventually(lambda: handler.inside["leaver"].deadline == -math.inf)
        handler.go.set()
        assert [each.result().json() for each in sent] == [{"text": t, "cut": False, "warnings": []} for t in "abc"]
        server.await_load(waiting=0, running=0)
    assert "never begun" not in handler.inside


def test_a_hand_written_handlers_bug_logs_nothing_of_the_request(caplog):
    class Lookup:
        def __call__(self, data):
            return {}[data["inputs"]]

    text = "a private matter"
    with own_server(Lookup()) as server:
        assert server.post(text).status_code == 500
    assert "KeyError" in caplog.text and text not in caplog.text

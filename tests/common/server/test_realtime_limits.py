"""Who may hold a live call, how many may, and what one that goes wrong costs the others."""

import argparse
import contextlib
import gc
import logging
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.routing import WebSocketRoute
from starlette.testclient import TestClient, WebSocketDenialResponse
from websockets.exceptions import InvalidStatus
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect

from common.server.access import guard_hosts
from common.server.realtime import route, wire
from common.server.realtime.call import LiveCall
from support.calls import calling, sound_of, words_of
from support.live_handlers import EndpointHandler
from support.own_server import own_server
from support.serving import eventually


def socket_url(server):
    return f"{server.url.replace('http', 'ws', 1)}/v1/realtime"


def echoes(caller, pcm=b"ab"):
    caller.speak(pcm)
    caller.write("end")
    return sound_of(caller.until("response.done")) == pcm


def await_count(server, outcome, count=1):
    eventually(lambda: server.metrics().get(("handlerkit_calls_total", outcome)) == count)


def test_the_key_is_checked_before_the_handshake_and_never_logged(caplog):
    caplog.set_level(logging.INFO, "handlerkit")
    with own_server(EndpointHandler(), api_key="s3/cret=") as server:
        browser = ["realtime", "openai-insecure-api-key.s3%2Fcret%3D"]
        for wrong in (None, ["realtime", "openai-insecure-api-key.s3"]):
            with pytest.raises(InvalidStatus) as refused, connect(socket_url(server), subprotocols=wrong):
                pass
            assert refused.value.response.status_code == 401 and b"subprotocols" in refused.value.response.body
        assert server.service.handler.heard == []
        with connect(socket_url(server), subprotocols=browser) as socket:
            assert socket.subprotocol == "realtime" and "session.created" in socket.recv()
        with calling(server.url, key="s3/cret=", headers={"X-Request-Id": "call-7"}) as caller:
            assert echoes(caller) and caller.socket.response.headers["X-Request-Id"] == "call-7"
        eventually(lambda: "[call-7] 127.0.0.1 GET /v1/realtime 101 completed" in caplog.text)
    assert "GET /v1/realtime 401 -" in caplog.text and "cret" not in caplog.text


@pytest.mark.parametrize(
    ("address", "allowed", "keyed", "headers", "admitted"),
    [
        ("127.0.0.1", [], False, {"Host": "localhost:1", "Origin": "http://localhost:1"}, True),
        ("127.0.0.1", [], True, {"Host": "localhost:1", "Origin": "http://page.test"}, False),
        ("127.0.0.1", [], False, {"Host": "page.test", "Origin": "http://page.test"}, False),
        ("0.0.0.0", [], False, {"Host": "box.test"}, True),
        ("0.0.0.0", [], False, {"Host": "box.test", "Origin": "https://box.test"}, True),
        ("0.0.0.0", [], False, {"Host": "box.test", "Origin": "https://page.test"}, False),
        ("0.0.0.0", [], True, {"Host": "box.test", "Origin": "https://page.test"}, True),
        ("0.0.0.0", ["box.test", "page.test"], False, {"Host": "box.test", "Origin": "https://page.test"}, True),
    ],
)
def test_another_sites_page_cannot_call(address, allowed, keyed, headers, admitted):
    listener = SimpleNamespace(getsockname=lambda: (address, 1))
    app = Starlette(routes=[WebSocketRoute("/", wire.accept)])
    client = TestClient(guard_hosts(app, listener, argparse.Namespace(host=address, allow_host=allowed), keyed=keyed))
    try:
        with client.websocket_connect("/", headers={name.lower(): value for name, value in headers.items()}):
            status = 101
    except WebSocketDenialResponse as denial:
        status = denial.status_code
    assert status == (101 if admitted else 403)


@pytest.mark.parametrize(("setting", "its_own", "named"), [(1, 5, "MAX_CALLS"), (5, 1, "max_calls")])
def test_one_call_too_many_is_refused_and_a_redial_is_not(setting, its_own, named):
    handler = EndpointHandler()
    handler.max_calls = its_own
    with own_server(handler, max_calls=setting) as server:
        with calling(server.url) as first:
            assert echoes(first)
            with calling(server.url) as second:
                assert named in second.error().message and second.close_code() == 1013
            assert server.metrics()["handlerkit_calls_open",] == 1 and echoes(first)
        for _ in range(3):
            with calling(server.url) as again:
                assert echoes(again)
        await_count(server, "completed", 4)
        await_count(server, "busy")
        eventually(lambda: server.metrics()["handlerkit_calls_open",] == 0)


@pytest.mark.parametrize(("setting", "outcome"), [("max_call_seconds", "expired"), ("max_idle_seconds", "idle")])
def test_a_call_ends_at_its_limit_after_the_handlers_last_words(setting, outcome):
    with own_server(EndpointHandler(), **{setting: 0.2}) as server, calling(server.url) as caller:
        assert caller.close_code() == 1000
        assert words_of(caller.events) == "Goodbye." and setting.upper() in caller.events[-1].error.message
        await_count(server, outcome)


def test_a_large_message_is_refused_and_a_huge_one_ends_its_call():
    with own_server(EndpointHandler(), max_message_mb=0.001) as server, calling(server.url) as caller:
        caller.speak(bytes(1000))
        assert "MAX_MESSAGE_MB" in caller.error().message and echoes(caller)
        caller.speak(bytes(2000))
        assert caller.close_code() == 1009


def test_a_sender_faster_than_the_handler_waits_and_loses_nothing():
    handler = EndpointHandler()
    pieces = [bytes([index]) * 4800 for index in range(200)]
    with own_server(handler, max_waiting_seconds=1) as server, calling(server.url) as caller:
        caller.write("hang")
        sending = threading.Thread(target=lambda: [*map(caller.speak, pieces), caller.write("end")])
        sending.start()
        eventually(lambda: any(call.waiting_seconds > 0.85 for call in list(server.service.queue.calls)))
        handler.go.release()
        assert sound_of(caller.until("response.done")) == b"".join(pieces)
        sending.join()
    assert 0.7 < handler.most_waiting < 1.15


def test_a_client_that_never_reads_holds_up_nobody_and_is_cut_off():
    handler = EndpointHandler()
    with own_server(handler, max_idle_seconds=2, max_waiting_seconds=1) as server, calling(server.url) as deaf:
        deaf.write("flood")
        eventually(lambda: any(not call.outbox.has_room() for call in list(server.service.queue.calls)))
        assert server.post("Hello").json()["generated_text"] == "Hello"
        eventually(lambda: handler.closed == 1 and not server.service.open_sockets)
        assert deaf.close_code() is None


def test_pongs_do_not_pile_up_for_a_client_that_never_reads():
    pings = Frame(Opcode.PING, bytes(125)).serialize(mask=True) * 1000
    with own_server(EndpointHandler(), max_message_mb=0.01) as server, calling(server.url) as deaf:
        deaf.write("flood")
        eventually(lambda: any(not call.outbox.has_room() for call in list(server.service.queue.calls)))
        with contextlib.suppress(OSError):
            for _ in range(10):
                deaf.socket.socket.sendall(pings)
        eventually(lambda: not server.service.open_sockets)


def test_a_client_that_vanishes_closes_the_handlers_generator():
    handler = EndpointHandler()
    with own_server(handler) as server, calling(server.url) as caller:
        caller.write("hum")
        caller.until("response.output_audio_transcript.delta")
        caller.socket.close_socket()
        eventually(lambda: handler.closed == 1 and not server.service.queue.calls)


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_hung_handler_fails_health_and_its_call(monkeypatch, concurrent):
    monkeypatch.setattr(EndpointHandler, "concurrent", concurrent)
    handler = EndpointHandler()
    with own_server(handler) as server, calling(server.url) as caller:
        caller.write("hang")
        eventually(lambda: len(handler.heard) == 2)
        server.service.queue.stuck_after, patience = 0, server.service.queue.stuck_after
        assert caller.error().code == "stuck" and caller.close_code() == 1011
        assert [server.client.get(path).status_code for path in ("/health", "/live")] == [503, 503]
        server.service.queue.stuck_after = patience
        handler.go.release()
        eventually(lambda: not server.service.queue.calls)


def test_a_call_that_waits_for_its_client_is_not_stuck():
    with own_server(EndpointHandler()) as server, calling(server.url) as caller:
        assert echoes(caller)
        server.service.queue.stuck_after = 0.5
        eventually(lambda: all(call.started is None for call in list(server.service.queue.calls)))
        assert server.client.get("/health").status_code == 200


def test_calls_and_requests_take_turns_in_a_handler_that_is_not_concurrent():
    def talk(index):
        with calling(server.url) as caller:
            return all(echoes(caller, bytes([index, turn]) * 100) for turn in range(20))

    handler = EndpointHandler()
    with own_server(handler) as server, ThreadPoolExecutor(4) as pool:
        calls = pool.map(talk, range(3))
        assert [server.post(f"{index}").json()["generated_text"] for index in range(30)] == [*map(str, range(30))]
        assert all(calls)
    assert handler.most_inside == 1


def test_a_stop_does_not_wait_for_ever_for_a_handlers_last_words(monkeypatch):
    monkeypatch.setattr(route, "WRAP_UP_SECONDS", 0.1)
    handler = EndpointHandler()
    with own_server(handler) as server, calling(server.url) as caller:
        caller.write("hang")
        eventually(lambda: len(handler.heard) == 2)
        server.service.stopping = True
        assert caller.error().code == "stopping" and caller.close_code() == 1001
        handler.go.release()


@pytest.mark.slow
def test_a_long_call_takes_no_more_memory_than_a_short_one_and_an_ended_one_none():
    def held_after(turns):
        for _ in range(turns):
            caller.write("overlap")
            assert echoes(caller, bytes(4800))
            caller.events.clear()
            handler.heard.clear()
        sys._clear_type_cache()  # Each `match` leaves a string there, up to a bound.
        gc.collect()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/common/server/*")])
        return sum(trace.size for trace in ours.traces)

    handler = EndpointHandler()
    with own_server(handler) as server:
        with calling(server.url) as caller:
            assert echoes(caller)
            tracemalloc.start()
            try:
                short, long = held_after(5), held_after(50)
            finally:
                tracemalloc.stop()
        eventually(lambda: not server.service.open_sockets and not server.service.queue.calls)
    assert long - short < 3000
    eventually(lambda: not any(type(each) is LiveCall and each._queue.handler is handler for each in gc.get_objects()))


def test_a_server_that_cannot_take_a_call_says_why():
    def told(handler):
        with own_server(handler) as server, calling(server.url) as caller:
            return caller.error().message

    assert "loading" in told(None)
    assert "with the method `live`" in told(lambda body: body)

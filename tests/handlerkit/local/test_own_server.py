"""`serve` under the bundle's own server: the process, its signals, --reload and the playground's routes."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from handlerkit.cli import main
from support import write_files
from support.own_server import read_events
from support.serving import PLAIN, eventually, serving

pytestmark = pytest.mark.slow

SPELLER = """
import os, signal, time
from dataclasses import dataclass
from common import request
from common.endpoint import Endpoint
from common.fields import field

@dataclass(kw_only=True)
class Request(request.Request):
    text: str = field(help="The text.", bare=True)

class EndpointHandler(Endpoint):
    request_type = Request

    def load(self, settings):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # As transformers does, which only the main thread may.

    def predict(self, item):
        if item.text == "bug":
            return {}["lost"]
        while item.text.startswith("/") and not os.path.exists(item.text):
            time.sleep(0.01)
        return {"generated_text": "v1"}

    def stream(self, item):
        yield from item.text
"""
FILES = {"handler.py": SPELLER, "endpoint.toml": '[deploy]\nserver = "handlerkit"\n'}
DEBUG = {"X-Handlerkit-Debug": "1"}


def client_of(server):
    return httpx2.Client(base_url=server.url, timeout=60, headers={"Connection": "close"})


def outcome(send):
    """The response's JSON, or nothing if the process was replaced under it."""
    try:
        return send().json()
    except httpx2.TransportError:
        return {}


@pytest.mark.parametrize(
    ("options", "name", "status"), [([], "handlerkit", 500), (["--server", "platform"], "platform", 400)]
)
def test_the_manifest_or_the_flag_picks_the_server_and_both_place_a_bug(tmp_path, options, name, status):
    with serving(tmp_path, *options, "--allow-host", "dev.test", files=FILES) as server, client_of(server) as client:
        assert client.get("/playground/handler.json").json()["server"] == name
        assert "text" in client.get("/openapi.json").json()["components"]["schemas"]["Fields"]["properties"]
        streamed = client.post("/", json={"inputs": "ab", "stream": True})
        assert len(list(read_events(streamed.iter_lines()))) == {"handlerkit": 3, "platform": 0}[name]

        failed = client.post("/", json={"inputs": "bug"}, headers=DEBUG)
        crash = failed.json()["crash"]
        assert (failed.status_code, crash["type"], crash["file"]) == (status, "KeyError", str(tmp_path / "handler.py"))
        assert "lost" in (tmp_path / "handler.py").read_text().splitlines()[crash["line"] - 1]
        assert "crash" not in client.post("/", json={"inputs": "bug"}).json()

        for path in ("/health", "/playground"):
            statuses = [client.get(path, headers={"Host": host}).status_code for host in ("dev.test", "other.test")]
            assert statuses == [200, 403]


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP, and /proc")
def test_the_threads_that_torch_started_while_loading_do_not_stay_to_slow_requests(tmp_path):
    handler = """
        import os, torch

        def threads():
            return set(os.listdir("/proc/self/task"))

        class EndpointHandler:
            def __init__(self, path):
                torch.set_num_threads(3)
                before = threads()
                torch.ones(10**6).sum()
                self.helpers = threads() - before

            def __call__(self, data):
                return [len(self.helpers), len(self.helpers & threads())]
    """
    with serving(tmp_path, files=FILES | {"handler.py": handler}) as server, client_of(server) as client:
        eventually(lambda: client.post("/", json={"inputs": "a"}).json() == [2, 0])


def test_sigterm_answers_what_runs_and_what_waits(tmp_path):
    gate = tmp_path / "gate"
    with serving(tmp_path / "h", files=FILES) as server, client_of(server) as client, ThreadPoolExecutor() as pool:
        sent = [pool.submit(client.post, "/", json={"inputs": str(gate)}) for _ in range(2)]
        eventually(lambda: "inf_queue_size 1.0" in client.get("/metrics").text)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: not outcome(lambda: client.get("/info")))
        gate.touch()
        assert [each.result().status_code for each in sent] == [200, 200]
        assert server.process.wait(60) == 0


def test_a_second_signal_does_not_wait(tmp_path):
    with serving(tmp_path, files=FILES) as server, client_of(server) as client, ThreadPoolExecutor() as pool:
        sent = pool.submit(outcome, lambda: client.post("/", json={"inputs": str(tmp_path / "never")}))
        eventually(lambda: "inf_batch_current_size 1.0" in client.get("/metrics").text)
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "second signal" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(60), sent.result()) == (0, {})


def test_reload_follows_edits_through_a_broken_one(tmp_path):
    with serving(tmp_path, "--reload", files=FILES) as server, client_of(server) as client:

        def status():
            return outcome(lambda: client.get("/playground/status.json"))

        assert status() == {"version": 1, "loading": False, "error": None}
        write_files(tmp_path, {"handler.py": SPELLER.replace("signal.signal(", "misspelt(")})
        error = eventually(lambda: status().get("error"))
        assert f"NameError at {tmp_path / 'handler.py'}:" in error
        refused = client.post("/", json={"inputs": "a"})
        assert (refused.status_code, refused.json()["error"]) == (503, error)

        write_files(tmp_path, {"handler.py": SPELLER.replace("v1", "v2")})
        eventually(lambda: status() == {"version": 3, "loading": False, "error": None})
        assert client.post("/", json={"inputs": "a"}).json()["generated_text"] == "v2"


def test_a_hand_written_handler_is_served_and_started_again_when_it_dies(tmp_path):
    with serving(tmp_path, "--server", "handlerkit", files=PLAIN) as server, client_of(server) as client:
        assert outcome(lambda: client.post("/", json={"inputs": "die"})) == {}
        reply = eventually(lambda: client.post("/", json={"inputs": 1}).json().get("got"))
        assert reply == {"inputs": 1}


def test_a_failed_load_ends_the_command(tmp_path, capfd):
    write_files(tmp_path, {"handler.py": "import no_such_module"})
    assert main(["serve", str(tmp_path), "--server", "handlerkit", "--port", "0"]) == 1
    assert f"ModuleNotFoundError at {tmp_path / 'handler.py'}:1" in capfd.readouterr().err


def test_vllm_is_not_run_here(tmp_path, capfd):
    write_files(tmp_path, PLAIN)
    assert main(["serve", str(tmp_path), "--server", "vllm"]) == 2
    assert "--server handlerkit" in capfd.readouterr().err

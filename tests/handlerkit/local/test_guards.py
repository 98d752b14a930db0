"""What `serve` refuses, and how it behaves when clients leave, handlers hang and terminals close."""

import http.client
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import httpx2
import pytest

from handlerkit.cli import main
from support import write_files
from support.serving import PLAIN, eventually, hear_signals, serving

pytestmark = pytest.mark.slow

WORKER = {
    "runtime.lock": "# format: 1\n",
    "handler.py": """
        import os, pathlib, time
        from dataclasses import dataclass
        from common import request
        from common.endpoint import Endpoint
        from common.fields import field

        @dataclass(kw_only=True)
        class Request(request.Request):
            task: str = field(help="What to do.", bare=True)

        class EndpointHandler(Endpoint):
            request_type = Request

            def load(self, settings):
                self.done = []
                if pathlib.Path(os.environ["BROKEN"]).exists():
                    raise OSError("the weights are gone")

            def predict(self, request):
                self.done.append(request.task)
                print("began", request.task)
                if request.task == "die":
                    os._exit(3)
                if request.task == "hang":
                    time.sleep(600)
                while request.task == "generate" and time.monotonic() < request.deadline:
                    time.sleep(0.01)
                return {"done": self.done}
    """,
}
RUNTIMES = pytest.mark.parametrize("runtime", ["host", "private"])


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    options = ["--allow-host", "Dev.Example:8443", "--max-body-mb", "1"]
    with serving(tmp_path_factory.mktemp("guarded"), *options, files=PLAIN) as server:
        yield server


def working(tmp_path, runtime, **variables):
    variables |= {"HANDLER_RUNTIME": runtime, "HANDLER_CACHE": str(tmp_path / "cache")}
    return serving(tmp_path / "h", files=WORKER, env=os.environ | variables | {"BROKEN": str(tmp_path / "broken")})


def ask(server, inputs="hi", **options):
    return httpx2.post(server.url, json={"inputs": inputs}, timeout=60, **options)


def health(server):
    return httpx2.get(f"{server.url}/health", timeout=60)


def connect(server):
    return closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60))


def send(connection, inputs):
    connection.request("POST", "/", json.dumps({"inputs": inputs}), {"Content-Type": "application/json"})


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000"}, 200),
        ({"Host": "[::1]:9000", "Origin": "http://[::1]:9000"}, 200),
        ({"Host": "dev.example"}, 200),
        ({"Origin": "https://dev.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_its_own_and_the_allowed_hosts_and_origins_are_answered(guarded, headers, status):
    assert ask(guarded, headers=headers).status_code == status
    assert httpx2.get(f"{guarded.url}/playground/handler.json", headers=headers).status_code == status


@pytest.mark.parametrize("option", ["--allow-host=*", "--allow-host=", "--max-body-mb=0", "--max-body-mb=nan"])
def test_a_bad_option_is_a_usage_error(option):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "teapot", option])


@pytest.mark.parametrize(("size", "status"), [(1_000_000, 200), (1_000_001, 413)])
@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit(guarded, size, status, chunked):
    body = iter([bytes(size - 10), bytes(10)]) if chunked else bytes(size)
    assert httpx2.post(guarded.url, content=body, headers={"Content-Type": "audio/wav"}).status_code == status


@pytest.mark.parametrize(
    ("header", "start"),
    [(("Content-Length", "2000000"), b""), (("Transfer-Encoding", "chunked"), b"200000\r\n" + bytes(1_100_000))],
    ids=["declared", "chunked"],
)
def test_a_large_body_is_refused_before_it_has_arrived(guarded, header, start):
    with connect(guarded) as connection:
        connection.putrequest("POST", "/")
        connection.putheader(*header)
        connection.endheaders(start)
        response = connection.getresponse()
        assert response.status == 413 and b"--max-body-mb" in response.read()


def test_the_default_limit_admits_the_largest_media_item_as_wrapped_base64():
    from common.media import MAX_BYTES
    from common.server.options import MAX_BODY_BYTES

    assert MAX_BYTES * 4 / 3 * (64 + len(r"\r\n")) / 64 < MAX_BODY_BYTES


@RUNTIMES
def test_work_stops_when_its_client_leaves_and_the_model_stays_loaded(tmp_path, runtime):
    with working(tmp_path, runtime) as server:
        with connect(server) as running:
            send(running, ["generate", "the rest of its batch"])
            eventually(lambda: "began generate" in server.log)
            with connect(server) as queued:
                send(queued, "queued")
                eventually(lambda: "inf_queue_size 1" in httpx2.get(f"{server.url}/metrics").text)
            eventually(lambda: "inf_queue_size 0" in httpx2.get(f"{server.url}/metrics").text, 20)
            assert health(server).text == "Ok"

        assert ask(server).json()["done"] == ["generate", "hi"]
        assert "Traceback" not in server.log


def test_health_reports_a_stuck_handler_which_restarts_once_its_client_leaves(tmp_path):
    with working(tmp_path, "host", REQUEST_TIME_LIMIT="0.1") as server:
        with connect(server) as connection:
            send(connection, "hang")
            eventually(lambda: health(server).status_code == 503, 20)
        eventually(lambda: health(server).status_code == 200)
        assert ask(server).json()["done"] == ["hi"]


@RUNTIMES
def test_health_reports_a_handler_that_cannot_restart_until_it_can(tmp_path, runtime):
    with working(tmp_path, runtime) as server:
        (tmp_path / "broken").touch()
        assert ask(server, "die").status_code == 400
        assert health(server).status_code == 503
        eventually(lambda: "the weights are gone" in health(server).text)
        (tmp_path / "broken").unlink()
        eventually(lambda: health(server).text == "Ok")
        assert ask(server).status_code == 200


@pytest.mark.parametrize("server_name", ["platform", "handlerkit"])
def test_requests_wait_during_a_reload_and_get_its_outcome(tmp_path, server_name):
    gate, source = tmp_path / "gate", tmp_path / "h/handler.py"
    waits = f"import os, time\nprint('at the gate')\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
    edits = [
        ("raise OSError('no weights')", 503, "no weights"),
        ("EndpointHandler = lambda path: lambda data: 'the new code'", 200, "the new code"),
    ]
    options = ["--reload", "--server", server_name]
    with serving(source.parent, *options, files={"handler.py": "def broken(:"}) as server, ThreadPoolExecutor() as pool:
        assert health(server).status_code == 503
        for count, (code, status, text) in enumerate(edits, 1):
            gate.unlink(missing_ok=True)
            source.write_text(waits + code)
            eventually(lambda count=count: server.log.count("at the gate\n") == count)
            sent = pool.submit(ask, server)
            assert httpx2.get(f"{server.url}/playground/status.json").json()["loading"]
            assert health(server).status_code == 503
            assert not wait([sent], timeout=0.3).done
            gate.touch()
            assert sent.result().status_code == health(server).status_code == status
            assert text in sent.result().text


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("command", [["run"], ["serve", "--port=0"]], ids=["run", "serve"])
def test_a_signal_during_the_load_leaves_nothing_behind(tmp_path, command, stop):
    files = {"handler.py": "import time; print('loading'); time.sleep(600)", "examples/1.json": '{"inputs": 1}'}
    folder, temporary = write_files(tmp_path / "h", files), tmp_path / "tmp"
    temporary.mkdir()
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "handlerkit", *command, folder],
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        preexec_fn=hear_signals,
    ) as process:
        assert process.stderr.readline() == b"loading\n"
        process.send_signal(stop)
        process.wait(30)
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("server_name", ["platform", "handlerkit"])
def test_the_key_guards_all_but_health_and_the_bare_page(tmp_path, server_name):
    files = PLAIN | {"endpoint.toml": 'deploy.variables.API_KEY = "sesame"', "examples/1.json": '{"inputs": "a"}'}
    guarded = ["/metrics", "/openapi.json", "/playground/handler.json", "/playground/status.json"]
    with serving(tmp_path, "--server", server_name, "--reload", files=files) as server:

        def statuses(headers):
            posts = [
                httpx2.post(server.url + path, json={"inputs": "a"}, headers=headers) for path in ("/", "/predict")
            ]
            gets = [httpx2.get(server.url + path, headers=headers) for path in guarded]
            return {each.status_code for each in posts + gets}

        assert statuses({}) == statuses({"Authorization": "Bearer other"}) == {401}
        assert statuses({"Authorization": "Bearer sesame"}) == statuses({"X-API-Key": "sesame"}) == {200}
        for path in ("/", "/health", "/playground", "/playground/static/main.js"):
            assert httpx2.get(server.url + path).status_code == 200

        write_files(tmp_path, {"endpoint.toml": "broken = "})
        eventually(lambda: "Waiting for the next edit" in server.log)
        assert statuses({}) == {401}

        write_files(tmp_path, {"endpoint.toml": 'deploy.variables.API_KEY = "rotated"'})
        eventually(lambda: statuses({"X-API-Key": "rotated"}) == {200})
        assert statuses({"X-API-Key": "sesame"}) == {401}

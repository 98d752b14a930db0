"""`python server.py` in a built bundle, on a Python that has torch and numpy alone."""

import fcntl
import os
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
from uv import find_uv_bin

from handlerkit.cli import main
from support import write_files
from support.bare import bare_python

pytestmark = pytest.mark.slow

HANDLER = """
import os, sys, time
sys.path.insert(0, os.path.dirname(__file__))
from common.endpoint import Endpoint

class EndpointHandler(Endpoint):
    def load(self, settings):
        while os.path.exists(os.environ.get("HOLD", "")):
            time.sleep(0.01)

    def __call__(self, data):
        import tomli_w
        return {"from": tomli_w.__file__, "pid": os.getpid()}
"""
MANIFEST = 'runtime.packages = ["tomli-w"]\ndeploy.server = "handlerkit"'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("boot")
    # The last file has the name of a module that the server imports.
    files = {"handler.py": HANDLER, "endpoint.toml": MANIFEST, "socketserver.py": "raise SystemExit('hidden')"}
    folder = write_files(home / "mine", files)
    assert main(["lock", str(folder)]) == 0
    assert main(["build", str(folder), "--out", str(home / "the bundle")]) == 0
    bare_python(home / "host")
    return home


@contextmanager
def started(home, *flags, bundle="the bundle", **variables):
    environ = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "HANDLER_RUNTIME")}
    environ |= {"PATH": str(Path(find_uv_bin()).parent), "HANDLER_CACHE": str(home / "cache"), **variables}
    command = [home / "host/bin/python", home / bundle / "server.py", "--port", "0", *flags]
    with subprocess.Popen(command, env=environ, cwd=home, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server
        finally:
            server.kill()


def address(server):
    line = server.stderr.readline()
    return re.search(r"http://127\.0\.0\.1:\d+", line)[0]


def await_health(server, url):
    """Every answer on the way must be 503: no connection is refused or reset."""
    while server.poll() is None:
        status = httpx2.get(f"{url}/health", timeout=120).status_code
        if status == 200:
            return
        assert status == 503
        time.sleep(0.05)
    pytest.fail(server.stderr.read())


@contextmanager
def install_held(home):
    """As by another start that is installing the same lock."""
    if not list(home.glob("cache/runtime/*.lock")):
        with started(home) as server:
            await_health(server, address(server))
    with next(home.glob("cache/runtime/*.lock")).open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        yield turn


def test_the_host_is_bare(home):
    code = "import importlib.util as u; print([bool(u.find_spec(n)) for n in ('torch', 'numpy', 'starlette', 'PIL')])"
    assert subprocess.check_output([home / "host/bin/python", "-I", "-c", code]) == b"[True, True, False, False]\n"


def test_it_answers_503_through_the_install_and_the_load_and_then_serves(home, tmp_path):
    hold = tmp_path / "hold"
    hold.touch()
    with install_held(home) as turn, started(home, HOLD=str(hold)) as server:
        url = address(server)
        early = httpx2.post(url, json={"inputs": "x" * 20_000_000}, timeout=120)
        assert (early.status_code, list(early.json())) == (503, ["error"]) and early.headers["Retry-After"]
        alive = httpx2.get(f"{url}/live", headers={"X-Request-Id": "probe-1"})
        assert (alive.status_code, alive.text, alive.headers["X-Request-Id"]) == (200, "Ok", "probe-1")
        assert httpx2.delete(url, headers={"X-Request-Id": "a b"}).headers["X-Request-Id"].startswith("req_")
        turn.close()
        while "installing" in early.text:
            early = httpx2.get(f"{url}/health", timeout=120)
            assert early.status_code == 503 and early.headers["X-Request-Id"]
            assert httpx2.get(f"{url}/live", timeout=120).status_code == 200
        hold.unlink()
        await_health(server, url)

        reply = httpx2.post(url, json={"inputs": "x"}).json()
        assert reply["pid"] == server.pid and Path(reply["from"]).is_relative_to(home / "cache")
        server.terminate()
        assert server.wait() == 0
        assert re.findall(r"GET /live (\d+)", server.stderr.read()) in (["200"], ["200", "200"])  # Once an interpreter.


def test_sigterm_ends_it_during_the_install(home):
    with install_held(home), started(home) as server:
        assert httpx2.head(address(server)).status_code == 503
        server.terminate()
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("lock", "variables", "words"),
    [
        (None, {}, "handlerkit lock"),
        ("# format: 1\n# host: torch torchtext", {}, "takes torchtext from the host"),
        (f"# format: 1\nidna==3.10 --hash=sha256:{'0' * 64}", {}, "server.lock could not be installed"),
        ("", {"HANDLER_RUNTIME": "host"}, "Unset HANDLER_RUNTIME"),
    ],
    ids=["no lock", "host", "hash", "nothing installed"],
)
def test_a_start_that_cannot_work_ends_with_the_reason(home, tmp_path, lock, variables, words):
    for path in (home / "the bundle").iterdir():  # Links, as in the Hub client's cache.
        if path.name != "server.lock":
            (tmp_path / path.name).symlink_to(path)
    if lock is not None:
        (tmp_path / "server.lock").write_text(lock)
    with started(home, bundle=tmp_path, **variables, HANDLER_CACHE=str(tmp_path / "cache")) as server:
        log = server.stderr.read()
        assert server.wait() == 1 and words in log and "Traceback" not in log

import io
import os
import signal
import subprocess
import sys

import pytest
from PIL import Image

from common.hosting.child import Child, Process, Stopped
from support import ROOT, write_files

HANDLER = """
import dataclasses, os, time

@dataclasses.dataclass
class Point:
    x: float

class EndpointHandler:
    def __init__(self, path):
        if os.path.exists(path + "/broken"):
            raise ValueError("the weights are broken")

    def __call__(self, data):
        print("a line for the log")
        value = data.get("value")
        return eval(data["code"])
"""


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path, {"handler.py": HANDLER})


@pytest.fixture
def child(folder):
    started = Child(folder, folder, os.environ)
    yield started
    started.close()


def test_bytes_and_images_cross_with_their_exif(child):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "JPEG", exif=exif)
    assert child({"code": "[value.size, value.getexif()[274]]", "value": Image.open(file)}) == [[3, 2], 6]
    assert child({"code": "value.count(0)", "value": bytes(5_000_000)}) == 5_000_000


def test_prints_reach_the_log(folder, capfd):
    child = Child(folder, folder, os.environ)
    child({"code": "1"})
    child.close()
    assert capfd.readouterr() == ("", "a line for the log\n")


def test_replies_follow_the_servers_serialiser(child):
    code = "[Point(float('nan')), __import__('numpy').arange(2), (1, 'é'), {'error': 'passes'}]"
    assert child({"code": code}) == [{"x": None}, [0, 1], [1, "é"], {"error": "passes"}]
    for code in ("b'x'", "{1: 2}", "(n for n in [1])", "{1}"):
        with pytest.raises(RuntimeError, match="cannot send"):
            child({"code": code})


def test_errors_keep_their_kind_and_the_child(child):
    pid = child.pid
    with pytest.raises(ValueError, match="invalid literal"):
        child({"code": "int('x')"})
    with pytest.raises(RuntimeError, match="division by zero"):
        child({"code": "1 / 0"})
    with pytest.raises(ValueError, match="cannot be passed"):
        child({"code": lambda: 1})
    assert child({"code": "os.getpid()"}) == pid


def test_a_death_fails_one_request(child):
    with pytest.raises(RuntimeError, match="died with exit code 3"):
        child({"code": "os._exit(3)"})
    assert child({"code": "2"}) == 2


def test_a_death_between_requests_fails_none(child):
    os.kill(child.pid, signal.SIGKILL)
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert child({"code": "2"}) == 2


def test_an_overrun_fails_one_request(folder):
    child = Child(folder, folder, os.environ)
    child.timeout = 2
    with pytest.raises(RuntimeError, match="overran the time limit"):
        child({"code": "time.sleep(600)"})
    assert child({"code": "2"}) == 2
    child.close()


def test_a_failed_restart_is_tried_again(child, folder):
    (folder / "broken").touch()
    with pytest.raises(RuntimeError):
        child({"code": "os._exit(1)"})
    with pytest.raises(ValueError, match="weights are broken"):
        child({"code": "2"})
    (folder / "broken").unlink()
    assert child({"code": "2"}) == 2


def test_a_busy_child_exits_when_its_parent_is_killed(folder):
    script = f"""
import os
from common.hosting.child import Child
child = Child({str(folder)!r}, {str(folder)!r}, os.environ)
child({{"code": "time.sleep(600)"}})
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.PIPE, text=True) as parent:
        assert parent.stderr.readline() == "a line for the log\n"
        parent.kill()
        # The child shares this pipe, so the read times out if it lives on.
        assert parent.communicate(timeout=60) == (None, "")


def test_a_process_calls_a_scripts_functions_and_keeps_its_state(tmp_path):
    script = write_files(tmp_path, {"job.py": "from time import sleep\nseen = []\nadd, show = seen.append, seen.copy"})
    with Process(os.environ) as process:
        process.call(script / "job.py", "add", (1, "a"))
        assert process.call(script / "job.py", "show") == [[1, "a"]]
        with pytest.raises(Stopped) as overrun:
            process.call(script / "job.py", "sleep", 600, timeout=0.1)
    assert overrun.value.kind == "time-limit"

"""A `handlerkit serve` process, a browser to look at it, and handlers that need no model."""

import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from . import write_files

PLAIN = {
    "handler.py": """
        import os, time

        class EndpointHandler:
            def __init__(self, path):
                self.busy = False

            def __call__(self, data):
                inputs = data["inputs"]
                if inputs == "raise":
                    raise KeyError("no such thing")
                if inputs == "die":
                    os._exit(3)
                if isinstance(inputs, dict) and "sleep" in inputs:
                    time.sleep(inputs["sleep"])
                if isinstance(inputs, bytes):
                    return {"bytes": len(inputs)}
                if hasattr(inputs, "size"):
                    return {"size": inputs.size}
                return {"generated_text": "v1", "got": data}
    """
}

PARROT = {
    "endpoint.toml": 'summary = "Says it back"\n',
    "examples/1-hello.json": '{"inputs": "Hello"}',
    "examples/2-loud.json": '{"inputs": {"say": "Hey"}, "parameters": {"loud": true, "times": 2}}',
    "examples/3-batch.json": '{"inputs": ["One", "Two"]}',
    "handler.py": '''
        """Repeats `text`, and returns any media.

        - It has no model.
        """

        from dataclasses import dataclass
        from typing import Any, Literal

        from common import request
        from common.endpoint import Endpoint
        from common.fields import field

        @dataclass(kw_only=True)
        class Request(request.Request):
            text: str = field(help="What to say. <b>Not bold</b>", bare=True, aliases=("say",))
            photo: Any = field(None, "A picture.", media="image", aliases=("img",))
            clip: Any = field(None, "A sound.", media="audio")
            times: int = field(1, "How often.", ge=0, le=5)
            loud: bool = field(False, "In capitals.")
            mood: Literal["calm", "keen"] = field("calm", "How it feels.")
            seed: int | None = field(None, "Comes back as text.")
            tags: list[str] = field([], "Come back.")

        class EndpointHandler(Endpoint):
            request_type = Request
            reply_keys = {"generated_text": "The text."}

            def load(self, settings):
                pass

            def predict(self, request):
                text = (request.text.upper() if request.loud else request.text) * request.times
                echoed = {"photo": request.photo, "audio_base64": request.clip, "mood": request.mood}
                return {"generated_text": text, **echoed, "seed": str(request.seed), "tags": request.tags}
    ''',
}


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.url = process.stdout.readline().strip()
        assert self.url, self.log

    @property
    def log(self):
        return self._log.read_text()


def hear_signals():
    """For a child process, since the tests may run under nohup or in the background."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def serving(folder, *options, files=None, env=None):
    write_files(folder, files or {})
    command = [sys.executable, "-P", "-m", "handlerkit", "serve", str(folder), "--port", "0", *options]
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=env, preexec_fn=hear_signals
        )
        with process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.send_signal(signal.SIGTERM)


@contextmanager
def chromium(*flags):
    """The machine's own, with a made-up microphone."""
    from playwright.sync_api import expect, sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    microphone = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=path, args=[*quiet, *microphone, *flags]) as browser,
    ):
        yield browser


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result

"""The README's walkthrough, from a wheel in an empty folder, against the loopback Hub and Endpoints API.

The commands run as written, except that the server gets a free port. The new environment borrows this one's torch.
"""

import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect

from support import ROOT
from support.endpoints import Endpoints
from support.hub import Hub
from support.installs import build_wheel, lend_packages, outside_environ, seed_starter_model
from support.serving import chromium

ANSWER = "The capital of France is Paris."


class Terminal:
    """Runs one block after another, with their variables kept, and answers yes to every question."""

    def __init__(self, folder, environ):
        self.folder, self.environ, self.state = folder, environ, folder.parent / "variables.sh"
        self.state.touch()

    def start(self, block, stdin=subprocess.DEVNULL):
        script = f'. "$1"\nset -eo pipefail\n{block}\nexport -p > "$1"'
        options = {"cwd": self.folder, "env": self.environ, "stdin": stdin, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(["bash", "-c", script, "bash", self.state], start_new_session=True, **options)

    def run(self, block):
        keyboard, stdin = pty.openpty()
        with open(keyboard, "w") as keys, open(stdin) as _:
            print("y\n" * 5, file=keys, flush=True)
            with self.start(block, stdin) as shell:
                printed = shell.stdout.read()
        assert shell.returncode == 0, f"This block failed:\n{block}\n{printed}"
        return printed


def walkthrough():
    section = (ROOT / "README.md").read_text().split("\n## Your own model\n")[1].split("\n## ")[0]
    return re.findall(r"^```sh\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def try_in_the_browser(terminal, block):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with terminal.start(block.replace("--port 8000", f"--port {port}")) as shell:
        try:
            assert shell.stdout.readline() == f"http://127.0.0.1:{port}\n"
            with chromium() as browser:
                page = browser.new_page()
                page.goto(f"http://127.0.0.1:{port}/playground")
                expect(page.locator("#health")).to_have_text("Ready")
                page.get_by_role("button", name="Send").click()
                expect(page.locator(".answer")).to_have_text(ANSWER)
        finally:
            os.killpg(shell.pid, signal.SIGINT)


def test_a_new_handler_is_served_tried_pushed_deployed_called_and_rolled_back(tmp_path):
    (folder := tmp_path / "empty").mkdir()
    shutil.copy(build_wheel(tmp_path / "build"), folder)
    (programs := tmp_path / "bin").mkdir()
    (programs / "python3").symlink_to(Path(sys.executable).resolve())
    environ = outside_environ() | {"PYTHONPATH": lend_packages(tmp_path / "lent")}
    environ["PATH"] = f"{programs}{os.pathsep}{environ['PATH']}"
    install, serve, ship, roll_back = walkthrough()

    with Hub() as hub, Endpoints(hub) as cloud:
        seed_starter_model(hub)
        terminal = Terminal(folder, environ | cloud.environ())
        terminal.run(install)
        assert terminal.run("command -v handlerkit") == f"{folder}/.venv/bin/handlerkit\n"

        try_in_the_browser(terminal, serve)

        printed = terminal.run(ship)
        first_revision = hub.repos["tester/chat"].head.sha
        assert json.loads(printed.splitlines()[-1])["generated_text"] == ANSWER

        printed = terminal.run(roll_back)
        replies = [json.loads(line) for line in printed.splitlines() if line.startswith('{"generated_text"')]
        assert "The capital" in [reply["generated_text"] for reply in replies]
        assert replies[-1]["generated_text"] == ANSWER
        assert cloud["tester/chat"].settings["model"]["revision"] == first_revision != hub.repos["tester/chat"].head.sha

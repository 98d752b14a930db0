"""The tool in this process, for tests that run it many times against the loopback services."""

import io
import subprocess
from dataclasses import dataclass

import httpx2

from handlerkit.cli import main
from handlerkit.hub import retry


@dataclass
class Result:
    code: int
    out: str
    err: str


def in_process(monkeypatch, capsys):
    """Returns `run(*arguments, stdin="")`. Retries do not pause, and no request can leave the machine."""
    send = httpx2.HTTPTransport.handle_request

    def send_on_loopback(transport, request):
        assert request.url.host == "127.0.0.1", f"A test tried to reach {request.url}"
        return send(transport, request)

    def run(*arguments, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        return Result(main(list(map(str, arguments))), *capsys.readouterr())

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", send_on_loopback)
    monkeypatch.setattr(retry, "PAUSES", (0,) * len(retry.PAUSES))
    return run


def git_commit(folder):
    """Commit everything in a folder, making it a repository if need be, and return the hash."""
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"]
    for step in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *step], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

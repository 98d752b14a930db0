"""A handler behind `handlerkit serve`, and many clients at once."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import psutil

from handlerkit.workspace.packaged import TEMPLATES

CHAT_STARTER = TEMPLATES / "starter"
EMBEDDINGS_STARTER = TEMPLATES / "embeddings"


class Client:
    """Threads may share it."""

    def __init__(self, url: str) -> None:
        self.http = httpx2.Client(base_url=url, timeout=600, limits=httpx2.Limits(max_keepalive_connections=None))

    def post(self, path: str, body: Any) -> Any:
        return self.http.post(path, json=body).raise_for_status().json()


class Server(Client):
    def __init__(self, url: str, pid: int) -> None:
        super().__init__(url)
        self._process = psutil.Process(pid)

    def memory_mb(self) -> float:
        """Of the process that holds the model."""
        return max(child.memory_info().rss for child in self._process.children(recursive=True)) / 1e6


@contextmanager
def served(folder: Path, server: str = "handlerkit", **variables: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "handlerkit", "serve", str(folder), "--port", "0", "--server", server]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        try:
            assert process.stdout
            url = process.stdout.readline().strip()
            assert url, f"This did not start. Run it to see why: {' '.join(command)}"
            yield Server(url, process.pid)
        finally:
            process.terminate()


@dataclass
class Crowd:
    replies: list[Any]
    waits: list[float]
    seconds: float


def crowd(call: Callable[[Any], Any], work: Sequence[Any], clients: int) -> Crowd:
    """Each client sends the next piece of work as soon as it has its last reply."""

    def timed(piece: Any) -> tuple[Any, float]:
        sent = time.perf_counter()
        return call(piece), time.perf_counter() - sent

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies, waits = zip(*pool.map(timed, work), strict=True)
    return Crowd(list(replies), list(waits), time.perf_counter() - started)

"""Handlers behind `handlerkit serve`, and the servers that they are compared with."""

import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from handlerkit import output
from handlerkit.common.machine import cpu_threads
from handlerkit.workspace.packaged import TEMPLATES

from .clients import CLIENTS, Client
from .samples import downloaded

Key = TypeVar("Key")

CHAT_STARTER = TEMPLATES / "starter"
EMBEDDINGS_STARTER = TEMPLATES / "embeddings"
ENGINES = {"exact": {"PRECISION": "exact"}, "int8": {"PRECISION": "int8"}, "torch": {"ENGINE": "torch"}}
ONNX_RUNTIME = ("exact", "int8")
LLAMA_CPP = "llama.cpp, Q8_0"
LLAMA_CPP_FLAGS = f"-t {cpu_threads()} -np {CLIENTS} -c {CLIENTS * 2048} --no-cache-prompt --cache-ram 0"


class Server(Client):
    def __init__(self, url: str, pid: int) -> None:
        super().__init__(url)
        started = psutil.Process(pid)
        processes = [started, *started.children(recursive=True)]
        self.pid = max(processes, key=lambda each: each.memory_info().rss).pid  # The one that holds the model.

    def metric(self, prefix: str) -> float:
        """The sum of the metrics whose names start so."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = [sample for family in families if family.name.startswith(prefix) for sample in family.samples]
        assert samples, f"The server has no metric named {prefix}."
        return sum(sample.value for sample in samples)

    def is_generating(self) -> bool:
        return self.metric("handlerkit_generations_") > 0


class Fleet(ExitStack):
    """The servers that several benchmarks share. Each starts when it is first asked for."""

    def __init__(self, llama_cpp: str | None) -> None:
        super().__init__()
        self.llama_cpp = llama_cpp
        self._running: dict[str, Server] = {}

    def chat(self, engines: Iterable[str]) -> dict[str, Server]:
        """The chat starter on each of these, by its name in a table."""
        wanted = {label(engine): chat_server(engine) for engine in engines}
        return self._share(wanted)

    def peer(self, name: str = LLAMA_CPP, flags: str = "") -> dict[str, Server]:
        """llama.cpp, if there is a command for it."""
        if not self.llama_cpp:
            return {}
        return self._share({name: peer_server(f"{self.llama_cpp} {LLAMA_CPP_FLAGS} {flags}")})

    def _share(self, wanted: Mapping[str, AbstractContextManager[Server]]) -> dict[str, Server]:
        self._running |= start(self, {name: each for name, each in wanted.items() if name not in self._running})
        return {name: self._running[name] for name in wanted}


def label(engine: str) -> str:
    return "`ENGINE=torch`" if engine == "torch" else f"`{engine}`"


def start(stack: ExitStack, servers: Mapping[Key, AbstractContextManager[Server]]) -> dict[Key, Server]:
    """Several at a time, since most of a start-up uses one core."""
    with ThreadPoolExecutor(cpu_threads()) as pool:
        return dict(zip(servers, pool.map(stack.enter_context, servers.values()), strict=True))


def chat_server(engine: str, folder: Path = CHAT_STARTER, **variables: str) -> AbstractContextManager[Server]:
    return served(folder, {"BASE_MODEL": downloaded(), **ENGINES[engine], **variables})


@contextmanager
def served(folder: Path, variables: Mapping[str, str], server: str = "handlerkit") -> Iterator[Server]:
    command = [sys.executable, "-m", "handlerkit", "serve", str(folder), "--port", "0", "--server", server]
    with _running(command, env={**os.environ, **variables}) as (process, log):
        assert process.stdout
        url = process.stdout.readline().strip()
        assert url, f"{shlex.join(command)} did not start:\n{log.read_text()}"
        if "PRECISION" in variables and (fallback := re.search("Engine: torch.*", log.read_text())):
            output.result(f"**The figures for `{variables['PRECISION']}` are not ONNX Runtime's.** {fallback[0]}\n")
        yield Server(url, process.pid)


@contextmanager
def peer_server(command: str) -> Iterator[Server]:
    """One that takes --host and --port, and has /health."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with _running([*shlex.split(command), "--host", "127.0.0.1", "--port", str(port)], heard=False) as (process, log):

        def is_ready() -> bool:
            assert process.poll() is None, f"{command} did not start:\n{log.read_text()}"
            try:
                return httpx2.get(f"{url}/health").is_success
            except httpx2.TransportError:
                return False

        wait_until(is_ready)
        yield Server(url, process.pid)


@contextmanager
def _running(command: list[str], *, heard: bool = True, **options: Any) -> Iterator[tuple[subprocess.Popen[str], Path]]:
    """A process, and its log. Unless its output is `heard`, that goes to the log too: a full pipe would stop it."""
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE if heard else log, stderr=log, text=True, **options
        ) as process,
    ):
        try:
            yield process, Path(log.name)
        finally:
            process.terminate()


def wait_until(condition: Callable[[], bool], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"It did not happen in {seconds} s."
        time.sleep(0.02)

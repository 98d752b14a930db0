"""A handler in a child process: the private runtime, `handlerkit run` and the tests all use this."""

import base64
import contextlib
import io
import json
import operator
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..errors import Explained, Fault, Refusal
from . import worker

Parts = list[bytes]  # A message. Sending it empties the list, which frees a large body while the handler works.


class _Failed(Explained, RuntimeError):
    """The handler failed, or its process did."""


class Picture(str):
    """A reply that was an image. As text it is a PNG in base64, which is also what the platform puts in JSON."""

    def image(self) -> Any:
        from PIL import Image  # Every server has it, to read image bodies.

        return Image.open(io.BytesIO(base64.b64decode(self)))


class Child:
    """Loads `folder/handler.py` in a new interpreter and calls it, one request at a time.

    A refusal is raised as ValueError and any other failure as RuntimeError. A child that dies, or takes longer than
    `timeout` seconds, fails that one request and is started again. Its output goes to the file descriptor `log`, or
    else to this process's stderr.
    """

    def __init__(
        self,
        folder: Path,
        model_path: Path,
        environ: Mapping[str, str],
        *,
        timeout: float | None = None,
        python: str = sys.executable,
        log: int | None = None,
        cwd: Path | None = None,
    ) -> None:
        # -P keeps `common/` itself off the path, where its modules would hide packages of the same name.
        flags = ["-P", "-u"]
        if sys.dont_write_bytecode:
            flags.append("-B")
        self._command = [python, *flags, worker.__file__, str(folder), str(model_path)]
        self._environ, self._log, self._cwd = dict(environ), log, cwd
        self.timeout = timeout
        self.time_limit: float | None = None  # An `Endpoint`'s REQUEST_TIME_LIMIT, as it read it.
        self._lock = threading.Lock()  # Held for a whole call.
        self._sending = threading.Lock()
        self._spawn()
        self._await_start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def __call__(self, body: Any) -> Any:
        return self.ask(pack(body))

    def ask(self, message: Parts) -> Any:
        with self._lock:
            return self._ask(message)

    def cancel(self) -> None:
        """Ask the handler to cut short the request under way. Only an `Endpoint` can."""
        with contextlib.suppress(OSError, ValueError):  # The process is gone, and the request with it.
            self._send([worker.CANCEL])

    def close(self) -> None:
        self._stop()

    def _ask(self, message: Parts) -> Any:
        if self._process.poll() is not None:
            self._spawn()
        self._await_start()
        try:
            answer = self._exchange(message, self.timeout)
        except _Failed as error:
            self._spawn()  # It loads meanwhile; the next request waits for what is left of that.
            raise _Failed(f"{error.problem} It is being restarted.", error.fix, kind=error.kind) from None
        return unwrap(answer)

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()

    def _spawn(self) -> None:
        if hasattr(self, "_process"):
            self._stop()
        self._started = False
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environ,
            cwd=self._cwd,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def _await_start(self) -> None:
        if self._started:
            return
        try:
            self.time_limit = unwrap(self._exchange(None, None))
        except BaseException:
            self._stop()
            raise
        self._started = True

    def _send(self, message: Parts) -> None:
        whole = b"".join(message)
        message.clear()
        with self._sending:
            worker.send(self._requests, whole)

    def _exchange(self, message: Parts | None, timeout: float | None) -> dict[str, Any]:
        process, overran = self._process, threading.Event()

        def stop() -> None:
            overran.set()
            process.kill()

        timer = threading.Timer(timeout or 0, stop)
        try:
            if timeout:
                timer.start()
            if message is not None:
                self._send(message)
            answer: dict[str, Any] = json.loads(worker.receive(self._replies))
            return answer
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            self._stop()
            if overran.is_set():
                problem = f"The handler overran the time limit and was stopped after {timeout:g} s."
                raise _Failed(problem, "Send less work, or raise REQUEST_TIME_LIMIT.", kind="time-limit") from None
            raise death(process.returncode) from None
        except BaseException:
            self._stop()  # Its answer would otherwise be taken for the next request's.
            raise
        finally:
            timer.cancel()


def death(exit_code: int) -> _Failed:
    problem = f"The handler's process died with exit code {exit_code}."
    if exit_code == -9:
        return _Failed(f"{problem} That usually means it ran out of memory.", "Send less, or add memory.", kind="died")
    return _Failed(problem, "See the log.", kind="died")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # The two sides may run different Pillows, and only the plain Image class pickles alike in all of them.
        if worker.is_image(value) and type(value).__module__ != "PIL.Image":
            return operator.getitem, ([value.copy()], 0)
        return NotImplemented


def pack(body: Any) -> Parts:
    parts: Parts = []
    collector = SimpleNamespace(write=parts.append)  # A BytesIO would make one more copy.
    try:
        _Pickler(collector, protocol=5).dump(body)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError, OSError) as error:
        problem = f"The body cannot be passed to the handler ({type(error).__name__})."
        raise Refusal(problem, "Send JSON values of ordinary depth, bytes or whole images.") from None
    return parts


def unwrap(answer: dict[str, Any]) -> Any:
    if answer.get("picture"):
        return Picture(answer["reply"])
    if "error" not in answer:
        return answer["reply"]
    error = _rebuild(answer)
    vars(error)["crash"] = answer["crash"]
    raise error


def _rebuild(answer: dict[str, Any]) -> Exception:
    explained = answer.get("explained")
    if not explained:
        plain = ValueError if answer["refused"] else RuntimeError
        return plain(answer["error"])
    if answer["refusal"]:
        return Refusal(**explained)
    if answer["refused"]:
        return Fault(**explained)
    return _Failed(**explained)

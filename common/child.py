"""A handler in a child process: the private runtime, `handlerkit run` and the tests all use this."""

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
from typing import Any

from . import worker


class Child:
    """Loads `folder/handler.py` in a new interpreter and calls it, one request at a time.

    A refusal is raised as ValueError and any other failure as RuntimeError. A child that dies, or takes longer than
    `timeout` seconds, fails that one request and is started again.
    """

    def __init__(
        self,
        folder: Path,
        model_path: Path,
        environ: Mapping[str, str],
        *,
        timeout: float | None = None,
        python: str = sys.executable,
    ) -> None:
        # -P keeps `common/` itself off the path, where its modules would hide packages of the same name.
        flags = ["-P", "-u", *(["-B"] if sys.dont_write_bytecode else [])]
        self._command = [python, *flags, worker.__file__, str(folder), str(model_path)]
        self._environ, self._timeout = dict(environ), timeout
        self._lock = threading.Lock()
        self._spawn()
        self._await_start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def __call__(self, body: Any) -> Any:
        message = _pickle(body)
        with self._lock:
            if self._process.poll() is not None:
                self._spawn()
            self._await_start()
            try:
                answer = self._exchange(message, self._timeout)
            except RuntimeError as error:
                self._spawn()  # It loads meanwhile; the next request waits for what is left of that.
                raise RuntimeError(f"{error} It is being restarted.") from None
        return _unwrap(answer)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()

    def _spawn(self) -> None:
        if hasattr(self, "_process"):
            self.close()
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environ
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies, self._started = self._process.stdin, self._process.stdout, False

    def _await_start(self) -> None:
        if not self._started:
            try:
                _unwrap(self._exchange(None, None))
            except BaseException:
                self.close()
                raise
            self._started = True

    def _exchange(self, message: bytes | None, timeout: float | None) -> dict[str, Any]:
        process, overran = self._process, threading.Event()

        def stop() -> None:
            overran.set()
            process.kill()

        timer = threading.Timer(timeout or 0, stop)
        try:
            if timeout:
                timer.start()
            if message is not None:
                worker.send(self._requests, message)
            answer: dict[str, Any] = json.loads(worker.receive(self._replies))
            return answer
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            self.close()
            if overran.is_set():
                raise RuntimeError(
                    f"The handler overran the time limit and was stopped after {timeout:g} s. "
                    "Send less work, or raise REQUEST_TIME_LIMIT."
                ) from None
            hint = " That usually means it ran out of memory." if process.returncode == -9 else " See the log."
            raise RuntimeError(f"The handler's process died with exit code {process.returncode}.{hint}") from None
        except BaseException:
            self.close()  # Its answer would otherwise be taken for the next request's.
            raise
        finally:
            timer.cancel()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # The two sides may run different Pillows, and only the plain Image class pickles alike in all of them.
        if worker.is_image(value) and type(value).__module__ != "PIL.Image":
            return operator.getitem, ([value.copy()], 0)
        return NotImplemented


def _pickle(body: Any) -> bytes:
    try:
        _Pickler(buffer := io.BytesIO(), protocol=5).dump(body)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError, OSError) as error:
        raise ValueError(
            f"The body cannot be passed to the handler ({type(error).__name__}). "
            "Send JSON values of ordinary depth, bytes or whole images."
        ) from None
    return buffer.getvalue()


def _unwrap(answer: dict[str, Any]) -> Any:
    if "error" in answer:
        raise (ValueError if answer["refused"] else RuntimeError)(answer["error"])
    return answer["reply"]

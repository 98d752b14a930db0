"""Running code in a child process, whose far side is `worker.py`. The private runtime and the tool both use this."""

import base64
import contextlib
import io
import json
import operator
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from ..errors import Explained, Fault, Refusal
from . import worker

Message = list[bytes]  # Sending it empties the list, which frees a large body while the handler works.


class _Failed(Explained, RuntimeError):
    """The child's code failed."""


class Stopped(_Failed):
    """The child died, or was killed for taking too long."""


class Picture(str):
    """A reply that was an image. As text it is a PNG in base64, which is also what the platform puts in JSON."""

    def image(self) -> Any:
        from PIL import Image  # Every server has it, to read image bodies.

        return Image.open(io.BytesIO(base64.b64decode(self)))


class Recording(str):
    """A sound file in a reply. As text it is base64, which is what goes in JSON."""

    media_type: str

    @classmethod
    def of(cls, file: bytes) -> Self:
        recording = cls(base64.b64encode(file).decode())
        recording.media_type = str(worker.sound_type(file))
        return recording


class Process:
    """A new interpreter that calls functions by name, one at a time. It ends when this process does.

    Arguments are pickled and results are JSON. A ValueError there is raised as one here, and any other exception as a
    RuntimeError. Its output goes to the file descriptor `log`, or else to this process's stderr.
    """

    def __init__(
        self, environ: Mapping[str, str], *, python: str = sys.executable, log: int | None = None, **popen: Any
    ) -> None:
        # -P keeps this folder off the path, where its modules would hide packages of the same name.
        flags = ["-P", "-u"]
        if sys.dont_write_bytecode:
            flags.append("-B")
        command = [python, *flags, worker.__file__]
        pipe = subprocess.PIPE
        self.popen = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environ, **popen)
        assert self.popen.stdin and self.popen.stdout
        self._requests, self._replies = self.popen.stdin, self.popen.stdout
        self._sending = threading.Lock()

    def call(self, script: Path, name: str, *arguments: Any, timeout: float | None = None) -> Any:
        """The result of a function of the file `script`, which is imported once."""
        return self.ask(pack(script, name, *arguments), timeout)

    def ask(self, message: Message, timeout: float | None = None) -> Any:
        overran = threading.Event()

        def stop() -> None:
            overran.set()
            self.popen.kill()

        timer = threading.Timer(timeout or 0, stop)
        try:
            if timeout:
                timer.start()
            self.send(message)
            return self.receive()
        except Stopped:
            if not overran.is_set():
                raise
            problem = f"The handler overran the time limit and was stopped after {timeout:g} s."
            raise Stopped(problem, "Send less work, or raise REQUEST_TIME_LIMIT.", kind="time-limit") from None
        finally:
            timer.cancel()

    def send(self, message: Message) -> None:
        whole = b"".join(message)
        message.clear()
        # A pipe that is broken or closed means that the process is gone, which `receive` reports.
        with self._closed_if_interrupted(), self._sending, contextlib.suppress(OSError, ValueError):
            worker.send(self._requests, whole)

    def receive(self) -> Any:
        with self._closed_if_interrupted():
            try:
                answer = worker.receive(self._replies)
            except (EOFError, OSError, ValueError):
                raise self._death() from None
        return _unpack(json.loads(answer, object_hook=_restore_sound))

    def close(self) -> None:
        self.popen.kill()
        self.popen.wait()
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _closed_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()  # Its answer would otherwise be taken for the next call's.
            raise

    def _death(self) -> Stopped:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(1)  # For its own exit code, before it is killed.
        self.close()
        problem, fix = f"The handler's process died with exit code {self.popen.returncode}.", "See the log."
        if self.popen.returncode == -9:
            problem, fix = f"{problem} That usually means it ran out of memory.", "Send less, or add memory."
        return Stopped(problem, fix, kind="died")


class Child:
    """Keeps `folder/handler.py` loaded in a `Process`, which gets `options`. Call it with a request body.

    A process that dies, or takes longer than `timeout` seconds, fails that one request and is started again.
    `setup` is a script, a function's name and its arguments, which each process calls before it loads the handler.
    With `carries_sound`, a reply may hold a sound file's bytes, which the platform's server would refuse.
    """

    def __init__(
        self,
        folder: Path,
        model_path: Path,
        environ: Mapping[str, str],
        *,
        setup: tuple[Any, ...] = (),
        carries_sound: bool = False,
        **options: Any,
    ) -> None:
        self.environ = dict(environ)
        self.timeout: float | None = None
        self.time_limit: float | None = None  # An `Endpoint`'s REQUEST_TIME_LIMIT, as it read it.
        self.busy_since: float | None = None
        self.down: str | None = None  # Why the last `ping` failed.
        self._options = options
        self._load_arguments = (str(folder), str(model_path), setup, carries_sound)
        self._lock = threading.Lock()  # Held for a whole call.
        self._closed = False
        self._spawn()
        self._await_load()

    @property
    def pid(self) -> int:
        return self.process.popen.pid

    def __call__(self, body: Any) -> Any:
        return self.ask(pack(None, "answer", body))

    def ask(self, message: Message) -> Any:
        with self._lock:
            return self._ask(message)

    def ping(self) -> None:
        """Bring `down` up to date, and start a handler that is down again. A busy one is left alone."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._ask(pack(None, "ping"))
        except (ValueError, RuntimeError, OSError) as error:
            self.down = str(error)
        finally:
            self._lock.release()

    def cancel(self) -> None:
        """Ask the handler to cut short the request under way. Only an `Endpoint` can."""
        self.process.send([worker.CANCEL])

    def close(self) -> None:
        self._closed = True
        self.process.close()

    def _ask(self, message: Message) -> Any:
        if self.process.popen.poll() is not None:
            self.process.close()
            self._spawn()
        if not self.loaded:
            self._await_load()
        self.busy_since = time.monotonic()
        try:
            reply = self.process.ask(message, self.timeout)
        except Stopped as error:
            self._spawn()  # It loads meanwhile; the next request waits for what is left of that.
            raise Stopped(f"{error.problem} It is being restarted.", error.fix, kind=error.kind) from None
        finally:
            self.busy_since = None
        self.down = None
        return reply

    def _spawn(self) -> None:
        if self._closed:
            raise RuntimeError("The handler was stopped.")
        self.loaded = False
        self.process = Process(self.environ, **self._options)
        self.process.send(pack(None, "load", *self._load_arguments))
        if self._closed:  # By another thread, meanwhile.
            self.process.close()

    def _await_load(self) -> None:
        try:
            self.time_limit = self.process.receive()
        except Exception:
            self.process.close()
            raise
        self.loaded, self.down = True, None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # The two sides may run different Pillows, and only the plain Image class pickles alike in all of them.
        if worker.is_image(value) and type(value).__module__ != "PIL.Image":
            return operator.getitem, ([value.copy()], 0)
        return NotImplemented


def pack(script: Path | None, name: str, *arguments: Any) -> Message:
    """A call of a function of `script` or, without one, of a method of `worker.Session`."""
    message = [pickle.dumps((script and str(script), name))]
    collector = SimpleNamespace(write=message.append)  # A BytesIO would make one more copy.
    try:
        _Pickler(collector, protocol=5).dump(arguments)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError, OSError) as error:
        problem = f"The body cannot be passed to the handler ({type(error).__name__})."
        raise Refusal(problem, "Send JSON values of ordinary depth, bytes or whole images.") from None
    return message


def _restore_sound(value: dict[str, Any]) -> Any:
    if worker.SOUND_KEY in value:
        return base64.b64decode(value[worker.SOUND_KEY])
    return value


def _unpack(answer: dict[str, Any]) -> Any:
    if answer.get("picture"):
        return Picture(answer["reply"])
    if "reply" in answer:
        return answer["reply"]
    error: Exception
    if "Explained" not in answer["classes"]:
        plain = ValueError if "ValueError" in answer["classes"] else RuntimeError
        error = plain(answer["message"])
    elif "Refusal" in answer["classes"]:
        error = Refusal(**answer["explained"])
    elif "ValueError" in answer["classes"]:
        error = Fault(**answer["explained"])
    else:
        error = _Failed(**answer["explained"])
    vars(error)["crash"] = answer["crash"]
    raise error

"""The far side of `child.py`: loads a handler as the platform does, and answers requests from a pipe.

It runs as a script beside any handler, so it imports nothing from `common`. The tool's copy also runs bundles that
hold an older `common/`, so it assumes nothing about the handler beyond its being callable.
"""

import base64
import dataclasses
import datetime
import enum
import importlib.util
import io
import json
import math
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
import uuid
from collections.abc import Callable
from typing import IO, Any

MODULE_NAME = "handler.EndpointHandler"
# Messages other than a pickled body.
PING = b"ping"  # Answered like a request, without calling the handler.
CANCEL = b"cancel"  # Not answered: nobody waits for the request under way.


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8, "big"))
    pipe.write(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    size = int.from_bytes(pipe.read(8), "big")
    message = pipe.read(size)
    if not size or len(message) < size:
        raise EOFError
    return message


def is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def to_json(value: Any) -> Any:
    """What the platform's serialiser makes of a reply. It refuses the same things."""
    if isinstance(value, float):  # First, since a vector has hundreds.
        return float(value) if math.isfinite(value) else None
    if isinstance(value, enum.Enum):
        return to_json(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("The reply has a key that is not a string, which the server cannot send. Use str keys.")
        return {key: to_json(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {each.name: to_json(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if type(value).__module__ == "numpy":
        return to_json(value.tolist())
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, uuid.UUID):
        return str(value)
    if is_image(value):
        png = io.BytesIO()
        value.save(png, format="PNG")
        return base64.b64encode(png.getvalue()).decode()
    raise TypeError(
        f"The reply holds a value of type {type(value).__name__}, which the server cannot send. "
        "Return lists, dicts, strings and numbers; use base64 for bytes."
    )


def load_handler(folder: str, model_path: str) -> Any:
    sys.path.insert(0, folder)
    spec = importlib.util.spec_from_file_location(MODULE_NAME, os.path.join(folder, "handler.py"))
    assert spec and spec.loader
    module = sys.modules[MODULE_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.EndpointHandler(model_path)


def listen(pipe: IO[bytes], inbox: "queue.SimpleQueue[bytes]", cancel: Callable[[], None] = lambda: None) -> None:
    """The pipe closes however the parent ends, and that ends this process even in mid-request."""
    try:
        while True:
            message = receive(pipe)
            if message == CANCEL:
                cancel()
            else:
                inbox.put(message)
            del message  # Or a large one would be held until the next arrives.
    finally:
        os._exit(0)


def failure(error: Exception, with_traceback: bool, *, down: bool = False) -> bytes:
    """`down` says that no request can be answered."""
    refused = isinstance(error, ValueError)
    if with_traceback and not refused:
        traceback.print_exception(error)
    answer: dict[str, Any] = {"error": str(error) or type(error).__name__, "refused": refused, "down": down}
    ancestors = [each.__name__ for each in type(error).__mro__]
    if "Explained" in ancestors:
        answer["explained"] = {part: str(getattr(error, part, "")) for part in ("problem", "fix", "kind")}
        answer["refusal"] = "Refusal" in ancestors
    answer["crash"] = crash_of(error)
    return json.dumps(answer).encode()


def crash_of(error: BaseException) -> dict[str, Any]:
    """Where an exception came from, and which module or file it is `about`, for the tool to explain."""
    passed_on: dict[str, Any] | None = getattr(error, "crash", None)  # From the private runtime.
    if passed_on:
        return passed_on
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    about = None
    if isinstance(error, ImportError):
        about = error.name
    elif isinstance(error, OSError | SyntaxError):
        about = error.filename
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append((error.filename, error.lineno))
    return {"type": type(error).__name__, "frames": frames, "about": about and str(about)}


class _Session:
    """The handler, once it has loaded, and what an `Endpoint` offers beyond being called."""

    def __init__(self) -> None:
        self.handler: Any = None

    @property
    def is_endpoint(self) -> bool:
        return hasattr(self.handler, "logs_tracebacks")

    def time_limit(self) -> float | None:
        return getattr(self._offered("_settings"), "request_time_limit", None)

    def cancel(self) -> None:
        abandon = self._offered("_abandon")
        if abandon:
            abandon()

    def answer_next(self, inbox: "queue.SimpleQueue[bytes]") -> bytes:
        message = inbox.get()
        try:
            self._await_private_runtime()
        except Exception as error:
            return failure(error, with_traceback=False, down=True)
        if message == PING:
            return _reply(None)
        try:
            body = pickle.loads(message)
            del message  # It is as large as the body.
            return _reply(self.handler(body))
        except Exception as error:
            return failure(error, with_traceback=not getattr(self.handler, "logs_tracebacks", False))

    def _await_private_runtime(self) -> None:
        """These are the names that every release's `Child` has."""
        child = self._offered("_child")
        if child:
            if child._process.poll() is not None:
                child._spawn()
            child._await_start()

    def _offered(self, name: str) -> Any:
        return getattr(self.handler, name, None) if self.is_endpoint else None


def _reply(value: Any) -> bytes:
    return json.dumps({"reply": to_json(value), "picture": is_image(value)}).encode()


def main(folder: str, model_path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    # The pipes move off stdin and stdout, so that a handler's `print` goes to the log.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    session = _Session()
    threading.Thread(target=listen, args=(requests, inbox, session.cancel), daemon=True).start()
    try:
        session.handler = load_handler(folder, model_path)
    except Exception as error:
        send(replies, failure(error, with_traceback=True, down=True))
        os._exit(1)
    send(replies, _reply(session.time_limit()))
    while True:
        send(replies, session.answer_next(inbox))


if __name__ == "__main__":
    main(*sys.argv[1:])

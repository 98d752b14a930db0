"""The far side of `child.py`: takes calls from a pipe, and loads a handler as the platform does.

It runs as a script beside any handler, hand-written ones too, so it imports nothing from `common`.
"""

import base64
import dataclasses
import datetime
import enum
import functools
import importlib.util
import io
import json
import math
import os
import pickle
import queue
import re
import signal
import sys
import threading
import traceback
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import IO, Any

MODULE_NAME = "handler.EndpointHandler"
CANCEL = b"cancel"  # The one message that is not a call: nobody waits for the request under way.
SOUND_KEY = "\ud800"  # Of the object that stands for a sound file in the pipe. No valid text can be taken for it.
SOUND_SIGNATURES = {
    rb"RIFF....WAVE": "audio/wav",
    rb"fLaC": "audio/flac",
    rb"OggS": "audio/ogg",
    rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": "audio/mpeg",
    rb"\x1a\x45\xdf\xa3": "audio/webm",
    rb"....ftypM4A": "audio/m4a",
}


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


def sound_type(value: Any) -> str | None:
    """The media type of bytes that are a sound file."""
    if isinstance(value, bytes | bytearray):
        for signature, name in SOUND_SIGNATURES.items():
            if re.match(signature, value, re.DOTALL):
                return name
    return None


def _refuse_sound(_: bytes) -> Any:
    raise TypeError(
        "The reply holds a sound as bytes, which the platform's server cannot send. "
        'Set server = "handlerkit" under [deploy] in endpoint.toml, or return it as base64.'
    )


def _pipe_sound(file: bytes) -> dict[str, str]:
    return {SOUND_KEY: base64.b64encode(file).decode()}


def to_json(value: Any, on_sound: Callable[[bytes], Any] = _refuse_sound) -> Any:
    """What the platform's serialiser makes of a reply. It refuses the same things, unless `on_sound` takes one."""
    if isinstance(value, float):  # First, since a vector has hundreds.
        return float(value) if math.isfinite(value) else None
    if isinstance(value, enum.Enum):
        return to_json(value.value, on_sound)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [to_json(item, on_sound) for item in value]
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("The reply has a key that is not a string, which the server cannot send. Use str keys.")
        return {key: to_json(item, on_sound) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {each.name: to_json(getattr(value, each.name), on_sound) for each in dataclasses.fields(value)}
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
    if sound_type(value):
        return on_sound(value)
    raise TypeError(
        f"The reply holds a value of type {type(value).__name__}, which the server cannot send. "
        "Return lists, dicts, strings and numbers; use base64 for bytes that are not a whole sound file."
    )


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


def load_handler(folder: str, model_path: str) -> Any:
    sys.path.insert(0, folder)
    return _import_file(MODULE_NAME, os.path.join(folder, "handler.py")).EndpointHandler(model_path)


def _import_file(name: str, path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _import_script(path: str) -> ModuleType:
    return _import_file(f"__{Path(path).stem}__", path)  # Under a name that hides none of a handler's modules.


class Session:
    """The calls that `Child` makes."""

    handler: Any = None
    runner: Any = None  # What an `Endpoint` offers its host. A hand-written handler has none.
    carries_sound = False

    def load(self, folder: str, model_path: str, setup: tuple[Any, ...], carries_sound: bool) -> float | None:
        """Returns the handler's time limit, if it has one."""
        self.carries_sound = carries_sound
        if setup:
            script, name, *arguments = setup
            getattr(_import_script(str(script)), name)(*arguments)
        self.handler = load_handler(folder, model_path)
        self.runner = getattr(self.handler, "__handlerkit__", None)
        return self.runner.settings.request_time_limit if self.runner else None

    def answer(self, body: Any) -> Any:
        return self.handler(body)

    def ping(self) -> None:
        private_runtime = self.runner and self.runner.child
        if private_runtime:
            private_runtime.ping()
            if private_runtime.down:
                raise RuntimeError(private_runtime.down)

    def cancel(self) -> None:
        if self.runner:
            self.runner.abandon()


def _listen(pipe: IO[bytes], inbox: "queue.SimpleQueue[bytes]", cancel: Callable[[], None]) -> None:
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


def _answer_next(session: Session, inbox: "queue.SimpleQueue[bytes]", replies: IO[bytes]) -> None:
    message = io.BytesIO(inbox.get())
    script, name = pickle.load(message)
    try:
        owner = _import_script(script) if script else session
        arguments = pickle.load(message)  # Only now, since the script may be what makes their classes importable.
        message.close()  # It is as large as the body.
        result = getattr(owner, name)(*arguments)
        reply = to_json(result, _pipe_sound if session.carries_sound else _refuse_sound)
        answer = json.dumps({"reply": reply, "picture": is_image(result)})
    except Exception as error:
        if not (session.runner or isinstance(error, ValueError)):  # An `Endpoint` logs its own, without the request.
            traceback.print_exception(error)
        answer = json.dumps(_describe(error))
    send(replies, answer.encode())
    if (script, name) == (None, "load") and session.handler is None:
        os._exit(1)  # So that the next request tries afresh.


def _describe(error: Exception) -> dict[str, Any]:
    """Classes go by name, since the two sides have different copies of `common`."""
    return {
        "message": str(error) or type(error).__name__,
        "classes": [each.__name__ for each in type(error).__mro__],
        "explained": {part: str(getattr(error, part, "")) for part in ("problem", "fix", "kind")},
        "crash": crash_of(error),
    }


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    # The pipes move off stdin and stdout, so that a handler's `print` goes to the log.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    session = Session()
    threading.Thread(target=_listen, args=(requests, inbox, session.cancel), daemon=True).start()
    while True:
        _answer_next(session, inbox, replies)


if __name__ == "__main__":
    main()

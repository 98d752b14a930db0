"""The far side of `child.py`: loads a handler as the platform does, and answers requests from a pipe.

It runs as a script beside any handler, so it imports nothing from `common`.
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
from typing import IO, Any

MODULE_NAME = "handler.EndpointHandler"


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8, "big"))
    pipe.write(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    size = int.from_bytes(pipe.read(8), "big")
    if not size or len(message := pipe.read(size)) < size:
        raise EOFError
    return message


def is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def to_json(value: Any) -> Any:
    """What the platform's serialiser makes of a reply. It refuses the same things."""
    if isinstance(value, enum.Enum):
        return to_json(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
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
    if isinstance(value, datetime.date | datetime.time | uuid.UUID):
        return str(value) if isinstance(value, uuid.UUID) else value.isoformat()
    if is_image(value):
        value.save(png := io.BytesIO(), format="PNG")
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


def listen(pipe: IO[bytes], inbox: "queue.SimpleQueue[bytes]") -> None:
    """The pipe closes however the parent ends, and that ends this process even in mid-request."""
    try:
        while True:
            inbox.put(receive(pipe))
    finally:
        os._exit(0)


def failure(error: Exception, with_traceback: bool) -> bytes:
    refused = isinstance(error, ValueError)
    if with_traceback and not refused:
        traceback.print_exception(error)
    return json.dumps({"error": str(error) or type(error).__name__, "refused": refused}).encode()


def main(folder: str, model_path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    # The pipes move off stdin and stdout, so that a handler's `print` goes to the log.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=listen, args=(requests, inbox), daemon=True).start()
    try:
        handler = load_handler(folder, model_path)
    except Exception as error:
        send(replies, failure(error, with_traceback=True))
        os._exit(1)
    send(replies, b'{"reply": null}')
    while True:
        try:
            answer = json.dumps({"reply": to_json(handler(pickle.loads(inbox.get())))}).encode()
        except Exception as error:
            answer = failure(error, with_traceback=not getattr(handler, "logs_tracebacks", False))
        send(replies, answer)


if __name__ == "__main__":
    main(*sys.argv[1:])

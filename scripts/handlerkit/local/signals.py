"""Ending a command by any polite signal as Ctrl-C does, so that its staged bundle is removed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def interrupt_on_signals() -> Iterator[None]:
    handlers: dict[int, Any] = {signal.SIGTERM: signal.default_int_handler}
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        handlers[signal.SIGHUP] = _hang_up
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # No other may set them.
            for number, handler in handlers.items():
                previous = signal.signal(number, handler)
                restore.callback(signal.signal, number, previous)
        yield


def _hang_up(*_: object) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A closing terminal sends two, and the second would end the cleanup.
    signal.raise_signal(signal.SIGTERM)  # While uvicorn runs, it has its own handler for that one.

"""From a bare Python to the server: open the port, install the lock, and start again on its packages."""

import argparse
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from ... import env
from ...errors import Explained
from ...hosting import runtime
from .. import options
from .placeholder import answering_503

__all__: list[str] = []

log = logging.getLogger("handlerkit")

LISTENER = "HANDLERKIT_LISTENER"  # The descriptor of the open port, for the second start.


def main(folder: str) -> None:
    args = _parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # A container's first process would otherwise ignore it.
    try:
        listener = _inherited_listener() or options.listen(args.host, args.port)
        if env.read("HANDLER_RUNTIME") != "host":
            _start_again_on_the_lock(Path(folder), listener)
    except Explained as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

    try:
        from ..run import run
    except ModuleNotFoundError as error:
        fix = f"Unset HANDLER_RUNTIME if it is host, so that {runtime.SERVER_LOCK} is installed, or write that again."
        sys.exit(f"error: The server needs {error.name}, which is not installed. {fix}")
    run(Path(folder), listener, args)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Install server.lock into a cache, and serve handler.py. Every route answers 503 until it is ready."
    )
    options.add_arguments(parser)
    return parser.parse_args()


def _inherited_listener() -> socket.socket | None:
    descriptor = os.environ.pop(LISTENER, None)
    if descriptor is None:
        return None
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)  # A process that the handler starts must not keep the port.
    return listener


def _start_again_on_the_lock(folder: Path, listener: socket.socket) -> NoReturn:
    """A new interpreter reads the lock's .pth files, and has imported nothing of the host's. It keeps the port."""
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.info("Answering 503 on %s until the model is ready", options.url(listener))
    with answering_503(listener):
        packages = runtime.install(folder, None, runtime.SERVER_LOCK)
    search = [str(packages)]
    if os.environ.get("PYTHONPATH"):
        search.append(os.environ["PYTHONPATH"])
    changes = {"PYTHONPATH": os.pathsep.join(search), "HANDLER_RUNTIME": "host", LISTENER: str(listener.fileno())}
    listener.set_inheritable(True)
    os.execve(sys.executable, [sys.executable, "-u", str(folder / "server.py"), *sys.argv[1:]], os.environ | changes)

"""Our own server as part of a bundle: whether a handler has chosen it, its `server.py`, and its packages."""

from collections.abc import Mapping
from pathlib import Path

from ..common import manifest
from ..common.files import read_text
from ..common.hosting import runtime
from ..errors import Failure
from .handlers import Handler
from .selection import how_to_name

ENTRY = "server.py"
LAUNCHER = "server/boot/launcher.py"
PACKAGES = "server/boot/packages.txt"


def is_chosen(handler: Handler) -> bool:
    """By the manifest or one of its stages, or by a server.lock, which keeps both servers open to one commit."""
    if (handler.folder / runtime.SERVER_LOCK).is_file():
        return True
    try:
        return "handlerkit" in manifest.load_manifest(handler.folder).servers  # Read afresh, for `serve --reload`.
    except (ValueError, OSError):
        return False  # Whoever loads the manifest reports it.


def find_launcher(handler: Handler, shipped: Mapping[str, Path]) -> Path:
    """The file to ship as `server.py`. `shipped` holds the handler's own files, none of which may be in its way."""
    launcher = _part_of_common(handler, LAUNCHER)
    for name in (ENTRY, "common.py"):
        # A folder that `build` wrote has the launcher already.
        if name in shipped and shipped[name].read_bytes() != launcher.read_bytes():
            raise Failure(
                f"{handler.name} has a {name} of its own, and the server needs that name.",
                f"Rename it or, if the endpoint does not need it, {how_to_name(handler, name, 'exclude')}.",
                kind="name-taken",
            )
    return launcher


def packages(handler: Handler) -> list[str]:
    """What the server itself imports, according to the copy of it that the handler gets."""
    lines = read_text(_part_of_common(handler, PACKAGES)).splitlines()
    requirements = [line.partition("#")[0].strip() for line in lines]
    return [each for each in requirements if each]


def require_lock(handler: Handler) -> None:
    if not (handler.folder / runtime.SERVER_LOCK).is_file():
        problem = f"{handler.name} has no {runtime.SERVER_LOCK}, without which {ENTRY} cannot start."
        raise Failure(problem, how_to_lock(handler), kind="lock")


def how_to_lock(handler: Handler) -> str:
    return f"Run `handlerkit lock {handler.name}` and commit the result."


def _part_of_common(handler: Handler, name: str) -> Path:
    path = handler.common / name
    if path.is_file():
        return path
    problem = f"{handler.common} is not handlerkit's: it has no {name}, which the server needs."
    raise Failure(problem, "Rename the folder, and its imports.", kind="name-taken")

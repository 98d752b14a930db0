"""A bundle made ready to start on this machine, and its errors in terms of the author's own files."""

import os
import re
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import Explained, Refusal
from ..errors import Failure
from ..redact import redact
from ..workspace import Handler
from ..workspace.bundle import build_bundle
from ..workspace.environment import announce_demo, handler_environ, require_packages

MOUNT_POINT = Path("/repository")
DRAIN_SECONDS = 2  # A process that the handler started may keep the log's pipe open.
LINES_KEPT = 500


class StartFailed(Failure):
    """The endpoint would not start."""

    kind = "start-failed"


class HandlerLog:
    """Copies what any process writes to `descriptor` to stderr, naming the author's files for their staged copies."""

    def __init__(self, staged: Path, sources: Mapping[str, Path]) -> None:
        self.last_lines: deque[str] = deque(maxlen=LINES_KEPT)  # As they were written.
        self._sources = sources
        roots = f"{re.escape(str(staged.resolve()))}|{re.escape(str(staged))}"
        names = "|".join(re.escape(name) for name in sorted(sources, key=len, reverse=True))
        self._staged_file = re.compile(rf"(?:{roots})/({names})(?![\w/])")
        readable, self.descriptor = os.pipe()
        self._copier = threading.Thread(target=self._copy, args=(readable,), daemon=True)
        self._copier.start()

    def name_sources(self, text: str) -> str:
        return self._staged_file.sub(lambda match: str(self._sources[match[1]]), text)

    def close(self) -> None:
        os.close(self.descriptor)
        self._copier.join(DRAIN_SECONDS)

    def _copy(self, readable: int) -> None:
        # With this `newline`, the lone carriage return of a progress bar ends a line too.
        with open(readable, encoding="utf-8", errors="replace", newline="") as pipe:
            for line in pipe:
                text = line.rstrip("\r\n")
                self.last_lines.append(text)
                shown = redact(self.name_sources(text)) + line[len(text) :]
                # The terminal may be gone, and the handler must not block on a full pipe.
                with suppress(OSError), open(2, "wb", closefd=False) as stderr:
                    stderr.write(shown.encode(errors="replace"))


@dataclass(frozen=True)
class Staged:
    name: str
    folder: Path
    sources: Mapping[str, Path]  # Each file in `folder`, and the one that it is a copy of.
    environ: Mapping[str, str]
    cwd: Path
    log: HandlerLog

    def explain(self, error: Exception) -> tuple[str, str]:
        """The problem and the fix."""
        if isinstance(error, Explained):
            return self.log.name_sources(error.problem), self.log.name_sources(error.fix)
        return self.log.name_sources(str(error)), path_advice(error, self.folder)

    def place_of(self, error: Exception) -> dict[str, Any] | None:
        crash = getattr(error, "crash", None)
        if not crash or isinstance(error, Refusal):
            return None
        return locate(self.folder, self.sources, crash)

    def start_failure(self, error: Exception) -> StartFailed:
        problem, fix = self.explain(error)
        place = self.place_of(error)
        if place and not isinstance(error, Explained):
            problem += f" ({place['type']} at {place['file']}:{place['line']})"
        return StartFailed(f"{self.name} did not start: {problem}", fix)


@contextmanager
def stage(
    handler: Handler,
    *,
    demo: bool,
    variables: Mapping[str, str] | None = None,
    own_packages: bool = False,
    with_server: bool = False,
) -> Iterator[Staged]:
    """`own_packages` says that another Python will run it, so this one's packages do not matter."""
    if not (handler.folder / "handler.py").is_file():
        raise StartFailed(f"{handler.folder} has no handler.py.", "Add one that defines EndpointHandler.")
    if not own_packages:
        require_packages(handler, variables)
    environ = handler_environ(handler, demo=demo, variables=variables)
    if demo:
        announce_demo(handler)
    bundle = build_bundle(handler, with_server=with_server)
    with (
        bundle.staged() as folder,
        closing(HandlerLog(folder, bundle.files)) as log,
        working_folder(handler, environ) as cwd,
    ):
        yield Staged(handler.name, folder, bundle.files, environ, cwd, log)


def locate(folder: Path, sources: Mapping[str, Path], crash: dict[str, Any]) -> dict[str, Any] | None:
    """Where a crash is in the files that `folder` was staged from."""
    for name, line in authors_lines(crash, folder):
        if name in sources:
            return {"type": crash["type"], "file": str(sources[name]), "line": line}
    return None


def authors_lines(crash: dict[str, Any], folder: Path) -> Iterator[tuple[str, int]]:
    """Each file of `folder` and its line that an exception passed through, the last first, outside `common/`."""
    for filename, line in reversed(crash["frames"]):
        file = Path(filename)
        if file.is_relative_to(folder) and not file.is_relative_to(folder / "common"):
            yield file.relative_to(folder).as_posix(), line


@contextmanager
def working_folder(handler: Handler, environ: Mapping[str, str]) -> Iterator[Path]:
    """The folder that a handler starts in. On the endpoint it is not the repo, so a relative path finds nothing.

    It is empty, but for links that keep a relative path in a variable or in the manifest pointing where the user meant.
    """
    here = Path.cwd()
    sources = [source for model in handler.manifest.stacks for source in model.sources]
    with tempfile.TemporaryDirectory(prefix="handlerkit-cwd-") as scratch:
        mirror = Path(scratch, here.relative_to(here.anchor))  # As deep as this one, so that `..` has room.
        mirror.mkdir(parents=True, exist_ok=True)
        for target in sorted(_relative_paths([*environ.values(), *sources])):
            link = Path(scratch, target.relative_to(target.anchor))
            if not link.exists():  # Else it leads to this folder, or lies behind another link.
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
        yield mirror


def path_advice(error: Exception, repo: Path) -> str:
    """The fix for an error that comes of where the repo is, in a run that has it at `repo` alone. Else nothing."""
    if re.search(rf"(?<![\w/]){MOUNT_POINT}\b", str(error)):
        return (
            f"{MOUNT_POINT} is right on the platform, but is not provided here. Use the path that the constructor is "
            "given, which works in both places."
        )
    return relative_path_advice(error, repo)


def relative_path_advice(error: Exception, repo: Path) -> str:
    crash = getattr(error, "crash", None)
    if not crash or crash["type"] != "FileNotFoundError" or not crash["about"]:
        return ""
    name = crash["about"]
    if os.path.isabs(name) or not (repo / name).exists():
        return ""
    return f"The server's working folder is not the repo. Write `os.path.join(path, {name!r})`."


def _relative_paths(values: list[str]) -> set[Path]:
    found = set()
    for value in values:
        name = value.strip(" \"'")
        if not os.path.isabs(name) and os.path.exists(name):
            found.add(Path(os.path.abspath(name)))
    return found


@contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP end the command as Ctrl-C does, so that what it staged is removed."""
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
    raise KeyboardInterrupt

"""A bundle made ready to start on this machine, and its errors in terms of the author's own files."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import Explained, Refusal
from ..errors import Failure
from ..workspace import Handler
from ..workspace.bundle import build_bundle
from ..workspace.environment import announce_demo, handler_environ, require_packages
from .log import HandlerLog
from .working_folder import path_advice, working_folder


class StartFailed(Failure):
    """The endpoint would not start."""

    kind = "start-failed"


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
    """The last line of the author's own that an exception passed through."""
    for filename, line in reversed(crash["frames"]):
        if Path(filename).is_relative_to(folder):
            name = Path(filename).relative_to(folder).as_posix()
            if name in sources and not name.startswith("common/"):
                return {"type": crash["type"], "file": str(sources[name]), "line": line}
    return None

"""Finding handlers: by name in a workspace's `handlers/`, or as a folder anywhere."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..common import manifest
from ..common.fields import nearest
from ..errors import UsageError

PACKAGED_COMMON = Path(manifest.__file__).resolve().parent


@dataclass(frozen=True)
class Handler:
    """A handler's folder. It may be a plain one, with a hand-written `handler.py` and no manifest."""

    folder: Path
    stage: str | None = None

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def plain(self) -> bool:
        return not (self.folder / manifest.FILENAME).is_file()

    @cached_property
    def manifest(self) -> manifest.Manifest:
        """As its stage sees it."""
        whole = manifest.load_manifest(self.folder)
        if self.stage is None:
            return whole
        return whole.staged(self.stage)

    @property
    def endpoint_name(self) -> str:
        if self.manifest.deploy.name:
            return self.manifest.deploy.name
        if self.stage:
            return f"{self.at_stage(None).endpoint_name}-{self.stage}"
        return re.sub(r"[^a-z0-9]+", "-", self.name.lower()).strip("-")

    @property
    def arguments(self) -> str:
        """How a command line names it, for the fix in a message."""
        if self.stage is None:
            return self.name
        return f"{self.name} --stage {self.stage}"

    def at_stage(self, stage: str | None) -> "Handler":
        """The same folder, as `[stages.NAME]` changes it. None is the manifest without any stage."""
        if stage is None:
            return Handler(self.folder)
        stages = manifest.load_manifest(self.folder).stages
        if stage not in stages:
            fix = f"Add [stages.{stage}] to its {manifest.FILENAME}."
            if stages:
                fix = f"Its stages are {', '.join(stages)}. Without a stage, [hardware] and [deploy] apply as they are."
            raise UsageError(f"{self.name} has no stage {stage!r}.", fix, kind="unknown-stage")
        return Handler(self.folder, stage)

    @property
    def common(self) -> Path:
        """The `common/` that gets vendored: the folder's own, else its workspace's, else the tool's."""
        for root in (self.folder, find_root(self.folder)):
            if root and (root / "common").is_dir():
                return root / "common"
        return PACKAGED_COMMON

    @property
    def examples(self) -> list[Path]:
        found = (self.folder / "examples").glob("*.json*")
        return sorted(path for path in found if path.suffix in (".json", ".jsonl") and not path.name.startswith("."))


def real_path(path: Path) -> Path:
    """Like `Path.resolve`, which before Python 3.13 raises RuntimeError for a loop of links."""
    return Path(os.path.realpath(path))


def find_root(start: Path | None = None) -> Path | None:
    """The nearest folder at or above `start` that has a `handlers/` folder."""
    start = real_path(start or Path.cwd())
    for folder in (start, *start.parents):
        if (folder / "handlers").is_dir():
            return folder
    return None


def all_handlers(start: Path | None = None) -> list[Handler]:
    """The workspace's handlers; outside a workspace, the current folder if it is one."""
    root = find_root(start)
    if root:
        folders = sorted((root / "handlers").iterdir())
        return [Handler(each) for each in folders if not each.name.startswith((".", "_")) and _holds_handler(each)]
    here = real_path(start or Path.cwd())
    if (here / "handler.py").is_file():
        return [Handler(here)]
    raise UsageError(
        f"There is no handlers/ folder in or above {here}.",
        "Name a handler's folder, or make a workspace with `handlerkit init DIR`.",
    )


def find_handler(name: str, start: Path | None = None) -> Handler:
    """A handler by its name in the workspace, or by the path of its folder or its `handler.py`."""
    known = {}
    if find_root(start):
        known = {handler.name: handler for handler in all_handlers(start)}
    if name in known:
        return known[name]
    path = real_path((start or Path.cwd()) / os.path.expanduser(name))
    if path.is_dir():
        return Handler(path)
    if path.name == "handler.py" and path.is_file():
        return Handler(path.parent)
    fix = "Give its folder."
    if known:
        fix = f"Did you mean {nearest(name, known)!r}? `handlerkit list` shows them all."
    raise UsageError(f"There is no handler or folder named {name!r}.", fix)


def select_handlers(names: Sequence[str]) -> list[Handler]:
    """The named handlers, or all of them when none is named."""
    if not names:
        return all_handlers()
    return list(dict.fromkeys(map(find_handler, names)))


def _holds_handler(folder: Path) -> bool:
    # Any source counts, so that `check` reports a missing handler.py instead of skipping the folder.
    return folder.is_dir() and (any(folder.glob("*.py")) or (folder / manifest.FILENAME).is_file())

"""The folder that a handler starts in. On the endpoint it is not the repo, so a relative path finds nothing."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..workspace import Handler

MOUNT_POINT = Path("/repository")


@contextmanager
def working_folder(handler: Handler, environ: Mapping[str, str]) -> Iterator[Path]:
    """Empty, but for links that keep a relative path in a variable or in `[model]` pointing where the user meant."""
    here = Path.cwd()
    with tempfile.TemporaryDirectory(prefix="handlerkit-cwd-") as scratch:
        mirror = Path(scratch, here.relative_to(here.anchor))  # As deep as this one, so that `..` has room.
        mirror.mkdir(parents=True, exist_ok=True)
        for target in sorted(_relative_paths([*environ.values(), *_sources(handler)])):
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


def _sources(handler: Handler) -> list[str]:
    model = handler.manifest.model
    if model is None:
        return []
    return [model.base or "", model.tokenizer or "", *(adapter.source for adapter in model.adapters)]

"""Which of a folder's files are shipped: not the clutter, not what git ignores, and what `[bundle]` says."""

import json
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from pathspec import GitIgnoreSpec

from ..common import manifest
from ..errors import Failure
from .handlers import Handler
from .protected import DATA_SUFFIXES

NEVER_SHIPPED = (".*", "__pycache__", "*.py[co]", "*.env", "*.egg-info", "node_modules", "*~", "Thumbs.db")
DEMO = "demo.py"


class Patterns:
    """The manifest's `[bundle]`. Its patterns are matched against paths in the repo."""

    def __init__(self, handler: Handler) -> None:
        try:
            table = manifest.load_manifest(handler.folder).bundle  # Read afresh, for `serve --reload`.
        except (ValueError, OSError):
            table = manifest.Bundle()  # Whoever loads the manifest reports it, and nothing is published without it.
        self._include = _compile("include", table.include)
        self._naming = _compile("include", list(filter(_names_something, table.include)))
        self._exclude = _compile("exclude", table.exclude)
        self._literals = {re.sub(r"\\(.)", r"\1", pattern) for pattern in table.include}

    def includes(self, name: str) -> bool:
        return self._include.match_file(name)

    def names(self, name: str) -> bool:
        """Whether `include` matches it by its name, its folder or a data format, and not by `*` or `*.json` alone."""
        return self._naming.match_file(name)

    def spells_out(self, name: str) -> bool:
        """Whether `include` has this very file's path or name. A folder or a wildcard vouches for no file in it."""
        return not self._literals.isdisjoint([f"/{name}", name, name.rpartition("/")[2]])

    def excludes(self, name: str) -> bool:
        return self._exclude.match_file(name)


def how_to_name(handler: Handler, name: str, key: str) -> str:
    """The edit that makes `include` or `exclude` match just this file, as the rest of a sentence."""
    pattern = "/" + re.sub(r"[\\*?\[\]]| $", r"\\\g<0>", name)
    quoted = json.dumps(pattern, ensure_ascii=False)  # A JSON string is a TOML string.
    if not handler.plain:
        return f"add {quoted} to `{key}` under `[bundle]` in {manifest.FILENAME}"
    table = {key: [quoted]}
    if (handler.folder / DEMO).is_file() and name != DEMO:  # The new manifest would take it out of the bundle.
        table.setdefault("include", []).append(f'"/{DEMO}"')
    settings = [f"{each} = [{', '.join(patterns)}]" for each, patterns in table.items()]
    return f"create {manifest.FILENAME} beside handler.py, with the line `bundle = {{ {', '.join(settings)} }}`"


def is_clutter(name: str) -> bool:
    """Whether a path is, or lies in, something that is never shipped."""
    return any(_is_never_shipped(part) for part in name.split("/"))


def walk(folder: Path, prefix: str = "") -> Iterator[str]:
    """The paths of all but clutter and folders. No link is followed. A folder that cannot be read ends in `/`."""
    try:
        entries = list(os.scandir(folder / prefix))
    except OSError:
        yield prefix or "./"
        return
    for entry in entries:
        if _is_never_shipped(entry.name) or os.path.exists(Path(entry, "pyvenv.cfg")):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from walk(folder, f"{prefix}{entry.name}/")
        else:
            yield f"{prefix}{entry.name}"


def _is_never_shipped(part: str) -> bool:
    return any(fnmatch(part, pattern) for pattern in NEVER_SHIPPED)


def _names_something(pattern: str) -> bool:
    if pattern.startswith("!") or pattern.endswith(DATA_SUFFIXES):
        return True
    first_part = pattern.removeprefix("/").removeprefix("**/").partition("/")[0]
    return not re.search(r"(?<!\\)[*?\[]", first_part)


def _compile(key: str, patterns: list[str]) -> GitIgnoreSpec:
    for pattern in patterns:
        if pattern.startswith(("./", "!./")):  # A file that was meant to stay here would be published.
            raise Failure(
                f"bundle.{key} in {manifest.FILENAME} has {pattern!r}, but a pattern with ./ matches nothing.",
                f"Write {pattern.replace('./', '/', 1)!r}.",
                kind="bad-pattern",
            )
    try:
        return GitIgnoreSpec.from_lines(patterns)
    except (ValueError, re.error) as error:
        raise Failure(
            f"bundle.{key} in {manifest.FILENAME} has a malformed pattern ({error}).",
            "Write it as in .gitignore.",
            kind="bad-pattern",
        ) from None

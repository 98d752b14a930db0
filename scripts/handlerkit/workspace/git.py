"""Asking git about a folder, and reading its ignore rules where it cannot be asked."""

import os
import re
import subprocess
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec, Pattern

from .handlers import find_root, real_path

# A hook sets these for the top of its repository, and git would take any other folder for that top.
HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def git(folder: Path, *arguments: str, stdin: str = "", success: Collection[int] = (0,)) -> str | None:
    """What git prints. None if there is no git, no repository, or one that git refuses to read."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    environ = {name: value for name, value in os.environ.items() if name not in HOOK_VARIABLES}
    try:
        done = subprocess.run(command, input=os.fsencode(stdin), env=environ, capture_output=True, check=False)
    except OSError:
        return None
    if done.returncode not in success:
        return None
    return os.fsdecode(done.stdout)


def ignored_files(folder: Path, names: Collection[str], entry: str) -> set[str]:
    """Those of `names` that git ignores in `folder`, or would if it were in a repository.

    `entry` is a file that the folder cannot do without. Where that is ignored, the folder as a whole is kept out of
    an outer repository, which says nothing about the files in it.
    """
    folder = real_path(folder)
    ignored = _ask_git(folder, {*names, entry})
    if ignored is None or entry in ignored:
        ignored = _read_rules(folder, names, entry)
    return ignored.intersection(names)


def _ask_git(folder: Path, names: Collection[str]) -> set[str] | None:
    # With the index, check-ignore takes quadratic time and refuses a submodule's files.
    paths = "".join(f"./{name}\0" for name in names)
    answer = git(folder, "check-ignore", "--no-index", "--stdin", "-z", stdin=paths, success=(0, 1))
    if answer is None:
        return None
    matched = {path.removeprefix("./") for path in answer.split("\0") if path}
    if not matched:
        return matched
    tracked = git(folder, "ls-files", "--recurse-submodules", "-z") or ""
    return matched.difference(tracked.split("\0"))


@dataclass(frozen=True)
class _Rule:
    """One line of an ignore file, and the folder that it is relative to."""

    base: Path
    text: str  # Without its `!`.
    pattern: Pattern

    def names(self, path: Path, is_folder: bool) -> bool:
        """Whether it matches the path itself. pathspec alone would also match all that lies below a match."""
        parts = path.relative_to(self.base).parts
        body = self.text.removesuffix("/")
        if "/" not in body:
            parts = parts[-1:]
        elif "**" not in body and len(parts) != len(body.removeprefix("/").split("/")):
            return False
        name = "/".join(parts)
        if is_folder and self.text.endswith("/"):
            name += "/"
        return bool(name and self.pattern.match_file(name))

    def covers(self, folder: Path) -> bool:
        """Whether it matches every file in the folder."""
        any_file = (folder / "\0").relative_to(self.base)
        return bool(self.pattern.match_file(any_file.as_posix()))


def _read_rules(folder: Path, names: Collection[str], entry: str) -> set[str]:
    outer = list(_outer_rules(folder))
    if _decide(outer, folder, is_folder=True) or _decide(outer, folder / entry, is_folder=False):
        outer = [rule for rule in outer if not rule.covers(folder)]

    @cache
    def rules_in(parent: Path) -> list[_Rule]:
        inherited = outer if parent == folder else rules_in(parent.parent)
        return [*inherited, *_load(parent / ".gitignore", parent)]

    @cache
    def is_ignored(path: Path, is_folder: bool) -> bool:
        if path == folder:
            return False
        return is_ignored(path.parent, True) or _decide(rules_in(path.parent), path, is_folder)

    return {name for name in names if is_ignored(folder / name, name.endswith("/"))}


def _decide(weakest_first: list[_Rule], path: Path, is_folder: bool) -> bool:
    for rule in reversed(weakest_first):
        if rule.names(path, is_folder):
            return bool(rule.pattern.include)
    return False


def _outer_rules(folder: Path) -> Iterator[_Rule]:
    """The user's, the repository's, and those of the folders above, weakest first."""
    top = _top(folder)
    yield from _load(_global_file(folder), top)
    yield from _load(top / ".git/info/exclude", top)
    for parent in reversed(folder.parents):
        if parent.is_relative_to(top):
            yield from _load(parent / ".gitignore", parent)


def _top(folder: Path) -> Path:
    for candidate in (folder, *folder.parents):
        if os.path.exists(candidate / ".git"):
            return candidate
    return find_root(folder) or folder


def _global_file(folder: Path) -> Path:
    configured = git(folder, "config", "--path", "core.excludesFile")
    if configured:
        return Path(configured.removesuffix("\n"))
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(home, "git/ignore")


def _load(path: Path, base: Path) -> Iterator[_Rule]:
    if not os.path.isfile(path):
        return
    for line in path.read_text("utf-8-sig", errors="surrogateescape").split("\n"):
        try:
            patterns = GitIgnoreSpec.from_lines([line]).patterns
        except (ValueError, re.error):
            continue  # For git, a malformed rule matches nothing.
        for pattern in patterns:
            yield _Rule(base, line.rstrip().removeprefix("!"), pattern)

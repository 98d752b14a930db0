"""Running git, and which files it ignores. pathspec matches the rules, so they also hold where there is no git."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from ..errors import Failure
from .handlers import find_root, real_path

# A hook sets these for the top of its repository, and git would take any other folder for that top.
HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def git(folder: Path, *arguments: str) -> str:
    """What git prints. Nothing if there is no git, no repository, or one that git refuses to read."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    environ = {name: value for name, value in os.environ.items() if name not in HOOK_VARIABLES}
    try:
        done = subprocess.run(command, env=environ, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return os.fsdecode(done.stdout).removesuffix("\n")


def ignored_files(folder: Path, names: Iterable[str], entry: str) -> set[str]:
    """Those of `names` that git ignores in `folder`, or would if it were in a repository.

    `entry` is a file that the folder cannot do without. Where that is ignored, the folder as a whole is kept out of
    an outer repository, which says nothing about the files in it.
    """
    folder = real_path(folder)
    top = _top(folder)
    ignore_case = git(folder, "config", "--bool", "core.ignoreCase") == "true"
    tracked = set(git(folder, "ls-files", "--recurse-submodules", "-z").split("\0"))
    outer = [rule for file in _shared_ignore_files(top) for rule in _load(file, top, ignore_case)]
    passed_over: set[_Rule] = set()

    @cache
    def rules_in(parent: Path) -> list[_Rule]:
        """Weakest first."""
        inherited = outer if parent == top else rules_in(parent.parent)
        return [*inherited, *_load(parent / ".gitignore", parent, ignore_case)]

    @cache
    def is_ignored(path: Path, is_folder: bool) -> bool:
        if path == top:
            return False
        if is_ignored(path.parent, True):
            return True
        for rule in reversed(rules_in(path.parent)):
            if rule.names(path.as_posix(), is_folder) and rule not in passed_over:
                return rule.ignores
        return False

    if entry not in tracked and is_ignored(folder / entry, False):
        above = outer if folder == top else rules_in(folder.parent)
        passed_over.update(rule for rule in above if rule.covers(folder))
        is_ignored.cache_clear()
    return {name for name in names if name not in tracked and is_ignored(folder / name, name.endswith("/"))}


@dataclass(frozen=True, eq=False)
class _Rule:
    """One line of an ignore file."""

    base: str  # The folder that it is relative to, with a closing `/`.
    glob: str  # Without its `!` and its closing `/`.
    regex: re.Pattern[str]
    ignores: bool
    folders_only: bool

    def names(self, path: str, is_folder: bool) -> bool:
        """Whether it matches the path itself. pathspec's pattern also matches all that lies below a match."""
        if self.folders_only and not is_folder:
            return False
        if "/" not in self.glob:
            return bool(self.regex.search(path.rpartition("/")[2]))
        name = path.removeprefix(self.base)
        match = self.regex.search(name)
        return match is not None and (match.end() == len(name) or self.glob.endswith(("/**", "**/*")))

    def covers(self, folder: Path) -> bool:
        """Whether it matches every file in the folder."""
        any_file = (folder / "\0").as_posix()
        return bool(self.regex.search(any_file.removeprefix(self.base)))


def _top(folder: Path) -> Path:
    for candidate in (folder, *folder.parents):
        if os.path.exists(candidate / ".git"):
            return candidate
    return find_root(folder) or folder


def _shared_ignore_files(top: Path) -> list[Path]:
    """The user's and the repository's."""
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    users = git(top, "config", "--path", "core.excludesFile") or f"{config_home}/git/ignore"
    local = git(top, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
    return [top / users, top / local]


def _load(file: Path, base: Path, ignore_case: bool) -> Iterator[_Rule]:
    if not os.path.isfile(file):
        return
    for line in file.read_text("utf-8-sig", errors="surrogateescape").split("\n"):
        text = re.sub(r"(?<!\\) +$", "", line)
        if re.search(r"^(?!#).*\[:[a-z]+:\]", text):  # pathspec would match nothing, and the file would be shipped.
            problem = f"{file} has the rule {text!r}, whose named character class is not supported."
            raise Failure(problem, "Write a range, such as [0-9] for [[:digit:]].", kind="bad-pattern")
        glob = text.removesuffix("/")
        try:
            expression, ignores = GitIgnoreSpecPattern.pattern_to_regex(glob)
            regex = re.compile(expression or "", re.IGNORECASE if ignore_case else re.NOFLAG)
        except (ValueError, re.error):
            continue  # For git, a malformed rule matches nothing.
        if ignores is not None:
            yield _Rule(base.as_posix().removesuffix("/") + "/", glob.removeprefix("!"), regex, ignores, glob != text)

"""The push of one handler to one repo: its bundle, which is built once, and its plan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import Failure
from ..hub import SIGN_IN, Hub, receipt
from ..hub.retry import Refused
from ..hub.snapshot import Content, LargeFile, Snapshot, sample_of, size_of
from ..workspace import Handler
from ..workspace.bundle import build_for_publishing
from ..workspace.git import ignored_files
from ..workspace.protected import CARD, LFS_ABOVE_BYTES, is_plain_path, protection
from ..workspace.selection import Patterns, how_to_name
from .plan import Choices, Plan

MODEL_FILE_IN_MEMORY_BYTES = 2**20  # A model may have any number of files.


@dataclass(frozen=True, kw_only=True)
class Options:
    repo: str | None = None
    namespace: str | None = None
    adopt: Sequence[str] = ()
    weights: bool = False
    replace: Sequence[str] = ()
    dry_run: bool = False
    create: bool = False
    pull_request: bool = False
    check: bool = True


class ReadOnly(Failure):
    """The token may not write to the repo."""

    kind = "read-only"


class Push:
    """`plan` is for the snapshot that was looked at last. Another is looked at only when the repo has changed."""

    def __init__(self, hub: Hub, handler: Handler, options: Options | None = None) -> None:
        self.hub, self.handler, self.options = hub, handler, options or Options()
        self.bundle = build_for_publishing(handler)
        self.contents = {path: _read(path, source) for path, source in self.bundle.files.items()}
        self.replaceable = {path for path in self.contents if protection(path) not in (None, CARD)}

    @property
    def repo(self) -> str:
        return self.plan.snapshot.repo

    @property
    def exists(self) -> bool:
        return self.plan.snapshot.commit is not None

    def look_at(self, snapshot: Snapshot) -> None:
        found = receipt.read_receipt(self.hub, snapshot)
        last = found or receipt.Receipt(self.handler.name, {})
        self.adoptable = {*self.contents, *last.digests, receipt.FILENAME}
        self.included = {*self.bundle.included, *last.included}
        choices = Choices(
            weights=self.options.weights,
            adopt=covered(self.options.adopt, self.adoptable),
            replace=covered(self.options.replace, self.replaceable),
            included=self.bundle.included,
            named=self.bundle.named,
            ignored=self.bundle.ignored,
            absent=self._absent(last.digests.keys() - self.contents.keys()),
            undecided={path: self._how_to_decide(path) for path in self.bundle.ignored & last.digests.keys()},
            in_use={folder for model in self.handler.manifest.stacks for folder in model.folders},
        )
        self.plan = Plan(self.handler.name, self.contents, snapshot, found, choices)

    def ask_how_files_are_stored(self) -> None:
        """Only the Hub knows what it would ignore or put in LFS. Its answer also shows that the token may write."""
        writes = self.plan.writes
        try:
            advice = self.hub.upload_advice(self.repo, writes, pull_request=self.options.pull_request)
        except Refused as error:
            if error.status not in (401, 403):
                problem = f"The Hub refuses the files for {self.repo} ({error})."
                raise Failure(problem, "Remove the cause and push again.") from error
            fix = SIGN_IN
            if not self.options.pull_request:
                fix += " For someone else's repo, use --pr."
            raise ReadOnly(f"The token may not write to {self.repo} ({error}).", fix) from error
        dropped = {each["path"] for each in advice if each["shouldIgnore"]}
        in_lfs = {each["path"] for each in advice if each["uploadMode"] == "lfs"}
        empty = {path for path, content in writes.items() if not size_of(content)}  # The client keeps them out of LFS.
        self.plan.store(in_lfs=in_lfs - empty, dropped=dropped)

    def guess_how_files_are_stored(self) -> None:
        """For when the Hub cannot be asked."""
        self.plan.store(in_lfs={path for path, content in self.plan.writes.items() if _is_binary(content)})

    def _absent(self, missing: Iterable[str]) -> set[str]:
        """A fresh checkout lacks the included files that git ignores. That does not mean they should be deleted."""
        patterns = Patterns(self.handler)
        wanted = [path for path in missing if patterns.includes(path) and not patterns.excludes(path)]
        if not wanted:
            return set()
        return ignored_files(self.handler.folder, filter(is_plain_path, wanted), "handler.py")

    def _how_to_decide(self, path: str) -> str:
        return (
            f"To go on shipping it, {how_to_name(self.handler, path, 'include')}. "
            f"To delete it from the repo, {how_to_name(self.handler, path, 'exclude')}. "
            "It stays in the repo's history, so replace any secret in it."
        )


def covered(named: Sequence[str], paths: Iterable[str]) -> set[str]:
    """The paths that the arguments of `--adopt` or `--replace` mean: those files, and all in those folders."""
    prefixes = tuple(f"{each}/" for each in named)
    return {path for path in paths if f"{path}/".startswith(prefixes)}


def _read(path: str, source: Path) -> Content:
    limit = MODEL_FILE_IN_MEMORY_BYTES if protection(path) else LFS_ABOVE_BYTES
    if source.stat().st_size > limit:
        return LargeFile(source)
    return source.read_bytes()


def _is_binary(content: Content) -> bool:
    if isinstance(content, LargeFile):
        return b"\0" in sample_of(content)
    return b"\0" in content

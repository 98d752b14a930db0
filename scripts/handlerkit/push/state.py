"""One handler on its way to one repo: gathers what its plan is made from."""

import posixpath
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import Failure
from ..hub import SIGN_IN, Hub, receipt
from ..hub.retry import Refused
from ..hub.snapshot import Content, LargeFile, Snapshot, sample_of, size_of
from ..workspace import Handler
from ..workspace.bundle import build_for_publishing
from ..workspace.git import ignored_files
from ..workspace.protected import CARD, is_plain_path, protection
from ..workspace.protected import LFS_ABOVE_BYTES as LFS_ABOVE_BYTES
from ..workspace.selection import Patterns, how_to_name
from .changes import IGNORED, LFS, Choices, Plan
from .plan import make_plan

MODEL_FILE_IN_MEMORY_BYTES = 2**20  # A model may have any number of files.


class ReadOnly(Failure):
    """The token may not write to the repo."""

    kind = "read-only"


class Push:
    """`plan` is always the plan for the snapshot that was looked at last."""

    def __init__(
        self,
        hub: Hub,
        handler: Handler,
        adopt: Sequence[str] = (),
        *,
        weights: bool = False,
        replace: Sequence[str] = (),
    ) -> None:
        self.hub = hub
        self.handler = handler
        self.bundle = build_for_publishing(handler)
        self.contents = {path: _read(path, source) for path, source in self.bundle.files.items()}
        self._adopt, self._weights, self._replace = adopt, weights, replace

    @property
    def repo(self) -> str:
        return self.plan.snapshot.repo

    @property
    def exists(self) -> bool:
        return self.plan.snapshot.commit is not None

    @property
    def adoptable(self) -> set[str]:
        """The paths that a push of this bundle is concerned with."""
        return {*self.contents, *self._pushed_before, receipt.FILENAME}

    @property
    def replaceable(self) -> set[str]:
        """The bundle's files that may be a model's."""
        return {path for path in self.contents if protection(path) not in (None, CARD)}

    @property
    def included(self) -> set[str]:
        """The paths that `include` matches, or matched at the last push."""
        if self._receipt is None:
            return self.bundle.included
        return {*self.bundle.included, *self._receipt.included}

    def look_at(self, snapshot: Snapshot) -> None:
        self._receipt = receipt.read_receipt(self.hub, snapshot)
        self._choices = Choices(
            weights=self._weights,
            replace=_covered(self._replace, self.replaceable),
            included=self.bundle.included,
            named=self.bundle.named,
            ignored=self.bundle.ignored,
            absent=self._absent(),
            in_use=_folders_in_use(self.handler),
        )
        self._replan(snapshot, {})

    def ask_how_files_are_stored(self, *, pull_request: bool) -> None:
        """Only the Hub knows what it would ignore or put in LFS. Its answer also shows that the token may write."""
        writes = self.plan.writes
        try:
            advice = self.hub.upload_advice(self.repo, writes, pull_request=pull_request)
        except Refused as error:
            if error.status not in (401, 403):
                problem = f"The Hub refuses the files for {self.repo} ({error})."
                raise Failure(problem, "Remove the cause and push again.") from error
            fix = SIGN_IN
            if not pull_request:
                fix += " For someone else's repo, use --pr."
            raise ReadOnly(f"The token may not write to {self.repo} ({error}).", fix) from error
        diverted = {}
        for each in advice:
            path = each["path"]
            if each["shouldIgnore"]:
                diverted[path] = IGNORED
            elif each["uploadMode"] == "lfs" and size_of(writes[path]):  # The client commits an empty file as it is.
                diverted[path] = LFS
        self._replan(self.plan.snapshot, diverted)

    def guess_how_files_are_stored(self) -> None:
        """For when the Hub cannot be asked."""
        binary = [path for path, content in self.plan.writes.items() if _is_binary(content)]
        self._replan(self.plan.snapshot, dict.fromkeys(binary, LFS))

    @property
    def _pushed_before(self) -> set[str]:
        if self._receipt is None:
            return set()
        return {*self._receipt.files, *self._receipt.included}

    def _absent(self) -> set[str]:
        """That a fresh checkout lacks a file which git ignores is no wish to delete it."""
        patterns = Patterns(self.handler)
        missing = filter(is_plain_path, self._pushed_before - self.contents.keys())
        wanted = [path for path in missing if patterns.includes(path) and not patterns.excludes(path)]
        if not wanted:
            return set()
        return ignored_files(self.handler.folder, wanted, "handler.py")

    def _replan(self, snapshot: Snapshot, diverted: dict[str, str]) -> None:
        adopt = _covered(self._adopt, self.adoptable)
        undecided = {path: self._how_to_decide(path) for path in self.bundle.ignored & self._pushed_before}
        self.plan: Plan = make_plan(
            self.handler.name, self.contents, snapshot, self._receipt, adopt, diverted, undecided, self._choices
        )

    def _how_to_decide(self, path: str) -> str:
        return (
            f"To go on shipping it, {how_to_name(self.handler, path, 'include')}. "
            f"To delete it from the repo, {how_to_name(self.handler, path, 'exclude')}. "
            "It stays in the repo's history, so replace any secret in it."
        )


def covers(named: str, path: str) -> bool:
    """Whether `--adopt named` or `--replace named` means this path: it is that file, or lies in that folder."""
    return f"{path}/".startswith(f"{named}/")


def _covered(flags: Sequence[str], paths: Iterable[str]) -> set[str]:
    return {path for path in paths if any(covers(named, path) for named in flags)}


def _folders_in_use(handler: Handler) -> set[str]:
    model = handler.manifest.model
    if model is None:
        return set()
    sources = [model.base, model.tokenizer]
    sources += [posixpath.join(adapter.source, adapter.subfolder) for adapter in model.adapters]
    return {posixpath.normpath(source) for source in sources if source}


def _read(path: str, source: Path) -> Content:
    limit = LFS_ABOVE_BYTES
    if protection(path):
        limit = MODEL_FILE_IN_MEMORY_BYTES
    if source.stat().st_size > limit:
        return LargeFile.at(source)
    return source.read_bytes()


def _is_binary(content: Content) -> bool:
    if isinstance(content, LargeFile):
        return b"\0" in sample_of(content)
    return b"\0" in content

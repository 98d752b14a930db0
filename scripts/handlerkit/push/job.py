"""One handler on its way to one repo: gathers what its plan is made from."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import Failure
from ..hub import SIGN_IN, Hub, receipt
from ..hub.retry import Refused
from ..hub.snapshot import Snapshot
from ..workspace import Handler
from ..workspace.bundle import build_for_publishing
from ..workspace.protected import LFS_ABOVE_BYTES as LFS_ABOVE_BYTES
from ..workspace.protected import protection
from ..workspace.selection import how_to_name
from .plan import IGNORED, LFS, LargeFile, Plan, make_plan


class ReadOnly(Failure):
    """The token may not write to the repo."""

    kind = "read-only"


class Job:
    """`plan` is always the plan for the snapshot that was looked at last."""

    def __init__(self, hub: Hub, handler: Handler, adopt: Sequence[str] = ()) -> None:
        self.hub = hub
        self.handler = handler
        self.bundle = build_for_publishing(handler)
        self.contents = {path: _read(source) for path, source in self.bundle.files.items() if self._is_planned(path)}
        self._adopt = adopt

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

    def look_at(self, snapshot: Snapshot) -> None:
        self._receipt = receipt.read_receipt(self.hub, snapshot)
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
            elif each["uploadMode"] == "lfs" and writes[path]:  # The client commits an empty file as it is.
                diverted[path] = LFS
        self._replan(self.plan.snapshot, diverted)

    def guess_how_files_are_stored(self) -> None:
        """For when the Hub cannot be asked."""
        self._replan(self.plan.snapshot, {path: LFS for path, data in self.plan.writes.items() if b"\0" in data})

    @property
    def _pushed_before(self) -> set[str]:
        if self._receipt is None:
            return set()
        return set(self._receipt.files)

    def _is_planned(self, path: str) -> bool:
        """Of the ignored files, a model's data is still compared, so that the plan can say if the repo lacks it."""
        if path not in self.bundle.ignored:
            return True
        return bool(protection(path)) and not path.endswith(".py")

    def _is_adopted(self, path: str) -> bool:
        return any(covers(named, path) for named in self._adopt)

    def _replan(self, snapshot: Snapshot, diverted: dict[str, str]) -> None:
        adopt = set(filter(self._is_adopted, self.adoptable))
        undecided = {path: self._how_to_decide(path) for path in self.bundle.ignored & self._pushed_before}
        self.plan: Plan = make_plan(
            self.handler.name, self.contents, snapshot, self._receipt, adopt, diverted, undecided
        )

    def _how_to_decide(self, path: str) -> str:
        return (
            f"To go on shipping it, {how_to_name(self.handler, path, 'include')}. "
            f"To delete it from the repo, {how_to_name(self.handler, path, 'exclude')}. "
            "It stays in the repo's history, so replace any secret in it."
        )


def covers(named: str, path: str) -> bool:
    """Whether `--adopt named` means this path: it is that file, or lies in that folder."""
    return f"{path}/".startswith(f"{named}/")


def _read(source: Path) -> bytes | LargeFile:
    size = source.stat().st_size
    if size > LFS_ABOVE_BYTES:
        return LargeFile(size)
    return source.read_bytes()

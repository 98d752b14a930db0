"""One handler on its way to one repo: gathers what its plan is made from."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import Failure
from ..hub import SIGN_IN, Hub
from ..hub.retry import Refused
from ..hub.snapshot import Snapshot
from ..workspace import Handler
from ..workspace.bundle import build_bundle
from . import receipt
from .plan import IGNORED, LFS, LargeFile, Plan, make_plan

LFS_ABOVE_BYTES = 10 * 2**20


class ReadOnly(Failure):
    """The token may not write to the repo."""


class Job:
    """`plan` is always the plan for the snapshot that was looked at last."""

    def __init__(self, hub: Hub, handler: Handler, adopt: Sequence[str] = ()) -> None:
        self.hub, self.handler, self.bundle = hub, handler, build_bundle(handler)
        if "handler.py" not in self.bundle.files:
            raise Failure(f"{handler.folder} has no handler.py. Add one that defines EndpointHandler.")
        self.contents = {path: _read(source) for path, source in self.bundle.files.items()}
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
        return {*self.contents, *(self._receipt.files if self._receipt else ()), receipt.FILENAME}

    def look_at(self, snapshot: Snapshot) -> None:
        listed = snapshot.files.get(receipt.FILENAME)
        self._receipt = None
        if listed and listed.size <= receipt.MAX_BYTES:
            self._receipt = receipt.parse_receipt(self.hub.read(snapshot, receipt.FILENAME), snapshot.repo)
        self._replan(snapshot, {})

    def ask_how_files_are_stored(self, *, pull_request: bool) -> None:
        """Only the Hub knows what it would ignore or put in LFS. Its answer also shows that the token may write."""
        writes = self.plan.writes
        try:
            advice = self.hub.upload_advice(self.repo, writes, pull_request=pull_request)
        except Refused as error:
            if error.status not in (401, 403):
                raise Failure(f"The Hub refuses the files for {self.repo} ({error}).") from error
            alternative = "" if pull_request else " For someone else's repo, use --pr."
            raise ReadOnly(f"The token may not write to {self.repo} ({error}). {SIGN_IN}{alternative}") from error
        # The client commits an empty file as it is, whatever the advice.
        diverted = {each["path"]: LFS for each in advice if each["uploadMode"] == "lfs" and writes[each["path"]]}
        self._replan(self.plan.snapshot, diverted | {each["path"]: IGNORED for each in advice if each["shouldIgnore"]})

    def guess_how_files_are_stored(self) -> None:
        """For when the Hub cannot be asked."""
        self._replan(self.plan.snapshot, {path: LFS for path, data in self.plan.writes.items() if b"\0" in data})

    def _replan(self, snapshot: Snapshot, diverted: dict[str, str]) -> None:
        adopt = {path for path in self.adoptable if any(covers(named, path) for named in self._adopt)}
        self.plan: Plan = make_plan(self.handler.name, self.contents, snapshot, self._receipt, adopt, diverted)


def covers(named: str, path: str) -> bool:
    """Whether `--adopt named` means this path: it is that file, or lies in that folder."""
    return f"{path}/".startswith(f"{named}/")


def _read(source: Path) -> bytes | LargeFile:
    size = source.stat().st_size
    return LargeFile(size) if size > LFS_ABOVE_BYTES else source.read_bytes()

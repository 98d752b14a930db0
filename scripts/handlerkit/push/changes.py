"""What the user asked of a push, and what the push would do."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..hub.snapshot import Content, RemoteFile, Snapshot, listed_as, needs_lfs

LFS, IGNORED = "lfs", "ignored"  # What the Hub may do with a file, in place of committing it as it is.


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the flags, the manifest and git say about the bundle's files. Each collection holds exact paths."""

    weights: bool = False
    replace: Collection[str] = ()
    included: Collection[str] = ()
    named: Collection[str] = ()  # Those of `included` that a pattern names, and does not just sweep up.
    ignored: Collection[str] = ()
    absent: Collection[str] = ()  # Included, but missing from a checkout, since git ignores them.
    in_use: Collection[str] = ()  # The folders that the manifest loads from.


@dataclass(frozen=True)
class Conflict:
    path: str
    problem: str
    adoptable: bool = False
    replaceable: bool = False


@dataclass
class Plan:
    """With any conflict, nothing is written or deleted."""

    snapshot: Snapshot
    writes: dict[str, Content] = field(default_factory=dict)  # The receipt too, when it changes.
    deletes: list[str] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)  # The folder's files that the repo will lack, or differ in.
    diverted: Mapping[str, str] = field(default_factory=dict)

    @property
    def touched(self) -> list[str]:
        return [*self.writes, *self.deletes]

    @property
    def idle(self) -> bool:
        return not (self.touched or self.conflicts)

    @property
    def up_to_date(self) -> bool:
        return self.idle and not self.left_behind

    @property
    def outcome(self) -> dict[str, RemoteFile]:
        """Every file that the repo will hold afterwards."""
        deleted = set(self.deletes)
        kept = {path: file for path, file in self.snapshot.files.items() if path not in deleted}
        return kept | {path: self.written(path) for path in self.writes}

    def written(self, path: str) -> RemoteFile:
        return listed_as(self.snapshot, self.writes[path], in_lfs=self.goes_to_lfs(path))

    def goes_to_lfs(self, path: str) -> bool:
        return self.diverted.get(path) == LFS or needs_lfs(self.writes[path])

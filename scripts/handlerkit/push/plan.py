"""What a push would write and delete: a pure function of the bundle, the repo and its receipt."""

import hashlib
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..hub.receipt import FILENAME, Receipt
from ..hub.snapshot import RemoteFile, Snapshot
from ..workspace.protected import CARD, HIDDEN, fold, is_plain_path, protection

LFS, IGNORED = "lfs", "ignored"  # What the Hub may do with a file, in place of committing it as it is.


@dataclass(frozen=True)
class LargeFile:
    """A local file that only LFS could hold. It is never pushed, so it is never read."""

    size: int


@dataclass(frozen=True)
class Conflict:
    path: str
    problem: str
    adoptable: bool = False


@dataclass
class Plan:
    """With any conflict, nothing is written or deleted."""

    snapshot: Snapshot
    writes: dict[str, bytes] = field(default_factory=dict)  # The receipt too, when it changes.
    deletes: list[str] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def touched(self) -> list[str]:
        return [*self.writes, *self.deletes]

    @property
    def up_to_date(self) -> bool:
        return not (self.touched or self.conflicts)

    @property
    def outcome(self) -> dict[str, RemoteFile]:
        """Every file that the repo will hold afterwards."""
        deleted = set(self.deletes)
        kept = {path: file for path, file in self.snapshot.files.items() if path not in deleted}
        return kept | {path: self.snapshot.entry(data) for path, data in self.writes.items()}


def make_plan(
    handler: str,
    bundle: Mapping[str, bytes | LargeFile],
    snapshot: Snapshot,
    receipt: Receipt | None,
    adopt: Collection[str] = (),
    diverted: Mapping[str, str] | None = None,
    undecided: Mapping[str, str] | None = None,
) -> Plan:
    """`adopt` holds the exact paths that may be taken over, and `diverted` maps paths to LFS or IGNORED.

    `undecided` maps the files that left the bundle only because git ignores them to what the user can do about it.
    """
    conflict = _receipt_conflict(handler, snapshot, receipt, adopt)
    if conflict:
        return Plan(snapshot, conflicts=[conflict])
    plan = Plan(snapshot)
    owned = _owned(plan, receipt)

    pushed = {}
    for path, content in sorted(bundle.items()):
        if fold(path) == FILENAME:  # A folder that was downloaded from the repo holds an old receipt.
            continue
        oid = _place(plan, path, content, owned, path in adopt)
        if oid:
            pushed[path] = oid

    still_there = owned.keys() & snapshot.files.keys()
    for path in sorted(still_there - bundle.keys()):
        if undecided and path in undecided:
            plan.conflicts.append(Conflict(path, f"was pushed before, but git ignores it. {undecided[path]}"))
        elif snapshot.files[path].oid == owned[path] or path in adopt:
            plan.deletes.append(path)
        else:
            plan.conflicts.append(Conflict(path, "was edited on the Hub, and this push would delete it.", True))

    new_receipt = Receipt(handler, pushed)
    if new_receipt != receipt and (pushed or FILENAME in snapshot.files):
        plan.writes[FILENAME] = new_receipt.to_bytes()
    plan.conflicts += _collisions(plan)
    plan.conflicts += _diversions(plan, diverted or {})
    if plan.conflicts:
        return Plan(snapshot, conflicts=plan.conflicts, notes=plan.notes)
    return plan


def _receipt_conflict(
    handler: str, snapshot: Snapshot, receipt: Receipt | None, adopt: Collection[str]
) -> Conflict | None:
    if FILENAME not in snapshot.files:
        return None
    if snapshot.files[FILENAME].lfs_sha256:
        return Conflict(FILENAME, "is stored in LFS, which a push never touches. Delete it on the Hub.")
    if FILENAME in adopt:
        return None
    if receipt is None:
        return Conflict(FILENAME, "is damaged. Restore it from the repo's history, or start a new one.", True)
    if receipt.handler != handler:
        problem = f"says that the repo holds the handler {receipt.handler!r}, which this push would replace."
        return Conflict(FILENAME, problem, True)
    return None


def _owned(plan: Plan, receipt: Receipt | None) -> dict[str, str]:
    """The receipt's claims, less any that no push could have made."""
    if receipt is None:
        return {}
    owned = {}
    for path, oid in receipt.files.items():
        remote = plan.snapshot.files.get(path)
        if not is_plain_path(path) or protection(path) or fold(path) == FILENAME or (remote and remote.lfs_sha256):
            plan.notes.append(f"The receipt lists {path!r}, which a push cannot own. It is left alone.")
        else:
            owned[path] = oid
    return owned


def _place(plan: Plan, path: str, content: bytes | LargeFile, owned: Mapping[str, str], adopted: bool) -> str | None:
    """Decide about one file of the bundle. Returns its hash if the new receipt is to list it."""
    remote = plan.snapshot.files.get(path)
    if not is_plain_path(path):
        plan.conflicts.append(Conflict(path, "has a name that not every file system can hold. Rename it."))
        return None
    if isinstance(content, LargeFile) or protection(path) or (remote and remote.lfs_sha256):
        _leave_out(plan, path, content)
        return None
    oid = plan.snapshot.entry(content).oid
    if remote and remote.oid == oid:
        if path in owned or adopted:
            return oid
        plan.notes.append(f"{path} is on the Hub already, with the same bytes. It is not ours until --adopt names it.")
        return None
    if remote is None or remote.oid == owned.get(path) or adopted:
        plan.writes[path] = content
    elif path in owned:
        plan.conflicts.append(Conflict(path, "was edited on the Hub since the last push.", True))
    else:
        plan.conflicts.append(Conflict(path, "exists on the Hub, and no push put it there.", True))
    return oid


def _leave_out(plan: Plan, path: str, content: bytes | LargeFile) -> None:
    remote = plan.snapshot.files.get(path)
    kind = protection(path)
    if remote and _same(plan.snapshot, content, remote):
        return
    state = "The Hub's copy differs" if remote else "The repo does not have it"
    problem = f"is {kind or 'an LFS file'}, which a push never writes. {state}."
    if kind in (CARD, HIDDEN):
        plan.notes.append(f"{path} {problem}")
    elif kind and not path.endswith(".py"):
        plan.notes.append(f"{path} {problem} If the endpoint needs yours, {_upload(plan, path)}.")
    else:  # Not the model's data but the handler's own, so the handler would arrive incomplete.
        fix = "Rename it" if kind else "Move it out of the folder"
        plan.conflicts.append(Conflict(path, f"{problem} {fix}, or {_upload(plan, path)}."))


def _same(snapshot: Snapshot, content: bytes | LargeFile, remote: RemoteFile) -> bool:
    if isinstance(content, LargeFile):
        return content.size == remote.size
    # The first test also passes for the pointer that a clone without LFS holds.
    return snapshot.entry(content).oid == remote.oid or hashlib.sha256(content).hexdigest() == remote.lfs_sha256


def _collisions(plan: Plan) -> list[Conflict]:
    """A new path may not stand where another file or folder does, in any case. Git would drop the other."""
    paths = list(plan.outcome)
    folded = [fold(path) + "/" for path in paths]
    conflicts = []
    for path in sorted(plan.writes.keys() - plan.snapshot.files.keys()):
        mine = fold(path) + "/"
        for other, theirs in zip(paths, folded, strict=True):
            if other != path and (mine.startswith(theirs) or theirs.startswith(mine)):
                conflicts.append(Conflict(path, f"would take the place of {other}. Rename one of them."))
                break
    return conflicts


def _diversions(plan: Plan, diverted: Mapping[str, str]) -> list[Conflict]:
    conflicts = []
    for path in plan.writes:
        if diverted.get(path) == IGNORED:
            problem = "matches the repo's .gitignore, so the Hub would drop it. Remove that rule, or the file."
            conflicts.append(Conflict(path, problem))
        elif path in diverted:
            problem = "would be stored in LFS, which a push never writes: it is binary, or .gitattributes says so."
            conflicts.append(Conflict(path, f"{problem} Move it out of the folder, or {_upload(plan, path)}."))
    return conflicts


def _upload(plan: Plan, path: str) -> str:
    return f"upload it with `{shlex.join(['hf', 'upload', plan.snapshot.repo, path, path])}`"

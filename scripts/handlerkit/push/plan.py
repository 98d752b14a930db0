"""What a push would write and delete: a pure function of the bundle, the repo and its receipt."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from ..hub.receipt import FILENAME, Receipt
from ..hub.snapshot import Content, Snapshot, is_pointer, is_same, needs_lfs
from ..hub.snapshot import LargeFile as LargeFile
from ..workspace.bundle import listed
from ..workspace.protected import (
    CARD,
    HIDDEN,
    WEIGHTS,
    fold,
    is_data,
    is_plain_path,
    lies_with_a_model,
    model_folders,
    protection,
    trainer_output,
)
from .changes import IGNORED as IGNORED
from .changes import LFS as LFS
from .changes import Choices
from .changes import Conflict as Conflict
from .changes import Plan as Plan
from .model_files import INCLUDE, difference, mixtures, place_protected


def make_plan(
    handler: str,
    bundle: Mapping[str, Content],
    snapshot: Snapshot,
    receipt: Receipt | None,
    adopt: Collection[str] = (),
    diverted: Mapping[str, str] | None = None,
    undecided: Mapping[str, str] | None = None,
    choices: Choices | None = None,
) -> Plan:
    """`adopt` holds the exact paths that may be taken over, and `diverted` maps paths to LFS or IGNORED.

    `undecided` maps the files that left the bundle only because git ignores them to what the user can do about it.
    """
    conflict = _receipt_conflict(handler, snapshot, receipt, adopt)
    if conflict:
        return Plan(snapshot, conflicts=[conflict])
    choices = choices or Choices()
    plan = Plan(snapshot, diverted=diverted or {})
    planner = _Planner(plan, bundle, receipt, adopt, choices)
    planner.place_files()
    planner.retire_files(undecided or {})

    new_receipt = planner.receipt(handler)
    if new_receipt != receipt and (planner.claimed or FILENAME in snapshot.files):
        plan.writes[FILENAME] = new_receipt.to_bytes()
    plan.conflicts += _collisions(plan)
    plan.conflicts += planner.diversions()
    plan.conflicts += mixtures(plan, bundle, choices, planner.model_writes())
    if plan.conflicts:
        return replace(plan, writes={}, deletes=[])
    return plan


class _Planner:
    def __init__(
        self,
        plan: Plan,
        bundle: Mapping[str, Content],
        receipt: Receipt | None,
        adopt: Collection[str],
        choices: Choices,
    ) -> None:
        self.plan, self.bundle, self.adopt, self.choices = plan, bundle, adopt, choices
        self.remote = plan.snapshot.files
        self.folders = model_folders([*bundle, *self.remote])
        self.owned = _owned(plan, receipt)
        self.claimed: list[str] = []  # What the new receipt is to list.

    def place_files(self) -> None:
        clutter = set()
        for path, content in sorted(self.bundle.items()):
            if fold(path) == FILENAME:  # A folder that was downloaded from the repo holds an old receipt.
                continue
            remote = self.remote.get(path)
            trainers = trainer_output(path, self.choices.in_use)
            if not is_plain_path(path):
                self._stop(path, "has a name that not every file system can hold. Rename it.")
            elif self._is_included(path):
                self._place_own(path, content)
            elif trainers:
                clutter.add(trainers)
            elif protection(path):
                place_protected(self.plan, path, content, self.choices, self.folders)
            elif needs_lfs(content) or (remote and remote.lfs_sha256):
                self._place_unnamed_lfs_file(path, content)
            else:
                self._place_own(path, content)
        if clutter:
            self.plan.notes.append(f"Left out, as a trainer's working files: {listed(sorted(clutter))}.")

    def retire_files(self, undecided: Mapping[str, str]) -> None:
        """Decide about the files of the last push that this one does not bring."""
        for path in sorted((self.owned.keys() & self.remote.keys()) - set(self.claimed)):
            unedited = self.remote[path].digest == self.owned[path]
            if path in self.choices.absent:
                self.plan.notes.append(f"{path} is not in this checkout, so it is kept. To delete it, `exclude` it.")
                self.claimed.append(path)
            elif self._may_be_the_models(path):
                if path not in self.bundle:
                    self.plan.notes.append(f"{path} has left the bundle. It may be a model's, so it stays in the repo.")
            elif path in undecided:
                self._stop(path, f"was pushed before, but git ignores it. {undecided[path]}")
            elif path in self.bundle:
                continue  # `include` does not name it any more, so it is merely not ours.
            elif unedited or path in self.adopt:
                self.plan.deletes.append(path)
            else:
                self._stop(path, "was edited on the Hub, and this push would delete it.", adoptable=True)

    def receipt(self, handler: str) -> Receipt:
        files, included = {}, {}
        for path in self.claimed:
            if path in self.plan.writes:
                entry = self.plan.written(path)
            else:
                entry = self.remote[path]
            digest = entry.digest
            if path not in self.bundle:  # The Hub's copy may have been edited, which does not make that ours.
                digest = self.owned[path]
            if protection(path) or entry.lfs_sha256:
                included[path] = digest
            else:
                files[path] = digest
        return Receipt(handler, files, included)

    def model_writes(self) -> list[str]:
        """The writes, less the handler's own files that lie apart from any model."""
        apart = {path for path in self.claimed if not lies_with_a_model(path, self.folders)}
        return [path for path in self.plan.writes if path not in apart]

    def diversions(self) -> Iterator[Conflict]:
        for path, content in self.plan.writes.items():
            may_use_lfs = self._is_included(path) or protection(path)
            if self.plan.diverted.get(path) == IGNORED:
                problem = "matches the repo's .gitignore, so the Hub would drop it. Remove that rule, or the file."
                yield Conflict(path, problem)
            elif path in self.plan.diverted and not may_use_lfs:
                problem = "would be stored in LFS: it is binary, or .gitattributes says so."
                yield Conflict(path, f"{problem} Move it out of the folder, or {INCLUDE}.")
            elif is_pointer(content) and may_use_lfs:
                yield Conflict(path, "is only an LFS pointer to the file. Fetch the file with `git lfs pull`.")

    def _is_included(self, path: str) -> bool:
        """Whether `include` makes it the handler's own. A wildcard alone never does so for a model's file."""
        if path not in self.choices.included or not _can_be_owned(path):
            return False
        return path in self.choices.named or not lies_with_a_model(path, self.folders)

    def _may_be_the_models(self, path: str) -> bool:
        if is_data(path):
            return False
        return protection(path) == WEIGHTS or lies_with_a_model(path, self.folders)

    def _place_own(self, path: str, content: Content) -> None:
        remote = self.remote.get(path)
        guarded = self._may_be_the_models(path)
        if guarded:
            taken_over = path in self.choices.replace
        else:
            taken_over = path in self.adopt or path in self.choices.replace
        if remote and is_same(self.plan.snapshot, content, remote):
            if path in self.owned or taken_over:
                self.claimed.append(path)
            elif not guarded:
                note = "is on the Hub already, with the same bytes. It is not ours until --adopt names it."
                self.plan.notes.append(f"{path} {note}")
            return
        self.claimed.append(path)
        if remote is None or remote.digest == self.owned.get(path) or taken_over:
            self.plan.writes[path] = content
            return
        problem = "exists on the Hub, and no push put it there."
        if path in self.owned:
            problem = "was edited on the Hub since the last push."
        self.plan.conflicts.append(Conflict(path, problem, adoptable=not guarded, replaceable=guarded))

    def _place_unnamed_lfs_file(self, path: str, content: Content) -> None:
        remote = self.remote.get(path)
        if remote and is_same(self.plan.snapshot, content, remote):
            return
        state = difference(self.plan, path)
        if path not in self.choices.ignored:  # It is not the model's, so the handler would arrive incomplete.
            self._stop(path, f"is an LFS file. {state}. Move it out of the folder, or {INCLUDE}.")
            return
        self.plan.notes.append(f"{path} is ignored by git. {state}. If the endpoint needs yours, {INCLUDE}.")
        self.plan.left_behind.append(path)

    def _stop(self, path: str, problem: str, *, adoptable: bool = False) -> None:
        self.plan.conflicts.append(Conflict(path, problem, adoptable))


def _receipt_conflict(
    handler: str, snapshot: Snapshot, receipt: Receipt | None, adopt: Collection[str]
) -> Conflict | None:
    if FILENAME not in snapshot.files:
        return None
    if snapshot.files[FILENAME].lfs_sha256:
        return Conflict(FILENAME, "is stored in LFS, where a push cannot keep it. Delete it on the Hub.")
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
    for path, digest in {**receipt.files, **receipt.included}.items():
        remote = plan.snapshot.files.get(path)
        needs_include = protection(path) or (remote and remote.lfs_sha256)
        if _can_be_owned(path) and (path in receipt.included or not needs_include):
            owned[path] = digest
        else:
            plan.notes.append(f"The receipt lists {path!r}, which a push cannot own. It is left alone.")
    return owned


def _can_be_owned(path: str) -> bool:
    kind = protection(path)
    is_the_card = kind == CARD and "/" not in path
    return is_plain_path(path) and fold(path) != FILENAME and kind != HIDDEN and not is_the_card


def _collisions(plan: Plan) -> list[Conflict]:
    """A new path may not stand where another file or folder does, in any case. Git would drop the other."""
    paths = sorted({*plan.snapshot.files, *plan.writes} - set(plan.deletes))
    folded = [fold(path) + "/" for path in paths]
    conflicts = []
    for path in sorted(plan.writes.keys() - plan.snapshot.files.keys()):
        mine = fold(path) + "/"
        for other, theirs in zip(paths, folded, strict=True):
            if other != path and (mine.startswith(theirs) or theirs.startswith(mine)):
                conflicts.append(Conflict(path, f"would take the place of {other}. Rename one of them."))
                break
    return conflicts

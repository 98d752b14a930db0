"""What a push would write and delete: a pure function of the bundle, the repo, its receipt and the user's choices."""

import posixpath
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..hub.receipt import FILENAME, Receipt
from ..hub.snapshot import Content, RemoteFile, Snapshot, is_pointer, needs_lfs
from ..workspace import protected
from ..workspace.bundle import listed
from ..workspace.protected import CARD, HIDDEN, WEIGHTS, fold, is_part, is_plain_path, makes_the_model, protection

INCLUDE = "name it in `include` under `[bundle]` in endpoint.toml"


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the flags, the manifest and git say about the bundle's files. Each collection holds exact paths."""

    weights: bool = False
    adopt: Collection[str] = ()
    replace: Collection[str] = ()
    included: Collection[str] = ()
    named: Collection[str] = ()  # Those of `included` that a pattern names, and does not just sweep up.
    ignored: Collection[str] = ()
    absent: Collection[str] = ()  # Included, but missing from a checkout, since git ignores them.
    undecided: Mapping[str, str] = field(default_factory=dict)  # Pushed before and now ignored, each with its fix.
    in_use: Collection[str] = ()  # The folders that the manifest loads from.


@dataclass(frozen=True)
class Conflict:
    path: str
    problem: str
    flag: str | None = None  # `--adopt` or `--replace`, where that resolves it.


class Plan:
    """With any conflict, nothing is written or deleted."""

    def __init__(
        self, handler: str, bundle: Mapping[str, Content], snapshot: Snapshot, receipt: Receipt | None, choices: Choices
    ) -> None:
        self.snapshot = snapshot
        self.writes: dict[str, Content] = {}  # The receipt too, when it changes.
        self.deletes: list[str] = []
        self.conflicts: list[Conflict] = []
        self.notes: list[str] = []
        self.left_behind: list[str] = []  # The folder's files that the repo will lack, or differ in.
        self._handler, self._bundle, self._receipt, self._choices = handler, bundle, receipt, choices
        self._remote = snapshot.files
        self._model_folders = protected.model_folders([*bundle, *self._remote])
        self._owned: dict[str, str] = {}  # What the repo's receipt lists, with the digests.
        self._claimed: set[str] = set()  # What the new receipt is to list.
        self._in_lfs: Collection[str] = ()

        self._check_receipt()
        if self.conflicts:
            return
        self._read_receipt()
        self._place_files()
        self._retire_files()
        self._write_receipt()
        self._find_collisions()
        self._find_pointers()
        self._find_mixed_models()
        self._stop_on_conflict()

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
        kept = {path: file for path, file in self._remote.items() if path not in deleted}
        return kept | {path: self._entry_after(path) for path in self.writes}

    def goes_to_lfs(self, path: str) -> bool:
        return path in self._in_lfs or needs_lfs(self.writes[path])

    def store(self, *, in_lfs: Collection[str], dropped: Collection[str] = ()) -> None:
        """Take in which of the writes the Hub would put in LFS, and which it would drop."""
        self._in_lfs = in_lfs
        for path in self.writes:
            if path in dropped:
                problem = "matches the repo's .gitignore, so the Hub would drop it. Remove that rule, or the file."
                self._stop(path, problem)
            elif path in in_lfs and not self._may_use_lfs(path):
                problem = "would be stored in LFS: it is binary, or .gitattributes says so."
                self._stop(path, f"{problem} Move it out of the folder, or {INCLUDE}.")
        self._write_receipt()  # It lists an LFS file by another hash.
        self._stop_on_conflict()

    def _check_receipt(self) -> None:
        if FILENAME not in self._remote:
            return
        if self._remote[FILENAME].lfs_sha256:
            self._stop(FILENAME, "is stored in LFS, where a push cannot keep it. Delete it on the Hub.")
        elif FILENAME in self._choices.adopt:
            return
        elif self._receipt is None:
            self._stop(FILENAME, "is damaged. Restore it from the repo's history, or start a new one.", "--adopt")
        elif self._receipt.handler != self._handler:
            problem = f"says that the repo holds the handler {self._receipt.handler!r}, which this push would replace."
            self._stop(FILENAME, problem, "--adopt")

    def _read_receipt(self) -> None:
        """Anyone who can edit the repo can edit its claims, so those that no push could have made are dropped."""
        if self._receipt is None:
            return
        for path, digest in self._receipt.digests.items():
            needs_include = protection(path) or self.snapshot.is_in_lfs(path)
            if _can_be_owned(path) and (path in self._receipt.included or not needs_include):
                self._owned[path] = digest
            else:
                self.notes.append(f"The receipt lists {path!r}, which a push cannot own. It is left alone.")

    def _write_receipt(self) -> None:
        files, included = {}, {}
        for path in self._claimed:
            entry = self._entry_after(path)
            # The Hub's copy of an absent file may have been edited, which does not make that edit ours.
            digest = entry.digest if path in self._bundle else self._owned[path]
            if protection(path) or entry.lfs_sha256:
                included[path] = digest
            else:
                files[path] = digest
        receipt = Receipt(self._handler, files, included)
        self.writes.pop(FILENAME, None)
        if receipt != self._receipt and (self._claimed or FILENAME in self._remote):
            self.writes[FILENAME] = receipt.to_bytes()

    def _place_files(self) -> None:
        clutter = set()
        for path, content in sorted(self._bundle.items()):
            if fold(path) == FILENAME:  # A folder that was downloaded from the repo holds an old receipt.
                continue
            trainers = protected.trainer_output(path, self._choices.in_use)
            if not is_plain_path(path):
                self._stop(path, "has a name that not every file system can hold. Rename it.")
            elif self._is_included(path):
                self._place_own(path, content)
            elif trainers:
                clutter.add(trainers)
            elif not (protection(path) or needs_lfs(content) or self.snapshot.is_in_lfs(path)):
                self._place_own(path, content)
            elif not self.snapshot.holds(path, content):
                self._place_protected(path, content)
        if clutter:
            self.notes.append(f"Left out, as a trainer's working files: {listed(sorted(clutter))}.")

    def _place_own(self, path: str, content: Content) -> None:
        is_the_models = self._may_be_the_models(path)
        taken_over = path in self._choices.replace or (path in self._choices.adopt and not is_the_models)
        if self.snapshot.holds(path, content):
            if path in self._owned or taken_over:
                self._claimed.add(path)
            elif not is_the_models:
                note = "is on the Hub already, with the same bytes. It is not ours until --adopt names it."
                self.notes.append(f"{path} {note}")
            return
        self._claimed.add(path)
        flag = "--replace" if is_the_models else "--adopt"
        if path not in self._remote or self._is_unedited(path) or taken_over:
            self.writes[path] = content
        elif path in self._owned:
            self._stop(path, "was edited on the Hub since the last push.", flag)
        else:
            self._stop(path, "exists on the Hub, and no push put it there.", flag)

    def _place_protected(self, path: str, content: Content) -> None:
        """For a file that is protected by its name or by being in LFS, and that the Hub lacks or differs in."""
        choices, kind, on_hub = self._choices, protection(path), path in self._remote
        state = "The Hub's copy differs" if on_hub else "The repo does not have it"
        may_be_private = path in choices.ignored and protected.may_be_private(path, self._model_folders)
        if kind is None and path in choices.ignored:
            self._leave_behind(path, f"is ignored by git. {state}. If the endpoint needs yours, {INCLUDE}.")
        elif kind is None:  # It is not the model's, so the handler would arrive incomplete.
            self._stop(path, f"is an LFS file. {state}. Move it out of the folder, or {INCLUDE}.")
        elif kind in (CARD, HIDDEN):
            self.notes.append(f"{path} is {kind}, which a push never writes. {state}.")
            if on_hub or path in choices.included:  # A trainer saves a blank card with every model.
                self.left_behind.append(path)
        elif path in choices.replace and (on_hub or not may_be_private):  # The flag may name only its folder.
            self.writes[path] = content
        elif may_be_private:
            self._leave_behind(path, f"is ignored by git, and may not be a model's. {state}. To push it, {INCLUDE}.")
        elif on_hub and (choices.weights or self._is_loaded(path)):
            self._stop(path, f"is {kind}, and the Hub's copy differs.", "--replace")
        elif choices.weights:
            self.writes[path] = content
        else:
            flag = shlex.join(["--replace", path]) if on_hub else "--weights"
            if path.endswith(".py") and path not in choices.ignored:  # The handler may import it.
                self._stop(path, f"is {kind}. {state}. Push with `{flag}`, rename it, or {INCLUDE}.")
            else:
                self._leave_behind(path, f"is {kind}. {state}. If the endpoint needs yours, push with `{flag}`.")

    def _retire_files(self) -> None:
        """Decide about the files of the last push that this one does not bring."""
        for path in sorted((self._owned.keys() & self._remote.keys()) - self._claimed):
            if path in self._choices.absent:
                self.notes.append(f"{path} is not in this checkout, so it is kept. To delete it, `exclude` it.")
                self._claimed.add(path)
            elif self._may_be_the_models(path):
                if path not in self._bundle:
                    self.notes.append(f"{path} has left the bundle. It may be a model's, so it stays in the repo.")
            elif path in self._choices.undecided:
                self._stop(path, f"was pushed before, but git ignores it. {self._choices.undecided[path]}")
            elif path in self._bundle:
                continue  # `include` does not name it any more, so it is merely not ours.
            elif self._is_unedited(path) or path in self._choices.adopt:
                self.deletes.append(path)
            else:
                self._stop(path, "was edited on the Hub, and this push would delete it.", "--adopt")

    def _find_collisions(self) -> None:
        """A new path may not stand where another file or folder does, in any case. Git would drop the other."""
        folded = {path: fold(path) + "/" for path in sorted({*self._remote, *self.writes} - set(self.deletes))}
        for path in sorted(self.writes.keys() - self._remote.keys()):
            mine = folded[path]
            for other, theirs in folded.items():
                if other != path and (mine.startswith(theirs) or theirs.startswith(mine)):
                    self._stop(path, f"would take the place of {other}. Rename one of them.")
                    break

    def _find_pointers(self) -> None:
        for path, content in self.writes.items():
            if is_pointer(content) and self._may_use_lfs(path):
                self._stop(path, "is only an LFS pointer to the file. Fetch the file with `git lfs pull`.")

    def _find_mixed_models(self) -> None:
        """A folder's model changes only if all of it will then be the one in the bundle."""
        paths = {*self._bundle, *self._remote}
        changing = defaultdict(list)
        for path in self.writes:
            is_own_data = path in self._claimed and not self._lies_with_a_model(path)
            if not is_own_data and (is_part(path) or (makes_the_model(path) and path in self._choices.replace)):
                changing[protected.home(path, paths)].append(path)

        for path in filter(makes_the_model, self.left_behind):
            new = changing[protected.home(path, paths)]
            if protected.go_together(new, path):
                problem = f"would be left behind, while {listed(new)} would be pushed: parts of two models."
                if path in self._remote:
                    self._stop(path, problem, "--replace")
                else:
                    self._stop(path, f"{problem} Add --weights.")

        only_on_hub = self._remote.keys() - self._bundle.keys() - set(self.deletes)
        for path in sorted(filter(makes_the_model, only_on_hub)):
            new = list(filter(is_part, changing[protected.home(path, paths)]))
            if protected.go_together(new, path) and not protected.trainer_output(path, self._choices.in_use):
                problem = f"is in the repo but not in the bundle, so it may be of another model than {listed(new)}."
                fix = "If they belong together, copy it into your folder. If not, delete it on the Hub"
                self._stop(path, f"{problem} {fix}, or use a new repo.")

    def _entry_after(self, path: str) -> RemoteFile:
        if path in self.writes:
            return self.snapshot.entry(self.writes[path], in_lfs=self.goes_to_lfs(path))
        return self._remote[path]

    def _is_included(self, path: str) -> bool:
        """Whether `include` makes it the handler's own. A wildcard alone never does so for a model's file."""
        if path not in self._choices.included or not _can_be_owned(path):
            return False
        return path in self._choices.named or not self._lies_with_a_model(path)

    def _is_loaded(self, path: str) -> bool:
        """Whether the manifest loads it, so that with the Hub's copy the endpoint would not answer as `run` does."""
        return makes_the_model(path) and posixpath.normpath(protected.home(path, self._remote)) in self._choices.in_use

    def _is_unedited(self, path: str) -> bool:
        return self._remote[path].digest == self._owned.get(path)

    def _lies_with_a_model(self, path: str) -> bool:
        return protected.lies_with_a_model(path, self._model_folders)

    def _may_be_the_models(self, path: str) -> bool:
        return not protected.is_data(path) and (protection(path) == WEIGHTS or self._lies_with_a_model(path))

    def _may_use_lfs(self, path: str) -> bool:
        return self._is_included(path) or bool(protection(path))

    def _leave_behind(self, path: str, reason: str) -> None:
        self.notes.append(f"{path} {reason}")
        self.left_behind.append(path)

    def _stop(self, path: str, problem: str, flag: str | None = None) -> None:
        self.conflicts.append(Conflict(path, problem, flag))

    def _stop_on_conflict(self) -> None:
        if self.conflicts:
            self.writes, self.deletes = {}, []


def _can_be_owned(path: str) -> bool:
    kind = protection(path)
    is_the_card = kind == CARD and "/" not in path
    return is_plain_path(path) and fold(path) != FILENAME and kind != HIDDEN and not is_the_card

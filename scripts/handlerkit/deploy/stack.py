"""The model stack of the commit that is to run: whether it can start, and whether its sources are pinned."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..checks.model.own_repo import OwnRepo, folders_in_use, lay_under, quiet_hub
from ..common import manifest
from ..common.errors import Explained, Fault
from ..common.source import MISSING_FILE, MODELS_LOCK, PIN_VANISHED, Source, SourceError, read_pins
from ..common.sources import Plan, adapter_role, plan_stack
from ..errors import Failure
from ..hub import Hub
from ..hub.snapshot import Snapshot
from ..workspace import Handler, hub_sources
from ..workspace.baseline import OLD_COMMON
from ..workspace.bundle import Bundle, build_bundle
from .release import some
from .settings import Settings

SETTINGS_FILES = ("handler.py", "interface.py")


@dataclass
class Review:
    faults: list[Failure] = field(default_factory=list)  # Each would stop the start.
    warnings: list[str] = field(default_factory=list)


def review_stack(hub: Hub, handler: Handler, snapshot: Snapshot, settings: Settings) -> Review:
    """It never raises, so that it cannot stand in a rollback's way. No code of the commit's is run."""
    review = Review()
    if manifest.FILENAME not in snapshot.files or settings.server == "vllm":  # vLLM is given one commit of one model.
        return review
    with tempfile.TemporaryDirectory(prefix="handlerkit-deploy-") as scratch, quiet_hub():
        commit = _Commit(hub, handler, snapshot, settings, Path(scratch).resolve())
        try:
            commit.examine(review)
        except (Explained, OSError) as error:
            review.warnings.append(commit.not_checked(error))
    return review


@contextmanager
def planned_stack(hub: Hub, snapshot: Snapshot, settings: Settings) -> Iterator[tuple[Path, manifest.Model, Plan]]:
    """A folder that stands for the commit, its `[model]`, and what the manifest and the variables make of them."""
    with tempfile.TemporaryDirectory(prefix="handlerkit-deploy-") as scratch, quiet_hub():
        folder = Path(scratch).resolve()
        for name in snapshot.files.keys() & {manifest.FILENAME, MODELS_LOCK}:
            (folder / name).write_bytes(hub.read(snapshot, name))
        try:
            model = manifest.load_manifest(folder).model or manifest.Model()
            environ = _lay_out(hub, snapshot, settings, model, folder)
            yield folder, model, plan_stack(model, folder, {"HF_TOKEN": hub.token or "", **environ})
        except Fault as error:
            raise Failure(error.problem.replace(str(folder), snapshot.repo), error.fix, kind=error.kind) from None


def _lay_out(hub: Hub, snapshot: Snapshot, settings: Settings, model: manifest.Model, folder: Path) -> dict[str, str]:
    """Put in `folder` what the stack may read of the commit. Returns the variables that it is read with."""
    environ = hub_sources.endpoint_environ(settings.env, settings.secrets)
    remote = Source(location=snapshot.repo, revision=snapshot.commit, role="This repo", fix="repo", token=hub.token)
    lay_under(OwnRepo(folder), remote, folders_in_use(model, environ), shipped=[manifest.FILENAME])
    return environ


@dataclass
class _Commit:
    hub: Hub
    handler: Handler
    snapshot: Snapshot
    settings: Settings
    folder: Path  # Its small files, and empty ones in place of its weights.

    def examine(self, review: Review) -> None:
        self._download(manifest.FILENAME)
        model = manifest.load_manifest(self.folder).model
        if model is None:
            return
        pins = {}
        if MODELS_LOCK in self.snapshot.files and self._reads_pins:
            self._download(MODELS_LOCK)
            pins = read_pins(self.folder)
        survey = self._survey(model)
        for obstacle in survey.obstacles:
            if self._stops_the_start(obstacle, model):
                review.faults.append(self._failure(obstacle))
            else:
                review.warnings.append(self.not_checked(obstacle))
        unpinned = survey.unpinned(pins)
        if unpinned and hub_sources.loads_through_common(self.snapshot.files):
            review.warnings.append(self._unpinned_warning(unpinned))

    def not_checked(self, error: Exception) -> str:
        return self._with_label(f"The model stack of {self.settings.label} was not checked in full. {error}")

    @property
    def _reads_pins(self) -> bool:
        """A commit that an older release pushed may have a models.lock, and no code that reads it."""
        return "common/errors.py" in self.snapshot.files  # It came with pins, whose own module has since moved.

    def _download(self, name: str) -> None:
        (self.folder / name).write_bytes(self.hub.read(self.snapshot, name))

    def _survey(self, model: manifest.Model) -> hub_sources.Survey:
        environ = _lay_out(self.hub, self.snapshot, self.settings, model, self.folder)
        return hub_sources.survey(self._bundle_with_same_settings(), self.folder, environ)

    def _bundle_with_same_settings(self) -> Bundle | None:
        names = [name for name in SETTINGS_FILES if name in self.snapshot.files]
        if not all(self._has_same(name, self.handler.folder / name) for name in names):
            return None
        try:
            return build_bundle(self.handler.at_stage(None))
        except Failure as error:
            if error.kind != OLD_COMMON:
                raise
            return None  # The commit is judged by its variables, so a workspace need not be refreshed for this.

    def _has_same(self, name: str, local: Path) -> bool:
        remote = self.snapshot.files.get(name)
        if remote is None or not local.is_file():
            return False
        return self.snapshot.entry(local.read_bytes()).oid == remote.oid

    def _stops_the_start(self, error: Fault, model: manifest.Model) -> bool:
        if error.kind == PIN_VANISHED:
            return True
        declared = {adapter_role(adapter.name): adapter.source for adapter in model.adapters}
        if not isinstance(error, SourceError) or error.source.role not in declared:
            return False
        if error.kind == "not-found":  # Unless it is a folder that was never pushed, the endpoint's token may see more.
            source = declared[error.source.role]
            return source != "." and (self.handler.folder / source).is_dir()
        return error.kind in (MISSING_FILE, "unknown-revision")

    def _failure(self, error: Fault) -> Failure:
        problem = self._with_label(f"{self.settings.label} would not start. {error.problem}")
        if error.kind == PIN_VANISHED:
            return Failure(problem, error.fix, kind=error.kind)
        fix = "Upload the adapter's files, or correct its source in endpoint.toml and push. Then deploy that commit."
        return Failure(problem, fix, kind="missing-adapter")

    def _unpinned_warning(self, names: list[str]) -> str:
        fix = f"`handlerkit lock {self.handler.name}` pins those of the next push."
        if not self._reads_pins:
            fix = f"Its common/ is older than {MODELS_LOCK}. After `handlerkit refresh`, {fix}"
        return (
            f"{self.settings.label} does not pin {some(names)}, so each start loads the newest commit there, "
            f"and a rollback does not restore it. {fix}"
        )

    def _with_label(self, text: str) -> str:
        return text.replace(str(self.folder), self.snapshot.repo)

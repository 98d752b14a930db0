"""The model stack of the commit that is to run: whether it can start, and whether its sources are pinned."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..checks.model.own_repo import OwnRepo, quiet_hub
from ..common import manifest
from ..common.errors import Explained, Fault
from ..common.source import MISSING_FILE, MODELS_LOCK, PIN_VANISHED, Source, SourceError, read_pins
from ..common.sources import Plan, adapter_role, plan_stack
from ..errors import Failure
from ..hub import Hub
from ..hub.snapshot import Snapshot
from ..workspace import Handler, shipped
from ..workspace.baseline import require_current
from ..workspace.bundle import Bundle, build_bundle, listed
from .settings import Settings

SETTINGS_FILES = ("handler.py", "interface.py")


@dataclass
class Review:
    faults: list[Failure] = field(default_factory=list)  # Each would stop the start.
    warnings: list[str] = field(default_factory=list)


def review_stack(hub: Hub, handler: Handler, snapshot: Snapshot, settings: Settings) -> Review:
    """It never raises, so that it cannot stand in a rollback's way. No code of the commit's is run."""
    if manifest.FILENAME not in snapshot.files or settings.server == "vllm":  # vLLM is given one commit of one model.
        return Review()
    # A commit that an older release pushed may have a models.lock, and no code that reads it.
    reads_pins = "common/errors.py" in snapshot.files  # It came with pins, whose own module has since moved.
    try:
        with _laid_out(hub, snapshot, settings, with_pins=reads_pins) as (own, declared, environ):
            if not declared.stacks:
                return Review()
            pins = read_pins(own.folder)
            survey = shipped.survey(_bundle_with_same_settings(handler, snapshot), own.folder, environ)
    except (Explained, OSError) as error:
        return Review(warnings=[_not_checked(settings, error)])

    review = Review()
    for obstacle in survey.obstacles:
        if _stops_the_start(obstacle, declared.stacks, handler):
            review.faults.append(_would_not_start(settings, own.reworded(obstacle)))
        else:
            review.warnings.append(_not_checked(settings, own.reworded(obstacle)))
    unpinned = survey.unpinned(pins)
    if unpinned and shipped.loads_through_common(snapshot.files):
        fix = f"`handlerkit lock {handler.name}` pins those of the next push."
        if not reads_pins:
            fix = f"Its common/ is older than {MODELS_LOCK}. After `handlerkit refresh`, {fix}"
        review.warnings.append(
            f"{settings.label} does not pin {listed(unpinned)}, so each start loads the newest commit there, "
            f"and a rollback does not restore it. {fix}"
        )
    return review


@contextmanager
def planned_stack(hub: Hub, snapshot: Snapshot, settings: Settings) -> Iterator[tuple[Path, manifest.Model, Plan]]:
    """A folder that stands for the commit, its `[model]`, and what the manifest and the variables make of them."""
    with _laid_out(hub, snapshot, settings, with_pins=True) as (own, declared, environ):
        model = declared.model or manifest.Model()
        yield own.folder, model, plan_stack(model, own.folder, {"HF_TOKEN": hub.token or "", **environ})


@contextmanager
def _laid_out(
    hub: Hub, snapshot: Snapshot, settings: Settings, *, with_pins: bool
) -> Iterator[tuple[OwnRepo, manifest.Manifest, dict[str, str]]]:
    """What its stacks may read of the commit, its manifest, and the endpoint's variables."""
    environ = shipped.endpoint_environ(settings.env, settings.secrets)
    remote = Source(location=snapshot.repo, revision=snapshot.commit, role="This repo", fix="repo", token=hub.token)
    names = {manifest.FILENAME, MODELS_LOCK} if with_pins else {manifest.FILENAME}
    with tempfile.TemporaryDirectory(prefix="handlerkit-deploy-") as scratch, quiet_hub():
        own = OwnRepo(Path(scratch).resolve(), snapshot.repo)
        for name in names & snapshot.files.keys():
            (own.folder / name).write_bytes(hub.read(snapshot, name))
        try:
            declared = manifest.load_manifest(own.folder)
            own.lay_under(remote, declared.stacks or [manifest.Model()], environ, shipped=names)
            yield own, declared, environ
        except Fault as error:
            raise own.reworded(error) from None


def _bundle_with_same_settings(handler: Handler, snapshot: Snapshot) -> Bundle | None:
    """Without one, the commit is judged by the variables alone."""
    for name in snapshot.files.keys() & SETTINGS_FILES:
        local = handler.folder / name
        if not local.is_file() or snapshot.entry(local.read_bytes()).oid != snapshot.files[name].oid:
            return None
    try:
        require_current(handler)
    except Failure:
        return None
    return build_bundle(handler.at_stage(None))


def _stops_the_start(error: Fault, models: list[manifest.Model], handler: Handler) -> bool:
    if error.kind == PIN_VANISHED:
        return True
    declared = {adapter_role(adapter.name): adapter.source for model in models for adapter in model.adapters}
    if not isinstance(error, SourceError) or error.source.role not in declared:
        return False
    if error.kind == "not-found":  # Unless it is a folder that was never pushed, the endpoint's token may see more.
        source = declared[error.source.role]
        return source != "." and (handler.folder / source).is_dir()
    return error.kind in (MISSING_FILE, "unknown-revision")


def _would_not_start(settings: Settings, error: Failure) -> Failure:
    problem = f"{settings.label} would not start. {error.problem}"
    if error.kind == PIN_VANISHED:
        return Failure(problem, error.fix, kind=error.kind)
    fix = "Upload the adapter's files, or correct its source in endpoint.toml and push. Then deploy that commit."
    return Failure(problem, fix, kind="missing-adapter")


def _not_checked(settings: Settings, error: Exception) -> str:
    return f"The model stack of {settings.label} was not checked in full. {error}"

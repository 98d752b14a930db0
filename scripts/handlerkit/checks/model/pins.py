"""Whether every Hub source that the endpoint would read is pinned, by a models.lock that it would obey."""

from collections.abc import Iterator

from ...common.errors import Fault
from ...common.source import MODELS_LOCK, read_pins
from ...workspace import hub_sources
from ...workspace.selection import how_to_name
from ..finding import Finding, Severity
from ..subject import Subject
from .own_repo import OwnRepo


def check_pins(subject: Subject, own: OwnRepo) -> Iterator[Finding]:
    bundle, deploy = subject.bundle, subject.manifest.deploy
    if subject.demo or not hub_sources.loads_through_common(bundle.files):
        return
    try:
        pins = read_pins(own.folder)
    except Fault:
        return  # The plan reports it, if it has a source on the Hub.
    severity: Severity = "warning"
    fix = f"Run `handlerkit lock {bundle.handler.name}`, and commit {MODELS_LOCK}."
    if MODELS_LOCK in bundle.excluded:
        fix = f"bundle.exclude matches {MODELS_LOCK}. Narrow that pattern."
    if MODELS_LOCK in bundle.ignored:
        severity = "error"  # Whoever has the file takes the models to be pinned.
        fix = f"Git ignores {MODELS_LOCK}. To ship it, {how_to_name(bundle.handler, MODELS_LOCK, 'include')}."

    environ = hub_sources.endpoint_environ(deploy.variables, deploy.secrets)
    if subject.offline:
        environ["HF_HUB_OFFLINE"] = "1"
    unpinned = hub_sources.survey(bundle, own.folder, environ).unpinned(pins)
    if unpinned:
        problem = f"Not pinned: {', '.join(unpinned)}. Each start loads the newest commit, even after a rollback."
        yield Finding(severity, "unpinned", MODELS_LOCK, problem, fix)

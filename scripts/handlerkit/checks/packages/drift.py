"""Where this machine's packages differ from the endpoint's by enough to change what a handler does."""

from importlib import metadata

from packaging.version import Version

from ... import output
from ...common import env
from ...errors import Failure
from ...workspace import Handler
from ...workspace.bundle import build_bundle
from ..subject import Subject

# How many leading parts of each version must agree. These libraries change their behaviour in minor releases.
WATCHED = {
    "torch": 2,
    "transformers": 2,
    "diffusers": 2,
    "peft": 2,
    "sentence-transformers": 1,
    "huggingface-hub": 1,
    "numpy": 1,
}


def announce_drift(handler: Handler) -> None:
    try:
        differences = _differences(Subject(build_bundle(handler), handler.manifest, offline=True))
    except (Failure, ValueError):
        return  # Loading the handler reports it.
    if differences:
        output.note(f"note: {'; '.join(differences)}. `handlerkit rehearse` runs on the endpoint's versions.")


def _differences(subject: Subject) -> list[str]:
    imported = {each.top.replace("_", "-") for each in subject.graph.imports}
    if env.read("HANDLER_RUNTIME") == "private":
        imported -= subject.locked.keys()
    differences = []
    for package, parts in WATCHED.items():
        installed = list(metadata.distributions(name=package))
        if package not in imported or not installed or subject.has_unknown_version(package):
            continue
        here, there = Version(installed[0].version), subject.version(package)
        if here.release[:parts] != there.release[:parts]:
            differences.append(f"{package} is {here.public} here and {there} on the endpoint")
    return differences

"""Whether the locks are current, and what server.lock must hold: all that a handler takes from the container."""

from collections.abc import Iterator

from packaging.requirements import Requirement

from ...common.hosting import runtime
from ...container import CONTAINER
from ...container.facts import TORCH
from ...container.replica import is_left_out
from ...container.resolver import Pin
from ...errors import Failure
from ...workspace import Handler, lock, own_server
from ...workspace.bundle import build_bundle
from ..finding import Finding
from ..subject import Subject
from .import_names import provided

ORIGIN = "the bundle's set of requirements"
# These come with the host's torch, in the versions that it needs.
WITH_TORCH = ("mpmath", "networkx", "sympy")
# pyctcdecode cannot work without kenlm, which has no wheel. The others are there for it alone.
UNUSABLE = ("pyctcdecode", "hypothesis", "pygtrie", "sortedcontainers")
# transformers does not ask for these, but fails on a chat template or a SentencePiece tokenizer without them.
WITH_TRANSFORMERS = ("jinja2", "protobuf", "sentencepiece")


def check_lock(subject: Subject) -> Iterator[Finding]:
    handler = subject.bundle.handler
    if not subject.manifest.runtime.packages:
        return
    try:
        recipe = lock.runtime_recipe(handler)
        if not subject.private:
            yield _never_installed(subject, recipe.wanted)
        elif runtime.LOCK not in subject.bundle.files:
            yield Finding("error", "lock", runtime.LOCK, "The lock is missing.", own_server.how_to_lock(handler))
        else:
            yield from _check_current(recipe)
    except Failure as error:
        yield Finding.of("error", "manifest", "endpoint.toml", error)
    except ValueError as error:
        yield Finding.of("error", "lock", runtime.LOCK, error)


def _check_current(recipe: lock.Recipe) -> Iterator[Finding]:
    reason = recipe.staleness()
    if reason:
        fix = own_server.how_to_lock(recipe.handler)
        yield Finding("error", "lock", recipe.filename, f"The lock is stale: {reason}.", fix)


def _never_installed(subject: Subject, wanted: list[Requirement]) -> Finding:
    problem = "runtime.packages is never installed, because handler.py does not use common.endpoint."
    fix = "Derive EndpointHandler from its Endpoint, or move the packages to requirements.txt."
    for each in wanted:
        known = each.name in CONTAINER.packages and not subject.has_unknown_version(each.name)
        if known and subject.version(each.name) not in each.specifier:
            problem += f" It would run on {each.name} {subject.version(each.name)}, in place of `{each}`."
            return Finding("error", "lock", "endpoint.toml", problem, fix)
    return Finding("warning", "lock", "endpoint.toml", problem, fix)


def server_recipe(handler: Handler) -> lock.Recipe:
    return _recipe(Subject(build_bundle(handler, with_server=True), handler.manifest, offline=True))


def check_server_lock(subject: Subject) -> Iterator[Finding]:
    handler = subject.bundle.handler
    if not own_server.is_chosen(handler):
        return
    try:
        recipe = _recipe(subject)
        own_server.require_lock(handler)
        yield from _check_current(recipe)
    except (Failure, ValueError) as error:
        yield Finding.of("error", "lock", runtime.SERVER_LOCK, error)


def _recipe(subject: Subject) -> lock.Recipe:
    """The versions are those of the default container, under runtime.lock's, so that both servers reply alike."""
    handler = subject.bundle.handler
    preferred = {name: Pin(version) for name, version in CONTAINER.packages.items()}
    wanted = _requirements_txt(subject)
    borrowed = _imported_from_container(subject)
    if subject.private:
        preferred |= lock.locked_pins(handler, runtime.LOCK)
        wanted = lock.requirements(handler) + [each for each in wanted if each.name not in subject.locked]
        if "transformers" in (*subject.locked, *borrowed):
            borrowed.update(WITH_TRANSFORMERS)
    else:  # Nothing says what it needs: a pickle, a pipeline or a model's own code may import any of them.
        borrowed.update(CONTAINER.packages.keys() - {*TORCH, *WITH_TORCH, *UNUSABLE})
    wanted += map(Requirement, own_server.packages(handler))
    wanted += [Requirement(name) for name in sorted(borrowed) if not is_left_out(name)]
    return lock.Recipe(handler, runtime.SERVER_LOCK, wanted, ORIGIN, preferred, subject.requirements.constraints)


def _requirements_txt(subject: Subject) -> list[Requirement]:
    file = subject.requirements
    if file.findings:
        finding = file.findings[0]
        raise Failure(f"{finding.place}: {finding.problem}", finding.fix, kind=finding.code)
    wanted = []
    for place, requirement in file.wanted:
        if requirement.url:
            problem = f"{place} takes {requirement.name} from an address, which {runtime.SERVER_LOCK} cannot hold."
            raise Failure(problem, "Name a released version, or copy its code into the folder.", kind="address")
        is_installer = subject.private and requirement.name == "uv"
        if not is_installer:
            wanted.append(requirement)
    return wanted


def _imported_from_container(subject: Subject) -> set[str]:
    graph = subject.graph
    modules = {each.top for each in graph.imports if graph.locate(each) is None}
    if "google" in modules:
        modules.add("protobuf")
    return {name for name in CONTAINER.packages if any(provided(module, [name]) for module in modules)}

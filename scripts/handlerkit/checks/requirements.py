"""What `pip install -r requirements.txt` would do to the server's own Python, and whether the lock is current."""

import functools
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.version import Version

from .. import lock
from ..common import runtime
from ..container import CONTAINER
from ..errors import Failure
from ..resolver import NoSolution, Pin, ResolverFailed, resolve
from .finding import Finding
from .pip_file import FILENAME
from .subject import Subject

USE_THE_RUNTIME = (
    "If the handler needs that version, list it under runtime.packages in endpoint.toml and run `handlerkit lock`."
)
# The server's builds differ in these, so a pin that suits one breaks another.
NEVER_PINNED = ("starlette", "huggingface-hub")


def check_requirements(subject: Subject) -> Iterator[Finding]:
    file = subject.requirements
    yield from file.findings
    for place, requirement in file.wanted:
        if requirement.name in CONTAINER.server_packages and not CONTAINER.satisfies(requirement):
            yield _replaces(place, f"`{requirement}`", requirement.name, _may_be_transformers_5(requirement))
        elif requirement.name in NEVER_PINNED and any(each.operator != ">=" for each in requirement.specifier):
            problem = f"`{requirement}` suits this build of the server, but would break another."
            yield Finding("warning", "server-package", place, problem, "Remove the line.")
    if not (rest := _to_resolve(subject)):
        return
    if subject.offline:
        problem = "What these requirements pull in was not resolved, because of --offline."
        yield Finding("unchecked", "requirements", FILENAME, problem, "Run the check with the network.")
        return
    for place, requirement in file.wanted:
        if requirement.url and requirement.name not in CONTAINER.server_packages:
            problem = f"{requirement.name} comes from an address, so what it pulls in is unknown."
            yield Finding("unchecked", "requirements", place, problem, "Name a released version.")
    outcome = resolved(subject)
    if isinstance(outcome, ResolverFailed):
        yield _unresolved(outcome, file.other_index)
        return
    for name, pin in outcome.items():
        if name in CONTAINER.packages and Version(pin.version) != Version(CONTAINER.packages[name]):
            root = _root_cause(name, outcome, rest)
            yield _moved(file.place(root.name), root, name, pin.version)


def resolved(subject: Subject) -> dict[str, Pin] | ResolverFailed:
    """The packages that requirements.txt leads to, as far as the index can say."""
    wanted = tuple(str(each) for each in _to_resolve(subject) if not each.url)
    if subject.offline or not wanted:
        return {}
    return _resolve_once(wanted, tuple(map(str, subject.requirements.constraints)))


def check_lock(subject: Subject) -> Iterator[Finding]:
    handler = subject.bundle.handler
    if not subject.manifest.runtime.packages:
        return
    if not subject.private:
        problem = "runtime.packages is never installed, because handler.py does not use common.endpoint."
        yield Finding("warning", "lock", "endpoint.toml", problem, "Derive EndpointHandler from its Endpoint.")
        return
    fix = f"Run `handlerkit lock {handler.name}` and commit the result."
    try:
        lock.requirements(handler)
        if runtime.LOCK not in subject.bundle.files:
            yield Finding("error", "lock", runtime.LOCK, "The lock is missing.", fix)
        elif reason := lock.staleness(handler):
            yield Finding("error", "lock", runtime.LOCK, f"The lock is stale: {reason}.", fix)
    except Failure as error:
        yield Finding.from_message("error", "manifest", "endpoint.toml", error)
    except ValueError as error:
        yield Finding.from_message("error", "lock", runtime.LOCK, error)


def _to_resolve(subject: Subject) -> list[Requirement]:
    """Those that make pip do something, less the ones that are refused at sight."""
    return [
        each
        for _, each in subject.requirements.wanted
        if (each.extras if CONTAINER.satisfies(each) else each.name not in CONTAINER.server_packages)
    ]


@functools.cache  # A workspace's handlers mostly share one requirements.txt.
def _resolve_once(wanted: tuple[str, ...], constraints: tuple[str, ...]) -> dict[str, Pin] | ResolverFailed:
    installed = "\n".join(f"{name}=={version}" for name, version in CONTAINER.packages.items())
    try:
        # pip keeps an installed version where it fits. A build would run a stranger's code, and may fetch torch.
        return resolve(wanted, constraints=constraints, preferred=installed, options=["--no-build"])
    except ResolverFailed as error:
        return error


def _unresolved(error: ResolverFailed, other_index: bool) -> Finding:
    if "building from source is disabled" in str(error).lower() or "--no-build" in str(error):
        problem = f"A package has no wheel, and `check` builds none. uv says: {error}"
        return Finding("unchecked", "requirements", FILENAME, problem, "Prefer a version that has a wheel.")
    if isinstance(error, NoSolution) and not other_index:
        problem = f"The install would fail, and the server would start without these packages. uv says: {error}"
        return Finding("error", "requirements", FILENAME, problem, "Correct the name or the version.")
    problem = f"The default index did not resolve these requirements. uv says: {error}"
    return Finding("unchecked", "requirements", FILENAME, problem, "Retry, or point UV_INDEX at their index.")


def _root_cause(name: str, pins: dict[str, Pin], roots: list[Requirement]) -> Requirement:
    """Of the lines that lead to a package, the first that moves it by itself."""
    ancestors = [name]
    for current in ancestors:
        ancestors += [each for each in pins[current].needed_by if each in pins and each not in ancestors]
    suspects = [each for each in roots if each.name in ancestors] or roots
    for each in suspects[:-1]:
        alone = _resolve_once((str(each),), ())
        if isinstance(alone, dict) and name in alone and alone[name].version != CONTAINER.packages[name]:
            return each
    return suspects[-1]


def _moved(place: str, root: Requirement, name: str, version: str) -> Finding:
    cause = f"`{root}`" if root.name == name else f"`{root}` pulls in {name} {version}, which"
    return _replaces(place, cause, name, name == "transformers" and Version(version).major >= 5)


def _replaces(place: str, cause: str, name: str, transformers_5: bool) -> Finding:
    problem = f"{cause} replaces the container's {name} {CONTAINER.packages[name]}"
    fix = f"Remove the line, or choose a version that leaves {name} alone. {USE_THE_RUNTIME}"
    if transformers_5:
        problem += " with transformers 5, on which the server dies before it reads the handler."
        return Finding("error", "transformers-5", place, problem, fix)
    if name in CONTAINER.server_packages:
        return Finding("error", "server-package", place, f"{problem}, which the server imports.", fix)
    return Finding("warning", "server-package", place, f"{problem}, which its other packages may rely on.", fix)


def _may_be_transformers_5(requirement: Requirement) -> bool:
    """pip takes the newest version that fits, and a repository's main branch is newer still."""
    if requirement.name != "transformers":
        return False
    if requirement.url:
        return not any(mark in requirement.url for mark in ("@v4.", "/v4.", "transformers-4."))
    named = [each.version.removesuffix(".*") for each in requirement.specifier]
    candidates = [*(each for each in named if each[0].isdigit() and not each.startswith("4")), "5.0.0", "5.999"]
    return any(Version(each).major >= 5 and requirement.specifier.contains(each, True) for each in candidates)

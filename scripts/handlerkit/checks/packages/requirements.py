"""What `pip install -r requirements.txt` would do to the server's own Python, and whether the lock is current."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from packaging.requirements import Requirement
from packaging.version import Version

from ...common import runtime
from ...container import CONTAINER
from ...container.resolver import NoSolution, Pin, ResolverFailed, resolve
from ...errors import Failure
from ...workspace import lock
from ..finding import Finding
from ..subject import Subject
from .pip_file import FILENAME

USE_THE_RUNTIME = (
    "If the handler needs that version, list it under runtime.packages in endpoint.toml and run `handlerkit lock`."
)
# The server's builds differ in these, so a pin that suits one breaks another.
NEVER_PINNED = ("starlette", "huggingface-hub")


def check_requirements(subject: Subject) -> Iterator[Finding]:
    file = subject.requirements
    yield from file.findings
    for place, requirement in file.wanted:
        name = requirement.name
        if name in CONTAINER.server_packages and not CONTAINER.satisfies(requirement):
            change = f"`{requirement}` replaces the container's {name} {CONTAINER.packages[name]}"
            yield _finding(place, change, serious=True, transformers_5=_may_be_transformers_5(requirement))
        elif name in NEVER_PINNED and any(each.operator != ">=" for each in requirement.specifier):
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
    if moved := _moved(outcome):
        yield from _blame(subject, rest, moved)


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
        yield Finding.of("error", "manifest", "endpoint.toml", error)
    except ValueError as error:
        yield Finding.of("error", "lock", runtime.LOCK, error)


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


def _moved(outcome: dict[str, Pin] | ResolverFailed) -> dict[str, str]:
    """The container's packages that would be replaced, with their new versions."""
    pins = outcome if isinstance(outcome, dict) else {}
    present = {name: pin.version for name, pin in pins.items() if name in CONTAINER.packages}
    return {name: new for name, new in present.items() if Version(new) != Version(CONTAINER.packages[name])}


def _blame(subject: Subject, roots: list[Requirement], moved: dict[str, str]) -> Iterator[Finding]:
    """One finding for each line that moves packages by itself; if there is none, one for the lines together."""
    lines = [each for each in roots if not each.url]
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda each: _moved(_resolve_once((str(each),), ())), lines))
    shares = [{name: moved[name] for name in found if name in moved} for found in alone]
    findings = [
        _pulls_in(subject.requirements.place(line.name), f"`{line}`", share)
        for line, share in zip(lines, shares, strict=True)
        if share
    ]
    together = _pulls_in(FILENAME, "This set of requirements", moved)
    yield from findings
    if all(each.severity != together.severity for each in findings):
        yield together


def _pulls_in(place: str, cause: str, moved: dict[str, str]) -> Finding:
    serious = {name: version for name, version in moved.items() if name in CONTAINER.server_packages}
    changes = [f"{name} {new} (from {CONTAINER.packages[name]})" for name, new in (serious or moved).items()]
    transformers_5 = Version(moved.get("transformers", "0")).major >= 5
    return _finding(place, f"{cause} pulls in {', '.join(changes)}", bool(serious), transformers_5)


def _finding(place: str, change: str, serious: bool, transformers_5: bool) -> Finding:
    fix = f"Remove the line, or choose a version that fits the container. {USE_THE_RUNTIME}"
    if transformers_5:
        problem = f"{change}. On transformers 5 the server dies before it reads the handler."
        return Finding("error", "transformers-5", place, problem, fix)
    if serious:
        return Finding("error", "server-package", place, f"{change}, which the server imports.", fix)
    return Finding("warning", "server-package", place, f"{change}, which the container's packages may rely on.", fix)


def _may_be_transformers_5(requirement: Requirement) -> bool:
    """pip takes the newest version that fits, and a repository's main branch is newer still."""
    if requirement.name != "transformers":
        return False
    if requirement.url:
        return not any(mark in requirement.url for mark in ("@v4.", "/v4.", "transformers-4."))
    named = [each.version.removesuffix(".*") for each in requirement.specifier if each.operator != "==="]
    candidates = [*(each for each in named if each[0].isdigit() and not each.startswith("4")), "5.0.0", "5.999"]
    return any(Version(each).major >= 5 and requirement.specifier.contains(each, True) for each in candidates)

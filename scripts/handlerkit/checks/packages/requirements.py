"""What `pip install -r requirements.txt` would do to the server's own Python, and how to get a package safely."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from packaging.requirements import Requirement
from packaging.version import Version

from ...container import CONTAINER, moves
from ...container.resolver import NoSolution, ResolverFailed
from ..finding import Finding
from ..subject import Subject
from .install import FILENAME, breaks_server, effective_lines, lines_that_fit, may_be_transformers_5, resolve_lines

USE_THE_RUNTIME = (
    "If the handler needs that version, derive EndpointHandler from common.endpoint's Endpoint, list the package "
    "under runtime.packages in endpoint.toml, and run `handlerkit lock`."
)
# The server's builds differ in these, so a pin that suits one breaks another.
NEVER_PINNED = ("starlette", "huggingface-hub")
_REHEARSE = "Run `handlerkit rehearse`, which installs it and starts the server."
IN_THE_LOCK = "runtime.packages in endpoint.toml, and run `handlerkit lock`"
ADOPT = f"derive EndpointHandler from common.endpoint's Endpoint, list it under {IN_THE_LOCK}"


def check_requirements(subject: Subject) -> Iterator[Finding]:
    file, install = subject.requirements, subject.install
    yield from file.findings
    for place, requirement in file.wanted:
        yield from _check_line(place, requirement)
    lines = effective_lines(file)
    if not lines:
        return
    if file.builds and not file.other_index:
        problem = f"PyPI has no `+{CONTAINER.torch_build}`, so pip may stop here, and install none of the other lines."
        yield Finding("warning", "requirements", file.builds[0], problem, "Remove that suffix: it is the same build.")
    yield from _unknowns(subject, lines)
    if install.error:
        yield _unresolved(install.error, file.other_index)
    if moves.moved(install.versions):
        yield from _blame(subject, [each for each in lines if not each.url])


def _check_line(place: str, requirement: Requirement) -> Iterator[Finding]:
    name = requirement.name
    pinned = any(each.operator != ">=" for each in requirement.specifier)
    if breaks_server(requirement):
        change = f"`{requirement}` replaces the container's {name} {CONTAINER.packages[name]}"
        yield _error(place, change, requirement, transformers_5=may_be_transformers_5(requirement))
    elif name in NEVER_PINNED and pinned and CONTAINER.satisfies(requirement):
        problem = f"`{requirement}` suits this build of the server, but would break another."
        yield Finding("warning", "server-package", place, problem, "Remove the line.")


def _unknowns(subject: Subject, lines: list[Requirement]) -> Iterator[Finding]:
    place = subject.requirements.place
    if subject.offline:
        problem = "What these requirements pull in was not resolved, because of --offline."
        yield Finding("unchecked", "requirements", FILENAME, problem, "Run the check with the network.")
        return
    for line in lines:
        if line.url:
            problem = f"{line.name} comes from an address, so what it pulls in is unknown."
            yield Finding("unchecked", "requirements", place(line.name), problem, _REHEARSE)
    for name in subject.install.unbuilt:
        problem = f"{name} has no wheel, and `check` builds none, so what it pulls in is unknown."
        yield Finding("unchecked", "requirements", place(name), problem, _REHEARSE)


def _unresolved(error: ResolverFailed, other_index: bool) -> Finding:
    if isinstance(error, NoSolution) and not other_index and "--no-build" not in str(error):
        problem = f"The install would fail, and the server would start without these packages. uv says: {error}"
        return Finding("error", "requirements", FILENAME, problem, "Correct the name or the version.")
    problem = f"The default index did not resolve these requirements. uv says: {error}"
    return Finding("unchecked", "requirements", FILENAME, problem, "Retry, or point UV_INDEX at their index.")


def _blame(subject: Subject, lines: list[Requirement]) -> Iterator[Finding]:
    """One finding for each line that moves packages by itself; if none is as bad, one for the lines together."""
    moved = moves.moved(subject.install.versions)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda line: _moved_by(subject, line), lines))
    findings = []
    for line, names in zip(lines, alone, strict=True):
        share = {name: version for name, version in moved.items() if name in names}
        if share:
            findings.append(_pulls_in(subject, line, share))
    yield from findings
    together = _pulls_in(subject, None, moved)
    if all(each.severity != together.severity for each in findings):
        yield together


def _moved_by(subject: Subject, line: Requirement) -> set[str]:
    if subject.offline or subject.install.error:
        return {line.name}
    return set(moves.moved(resolve_lines([line]).versions))


def _pulls_in(subject: Subject, line: Requirement | None, moved: dict[str, str]) -> Finding:
    """`line` is the cause of the moves, or None for the whole file."""
    place, cause = FILENAME, "This set of requirements"
    if line:
        place, cause = subject.requirements.place(line.name), f"`{line}`"
    untried = [name for name in moves.untried(subject.install.versions) if name in moved]
    in_server = moves.in_server(moved)
    changes = [f"{name} {moved[name]} (from {CONTAINER.packages[name]})" for name in untried or in_server or moved]
    change = f"{cause} pulls in {', '.join(changes)}"
    if untried:
        transformers_5 = Version(moved.get("transformers", "0")).major >= 5
        return _error(place, change, line, transformers_5=transformers_5)
    if not in_server:
        return Finding("warning", "server-package", place, f"{change}, which other packages may rely on.", _REHEARSE)
    fix = _REHEARSE
    if line and line.name not in in_server and lines_that_fit(line) != [str(line)]:
        fix = f"Write {_listed(lines_that_fit(line))} instead, which moves none. Or run `handlerkit rehearse`."
    problem = f"{change}. The server imports that, and has started with such versions."
    return Finding("warning", "server-package", place, problem, fix)


def _working_lines(line: Requirement | None) -> list[str]:
    """What to write in place of a line, for a version near the one it asks for that leaves the server running."""
    if line is None:
        return []
    if line.name not in CONTAINER.server_packages:
        return lines_that_fit(line)
    present = CONTAINER.packages[line.name]
    named = moves.named_versions(line)
    if not named or max(named) >= Version(present):
        return moves.newest_pins(line.name)
    if line.name in NEVER_PINNED:
        return []
    return [f"{line.name}=={present}"]


def _error(place: str, change: str, line: Requirement | None, *, transformers_5: bool) -> Finding:
    fix = f"Remove the line, or choose a version that fits the container. {USE_THE_RUNTIME}"
    working = _working_lines(line)
    if working:
        fix = f"Write {_listed(working)} instead. {USE_THE_RUNTIME}"
    if transformers_5:
        problem = f"{change}. On transformers 5 the server dies before it reads the handler."
        return Finding("error", "transformers-5", place, problem, fix)
    return Finding("error", "server-package", place, f"{change}, with which the server is not known to start.", fix)


def how_to_add(subject: Subject, package: str, *, eager: bool) -> str:
    """`eager` is whether it is imported with handler.py, before the lock applies."""
    if subject.private and not eager:
        return f"Add {package} to {IN_THE_LOCK}."
    lines = [package] if subject.offline else lines_that_fit(Requirement(package))
    if not lines:
        return f"Every version of {package} replaces packages of the server's. So {ADOPT}."
    return f"Add {' and '.join(lines)} to requirements.txt."


def how_to_upgrade(subject: Subject, package: str) -> str:
    if subject.private:
        return f"Name a {package} that has it under {IN_THE_LOCK}."
    lines = _listed(moves.newest_pins(package))
    return f"Put {lines} in requirements.txt, and run `handlerkit rehearse`. For a newer {package} still, {ADOPT}."


def _listed(lines: list[str]) -> str:
    return " and ".join(f"`{line}`" for line in lines)

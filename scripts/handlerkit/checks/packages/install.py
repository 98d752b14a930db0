"""`requirements.txt` as the container's pip reads it, and what that would install, asked of uv."""

import functools
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ...common.files import decode_text
from ...container import CONTAINER, moves
from ...container.resolver import ResolverFailed, resolve
from ...errors import Failure
from ..finding import Finding

FILENAME = "requirements.txt"
INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[=\s]*(\S+)")
ADDRESS = re.compile(r"(?:(?:-e|--editable)[=\s]*)?([\w+]+://\S+|[./]\S*|\S+\.(?:whl|zip|tar\.gz))(?:\s*;.*)?")
OTHER_INDEX = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--no-index")
OTHER_OPTIONS = ("--pre", "--no-binary", "--only-binary", "--require-hashes", "--trusted-host", "--use-feature")
_COMMENT_OR_OPTION = re.compile(r"(^|\s)#.*|\s--(hash|config-settings)[= ]\S+")
_NAME_IN_ADDRESS = re.compile(r"egg=([\w.-]+)|github\.com/[^/]+/([\w-]+)/?(?:\.git|@|#|archive|$)")
MOST_WITHOUT_WHEELS = 12
NO_WHEEL = re.compile(r"Wheels are required for `([\w.-]+)`")


class PipFile:
    def __init__(self, files: Mapping[str, Path]) -> None:
        """`files` are the bundle's, since one file may include another."""
        self.wanted: list[tuple[str, Requirement]] = []  # Each with its place.
        self.constraints: list[Requirement] = []
        self.findings: list[Finding] = []
        self.other_index = False
        self.builds: list[str] = []  # The places that name the container's torch with its build.
        self._files = files
        self._seen: set[str] = set()
        if FILENAME in files:
            self._read(FILENAME, constraining=False)

    @property
    def names(self) -> list[str]:
        return [requirement.name for _, requirement in self.wanted]

    def place(self, package: str) -> str:
        for place, requirement in self.wanted:
            if requirement.name == package:
                return place
        return FILENAME

    def _read(self, name: str, *, constraining: bool) -> None:
        self._seen.add(name)
        try:
            text = decode_text(self._files[name].read_bytes(), name)
        except ValueError as error:
            self.findings.append(Finding.of("error", "requirements", name, error))
            return
        for number, line in _logical_lines(text):
            try:
                self._read_line(name, number, line, constraining)
            except Failure as error:
                problem = f"{error.problem} So pip installs nothing."
                self.findings.append(Finding("error", "requirements", f"{name}:{number}", problem, error.fix))

    def _read_line(self, name: str, number: int, line: str, constraining: bool) -> None:
        include = INCLUDE.fullmatch(line)
        if include:
            option, target = include.groups()
            self._include(name, target, constraining=option in ("-c", "--constraint"))
        elif line.startswith(OTHER_INDEX):
            self.other_index = True
        elif not line.startswith(OTHER_OPTIONS):
            plain = CONTAINER.without_build(line)
            if plain != line:
                self.builds.append(f"{name}:{number}")
            self._add(f"{name}:{number}", _requirement(plain), constraining)

    def _include(self, name: str, target: str, *, constraining: bool) -> None:
        other = posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
        if other not in self._files:
            raise Failure(f"{target} is not in the bundle.", "Copy its lines here.")
        if other not in self._seen:
            self._read(other, constraining=constraining)

    def _add(self, place: str, requirement: Requirement, constraining: bool) -> None:
        if not CONTAINER.applies(requirement):
            return
        if constraining:
            self.constraints.append(requirement)
        else:
            self.wanted.append((place, requirement))


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    joined, first = "", 1
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            joined += line[:-1]
            continue
        content = _COMMENT_OR_OPTION.sub("", joined + line).strip()
        if content:
            yield first, content
        joined, first = "", number + 1


def _requirement(line: str) -> Requirement:
    try:
        requirement = Requirement(_with_a_name(line))
    except InvalidRequirement:
        raise Failure(f"{line[:80]!r} is not a requirement.", "Write it like `name==1.2.3`, one on a line.") from None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def _with_a_name(line: str) -> str:
    """A bare address names no package, but its last part nearly always does."""
    address = ADDRESS.fullmatch(line)
    if not address:
        return line
    url = address[1]
    named = _NAME_IN_ADDRESS.search(url)
    if named:
        name = named[1] or named[2]
    else:
        last_part = url.rstrip("/").rpartition("/")[2]
        name = re.split(r"-\d|[.@#]", last_part)[0] or "local-package"
    if "://" not in url:
        url = f"file:///{url}"
    return f"{name} @ {url}"


@dataclass(frozen=True)
class Install:
    versions: dict[str, str] = field(default_factory=dict)
    # Packages that have no wheel. A build would run a stranger's code, so what they pull in is unknown.
    unbuilt: tuple[str, ...] = ()
    error: ResolverFailed | None = None


def predict(file: PipFile, *, offline: bool) -> Install:
    """Offline, or without an answer from the index, only the lines for the server's own packages are followed."""
    lines = effective_lines(file)
    install = Install() if offline else resolve_lines(lines, _constraints(file))
    if not offline and not install.error:
        return install
    guesses = {each.name: moves.newest_tolerated(each) for each in lines if not CONTAINER.satisfies(each)}
    return Install({name: version for name, version in guesses.items() if version}, error=install.error)


def effective_lines(file: PipFile) -> list[Requirement]:
    """The lines that make pip install something, except those that plainly break the server."""
    lines = [each for _, each in file.wanted if each.extras or not CONTAINER.satisfies(each)]
    return [each for each in lines if not breaks_server(each)]


def breaks_server(requirement: Requirement) -> bool:
    """Whether the line alone shows that, with no need to resolve it."""
    if requirement.name not in CONTAINER.server_packages or CONTAINER.satisfies(requirement):
        return False
    return may_be_transformers_5(requirement) or moves.newest_tolerated(requirement) is None


def may_be_transformers_5(requirement: Requirement) -> bool:
    """pip takes the newest version that fits, and a repository's main branch is newer still."""
    if requirement.name != "transformers":
        return False
    if requirement.url:
        return not any(mark in requirement.url for mark in ("@v4.", "/v4.", "transformers-4."))
    candidates = [str(each) for each in moves.named_versions(requirement) if each.major >= 5]
    return any(requirement.specifier.contains(each, prereleases=True) for each in [*candidates, "5.0.0", "5.999"])


def resolve_lines(
    lines: Iterable[Requirement], constraints: Iterable[Requirement | str] = (), unbuilt: Iterable[str] = ()
) -> Install:
    wanted = tuple(str(each) for each in lines if not each.url)
    if not wanted:
        return Install()
    return _resolve_once(wanted, tuple(map(str, constraints)), tuple(unbuilt))


def is_avoided(package: str, file: PipFile, install: Install) -> bool:
    """Whether uv went back to older versions to do without a package that has no wheel, where pip would build it."""
    lines = effective_lines(file)
    freed = resolve_lines(lines, _constraints(file), unbuilt=[package]).versions
    return any(freed[each.name] != install.versions.get(each.name) for each in lines if each.name in freed)


def lines_that_fit(line: Requirement) -> list[str]:
    """Lines that install a package and move none of the server's, or at least let it start. Empty if none do."""
    newest = resolve_lines([line]).versions
    if not moves.in_server(newest):
        return [str(line)]
    unmoved = {name: f"{name}=={CONTAINER.packages[name]}" for name in CONTAINER.server_packages}
    version = resolve_lines([line], unmoved.values()).versions.get(canonicalize_name(line.name))
    if version is None and moves.untried(newest):
        return []
    if version is None:
        return [str(line)]
    pinned = Requirement(str(line))
    pinned.specifier = SpecifierSet(f"=={version}")
    still_moved = moves.in_server(resolve_lines([pinned]).versions)  # By what it depends on.
    return [str(pinned), *(unmoved[name] for name in still_moved)]


def _constraints(file: PipFile) -> list[str]:
    """A line that the container satisfies installs nothing, but keeps the other lines from moving that package."""
    kept = [f"{each.name}{each.specifier}" for _, each in file.wanted if CONTAINER.satisfies(each)]
    return [*map(str, file.constraints), *kept]


@functools.cache  # A workspace's handlers mostly share one requirements.txt.
def _resolve_once(wanted: tuple[str, ...], constraints: tuple[str, ...], without_wheels: tuple[str, ...]) -> Install:
    # pip keeps an installed version where it fits.
    installed = "\n".join(f"{name}=={version}" for name, version in CONTAINER.packages.items())
    unbuilt = list(without_wheels)
    while True:
        try:
            pins = resolve(
                wanted, constraints=constraints, preferred=installed, excluded=unbuilt, options=["--no-build"]
            )
            versions = {name: pin.version for name, pin in pins.items()}
            return Install(versions, tuple(name for name in unbuilt if name not in CONTAINER.packages))
        except ResolverFailed as error:
            more = [name for name in NO_WHEEL.findall(str(error)) if name not in unbuilt]
            if not more or len(unbuilt) >= MOST_WITHOUT_WHEELS:
                return Install(unbuilt=tuple(unbuilt), error=error)
            unbuilt += more

"""What `pip install -r requirements.txt` would install in the container, asked of uv, which installs nothing."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ...container import CONTAINER, moves
from ...container.resolver import Pin, ResolverFailed, resolve
from .pip_file import PipFile

MOST_WITHOUT_WHEELS = 12
NO_WHEEL = re.compile(r"Wheels are required for `([\w.-]+)`")


@dataclass(frozen=True)
class Install:
    pins: dict[str, Pin] = field(default_factory=dict)
    # Packages that have no wheel. A build would run a stranger's code, so what they pull in is unknown.
    unbuilt: tuple[str, ...] = ()
    error: ResolverFailed | None = None

    @property
    def versions(self) -> dict[str, str]:
        return {name: pin.version for name, pin in self.pins.items()}


def predict(file: PipFile, *, offline: bool) -> Install:
    """Offline, or without an answer from the index, only the lines for the server's own packages are followed."""
    lines = effective_lines(file)
    install = Install()
    if not offline:
        install = resolve_lines(lines, _constraints(file))
    if not offline and not install.error:
        return install
    guesses = {each.name: moves.newest_tolerated(each) for each in lines if not CONTAINER.satisfies(each)}
    return Install({name: Pin(version) for name, version in guesses.items() if version}, error=install.error)


def effective_lines(file: PipFile) -> list[Requirement]:
    """Those that make pip do something, less the ones that are refused at sight."""
    lines = [each for _, each in file.wanted if each.extras or not CONTAINER.satisfies(each)]
    return [each for each in lines if not refused_at_sight(each)]


def refused_at_sight(requirement: Requirement) -> bool:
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
    """Lines that install a package and leave the server's own alone, or failing that, running. Else there are none."""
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
            return Install(pins, tuple(name for name in unbuilt if name not in CONTAINER.packages))
        except ResolverFailed as error:
            more = [name for name in NO_WHEEL.findall(str(error)) if name not in unbuilt]
            if not more or len(unbuilt) >= MOST_WITHOUT_WHEELS:
                return Install(unbuilt=tuple(unbuilt), error=error)
            unbuilt += more

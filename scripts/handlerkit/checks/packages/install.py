"""What `pip install -r requirements.txt` would install in the container, asked of uv, which installs nothing."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from packaging.requirements import Requirement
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
        install = resolve_lines(lines, file.constraints)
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


def resolve_lines(lines: Iterable[Requirement], constraints: Iterable[Requirement | str] = ()) -> Install:
    wanted = tuple(str(each) for each in lines if not each.url)
    if not wanted:
        return Install()
    return _resolve_once(wanted, tuple(map(str, constraints)))


def line_that_fits(package: str) -> str | None:
    """A line that installs the package and leaves the server's own alone. None if no version does."""
    requirement = Requirement(package)
    newest = resolve_lines([requirement])
    if newest.error or not moves.untried(newest.versions):
        return package
    unmoved = [f"{name}=={CONTAINER.packages[name]}" for name in CONTAINER.server_packages]
    version = resolve_lines([requirement], unmoved).versions.get(canonicalize_name(requirement.name))
    if version is None:
        return None
    return f"{package}=={version}"


@functools.cache  # A workspace's handlers mostly share one requirements.txt.
def _resolve_once(wanted: tuple[str, ...], constraints: tuple[str, ...]) -> Install:
    # pip keeps an installed version where it fits.
    installed = "\n".join(f"{name}=={version}" for name, version in CONTAINER.packages.items())
    unbuilt: list[str] = []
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

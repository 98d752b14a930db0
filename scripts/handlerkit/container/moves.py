"""Which of the container's packages pip would replace, and whether the server starts afterwards."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from .facts import CONTAINER


@dataclass(frozen=True)
class Tolerated:
    """A range of versions of a package with which the server starts, provided that the `needs` hold too."""

    package: str
    lowest: str
    highest: str
    needs: Sequence[str] = ()

    def covers(self, version: Version) -> bool:
        return Version(self.lowest) <= version <= Version(self.highest)

    def holds(self, versions: Mapping[str, str]) -> bool:
        has_needs = all(versions[each.name] in each.specifier for each in map(Requirement, self.needs))
        return has_needs and self.covers(Version(versions[self.package]))


def moved(versions: Mapping[str, str]) -> dict[str, str]:
    """Those of `versions` that replace another version in the container."""
    present = {name: version for name, version in versions.items() if name in CONTAINER.packages}
    return {name: new for name, new in present.items() if Version(new) != Version(CONTAINER.packages[name])}


def in_server(versions: Mapping[str, str]) -> list[str]:
    """The server's packages that `versions` would move."""
    return [name for name in moved(versions) if name in CONTAINER.server_packages]


def untried(versions: Mapping[str, str]) -> list[str]:
    """The server's packages that `versions` would move to a version with which it is not known to start."""
    after = {**CONTAINER.packages, **versions}
    return [name for name in in_server(versions) if not any(each.holds(after) for each in _ranges(name))]


def newest_tolerated(requirement: Requirement) -> str | None:
    """The newest version that both the requirement and the server take, as far as can be told without an index."""
    if requirement.url:
        return None
    candidates = []
    for tolerated in _ranges(requirement.name):
        versions = [Version(tolerated.lowest), Version(tolerated.highest), *named_versions(requirement)]
        candidates += [each for each in versions if tolerated.covers(each) and each in requirement.specifier]
    return str(max(candidates)) if candidates else None


def newest_pins(package: str) -> list[str]:
    """The lines for requirements.txt that move a server's package as far as it is known to go."""
    ranges = _ranges(package)
    if not ranges:
        return []
    newest = max(ranges, key=lambda each: Version(each.highest))
    pins = [f"{package}=={newest.highest}"]
    for need in map(Requirement, newest.needs):
        pins.append(f"{need.name}=={newest_tolerated(need)}")
    return pins


def named_versions(requirement: Requirement) -> list[Version]:
    versions = []
    for clause in requirement.specifier:
        with contextlib.suppress(InvalidVersion):  # `===` takes any text.
            versions.append(Version(clause.version.removesuffix(".*")))
    return versions


def _ranges(package: str) -> list[Tolerated]:
    return [Tolerated(**entry) for entry in CONTAINER.tolerated if entry["package"] == package]

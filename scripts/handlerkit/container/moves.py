"""Which of the container's packages pip would replace, and whether the server starts afterwards."""

import contextlib
from collections.abc import Mapping

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from .facts import CONTAINER, Tolerated


def moved(versions: Mapping[str, str]) -> dict[str, str]:
    """Those of `versions` that replace another version in the container."""
    present = {name: version for name, version in versions.items() if name in CONTAINER.packages}
    return {name: new for name, new in present.items() if Version(new) != Version(CONTAINER.packages[name])}


def in_server(versions: Mapping[str, str]) -> list[str]:
    """The server's packages that `versions` would move."""
    return [name for name in moved(versions) if name in CONTAINER.server_packages]


def untried(versions: Mapping[str, str]) -> list[str]:
    """The server's packages that `versions` would move to where it is not known to start."""
    after = {**CONTAINER.packages, **versions}
    return [name for name in in_server(versions) if not any(_holds(each, after) for each in _ranges(name))]


def newest_tolerated(requirement: Requirement) -> str | None:
    """The newest version that both the requirement and the server take, as far as can be told without an index."""
    if requirement.url:
        return None
    candidates = []
    for tolerated in _ranges(requirement.name):
        versions = [Version(tolerated.lowest), Version(tolerated.highest), *named_versions(requirement)]
        candidates += [each for each in versions if tolerated.covers(each) and each in requirement.specifier]
    if not candidates:
        return None
    return str(max(candidates))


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


def _holds(tolerated: Tolerated, versions: Mapping[str, str]) -> bool:
    if not tolerated.covers(Version(versions[tolerated.package])):
        return False
    return all(versions[each.name] in each.specifier for each in map(Requirement, tolerated.needs))

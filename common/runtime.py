"""Whether the host's packages fit, and the private folder of packages for when they do not."""

from collections.abc import Iterable
from importlib import metadata
from pathlib import Path


def unmet(packages: Iterable[str]) -> list[str]:
    """The requirements that this interpreter's packages do not satisfy."""
    try:
        from packaging.requirements import Requirement
    except ImportError:
        return list(packages)

    def fits(text: str) -> bool:
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate():
            return True
        try:
            return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
        except metadata.PackageNotFoundError:
            return False

    return [text for text in packages if not fits(text)]


def install(folder: Path, cache: str | None) -> Path:
    """Install `folder/runtime.lock`, once, and return the folder of packages."""
    raise NotImplementedError

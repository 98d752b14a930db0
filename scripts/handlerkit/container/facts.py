"""The default container's Python and packages, read from `container.toml`."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..errors import Failure

DATA_FILE = Path(__file__).with_name("container.toml")


@dataclass(frozen=True)
class Container:
    python: str
    platform: str
    server_imports: list[str]
    server_packages: list[str]
    built_against: dict[str, list[str]]
    packages: dict[str, str]

    def applies(self, requirement: Requirement) -> bool:
        """Whether the requirement's marker holds in the container, whatever this machine is."""
        environment = {
            "python_version": self.python,
            "python_full_version": f"{self.python}.0",
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_release": "6.0",  # The host's kernel, which is unknown. This machine's must not stand in.
            "platform_machine": self.platform.partition("-")[0],
        }
        try:
            return requirement.marker is None or requirement.marker.evaluate(environment)
        except (KeyError, ValueError):
            raise Failure(
                f"The marker `{requirement.marker}` of {requirement.name} cannot be evaluated.",
                'Compare a variable, without quotes, with a value, as in `sys_platform == "linux"`.',
                kind="marker",
            ) from None

    def satisfies(self, requirement: Requirement) -> bool:
        version = self.packages.get(canonicalize_name(requirement.name))
        return version is not None and not requirement.url and requirement.specifier.contains(version, prereleases=True)


CONTAINER = Container(**tomllib.loads(DATA_FILE.read_text(encoding="utf-8")))

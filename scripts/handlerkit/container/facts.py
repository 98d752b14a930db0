"""The default container's Python, packages and exported names, read from `container.toml` and `exports.toml`."""

import functools
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..errors import Failure

DATA_FILE = Path(__file__).with_name("container.toml")
EXPORTS_FILE = Path(__file__).with_name("exports.toml")
TORCH = ("torch", "torchaudio", "torchvision")
# What the server's download skips. Meant for other frameworks' weights, and matched against the whole path.
SKIPPED = ("tf*", "flax*", "rust*", "*onnx*", "*openvino*", "*mlmodel", "*tflite", "*tar.gz", "*ckpt")
SKIPPED_BESIDE_SAFETENSORS = "pytorch*"


@dataclass(frozen=True)
class Container:
    python: str
    platform: str
    torch_build: str
    server_imports: list[str]
    server_packages: list[str]
    built_against: dict[str, list[str]]
    packages: dict[str, str]
    server_names: dict[str, list[str]]
    tolerated: list[dict[str, Any]]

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

    def without_build(self, text: str) -> str:
        """Rewrite `torch==2.5.1+cu124` as `torch==2.5.1`, the same build. Likewise torchvision and torchaudio."""
        for name in TORCH:
            pin = rf"(?<![\w.-])({name}[ \t]*===?[ \t]*{re.escape(self.packages[name])})\+{self.torch_build}(?![\w.-])"
            text = re.sub(pin, r"\1", text, flags=re.IGNORECASE)
        return text

    def satisfies(self, requirement: Requirement) -> bool:
        version = self.packages.get(canonicalize_name(requirement.name))
        return version is not None and not requirement.url and requirement.specifier.contains(version, prereleases=True)

    def not_downloaded(self, files: Collection[str]) -> set[str]:
        patterns = list(SKIPPED)
        if any(name.endswith("safetensors") for name in files):
            patterns.append(SKIPPED_BESIDE_SAFETENSORS)
        return {name for name in files if any(fnmatchcase(name, pattern) for pattern in patterns)}


CONTAINER = Container(**tomllib.loads(DATA_FILE.read_text(encoding="utf-8")))


@functools.cache
def exports() -> dict[str, frozenset[str]]:
    """The public names and submodules of the container's libraries that handlers import most."""
    lists = tomllib.loads(EXPORTS_FILE.read_text(encoding="utf-8"))
    return {module: frozenset(names.split()) for module, names in lists.items()}


def is_returned_error(reply: Any) -> bool:
    """Hand-written handlers return their errors, and the server sends those with status 200."""
    items = reply if isinstance(reply, list) else [reply]
    return any(isinstance(item, dict) and item.get("error") for item in items)

"""`runtime.lock` and `server.lock`: hashed requirements files, with a header that shows when one is stale."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..common.hosting import runtime
from ..container.facts import CONTAINER, TORCH
from ..container.resolver import NoSolution, Pin, ResolverFailed, parse_pins, resolve
from ..errors import Failure
from .handlers import Handler, real_path

# What to leave to the host, best first. Its torch saves gigabytes, and its compiled packages all fit its numpy.
HOST_CHOICES: tuple[tuple[str, ...], ...] = ((*TORCH, "numpy"), TORCH, ())


@dataclass(frozen=True)
class Recipe:
    """What one of a handler's locks is resolved from."""

    handler: Handler
    filename: str
    wanted: list[Requirement]
    origin: str  # Where `wanted` comes from, for the header and for messages.
    preferred: dict[str, Pin] = field(default_factory=dict)  # Kept where they fit, even over the present lock's.
    constraints: list[Requirement] = field(default_factory=list)

    def resolve(self, *, upgrade: bool = False) -> str:
        """The lock's text. The versions in the present lock are kept where they still fit, unless `upgrade`."""
        previous = locked_pins(self.handler, self.filename)  # Even for an upgrade, since it refuses a newer format.
        if upgrade:
            previous = {}
        resolved, host = _resolve(self, _render(previous | self.preferred))
        pins = _without_host(resolved, [each.name for each in self.wanted], host)
        body = _render(pins)
        header = {
            "format": str(runtime.FORMAT),
            "python": CONTAINER.python,
            "host": " ".join(sorted(set(host) & set(resolved))),
            "hide": " ".join(_modules_to_hide(pins)),
            "inputs": self._inputs_digest(),
            "checksum": _digest(body),
        }
        lines = [f"# {key}: {value}".rstrip() for key, value in header.items()]
        return "\n".join([f"# Written by `handlerkit lock` from {self.origin}.", *lines, body])

    def staleness(self) -> str | None:
        """Why the lock must be written again, found without the network. None if it is current."""
        header, body = runtime.read_lock(self.handler.folder, self.filename)
        if header.get("inputs") != self._inputs_digest():
            changed = f"{self.origin} or the container has changed since it was written"
            lacking = {canonicalize_name(each.name) for each in self.wanted} - {*parse_pins(body), *HOST_CHOICES[0]}
            return f"{changed}, and it lacks {', '.join(sorted(lacking))}" if lacking else changed
        if header.get("checksum") != _digest(body):
            return "it was edited, merged or cut short after it was written"
        return None

    def _inputs_digest(self) -> str:
        host = {name: CONTAINER.packages[name] for name in HOST_CHOICES[0]}
        inputs = [sorted(set(map(str, [*self.wanted, *self.constraints]))), CONTAINER.python, CONTAINER.platform, host]
        if self.preferred:
            inputs.append({name: pin.version for name, pin in sorted(self.preferred.items())})
        return _digest(json.dumps(inputs))


def requirements(handler: Handler) -> list[Requirement]:
    """The manifest's packages, as far as they apply in the container."""
    found = []
    for text in handler.manifest.runtime.packages:
        where = f"{handler.name}'s runtime.packages has {text!r}"
        try:
            requirement = Requirement(CONTAINER.without_build(text))
        except InvalidRequirement:
            raise Failure(f"{where}, which is not a requirement.", "Write it like 'transformers==5.18.0'.") from None
        if requirement.url:
            raise Failure(f"{where}, but a lock holds no addresses.", "Name a released version.")
        requirement.name = canonicalize_name(requirement.name)
        found.append(requirement)
    return list(filter(CONTAINER.applies, found))


def runtime_recipe(handler: Handler) -> Recipe:
    return Recipe(handler, runtime.LOCK, requirements(handler), "runtime.packages in endpoint.toml")


def locked_pins(handler: Handler, filename: str) -> dict[str, Pin]:
    """Empty for a lock that cannot be read. One that was edited or cut gives only its versions.

    uv keeps the hashes that it is given, and those may then be broken or too few.
    """
    try:
        header, body = runtime.read_lock(handler.folder, filename)
    except runtime.NewerLock:
        raise
    except ValueError:
        return {}
    pins = parse_pins(body)
    if header.get("checksum") == _digest(body):
        return pins
    return {name: Pin(pin.version) for name, pin in pins.items()}


def write_if_changed(path: Path, data: bytes) -> str:
    """All or nothing. Returns what was done: "wrote" or "kept"."""
    path = real_path(path)  # A link stays a link.
    if path.is_file() and path.read_bytes() == data:
        return "kept"
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(data)
    draft.replace(path)
    return "wrote"


def _modules_to_hide(pins: dict[str, Pin]) -> list[str]:
    """The container's modules that were built against a package that the lock replaces, unless it replaces them too."""
    broken: set[str] = set()
    for package, modules in CONTAINER.built_against.items():
        if package in pins:
            broken.update(modules)
    replaced = {"sklearn" if name == "scikit-learn" else name for name in pins}
    return sorted(broken - replaced)


def _resolve(recipe: Recipe, preferred: str) -> tuple[dict[str, Pin], tuple[str, ...]]:
    wanted = [str(each) for each in recipe.wanted]
    for host in HOST_CHOICES:
        limits = [f"{name}=={CONTAINER.packages[name]}" for name in host]
        limits += map(str, recipe.constraints)
        try:
            pins = resolve(wanted, constraints=limits, preferred=preferred, options=["--generate-hashes"])
            break
        except ResolverFailed as error:
            problem = f"{recipe.handler.name}'s packages were not resolved. uv says: {error}"
            if not isinstance(error, NoSolution):
                raise Failure(problem, "See that uv can reach its index.") from None
            if not host:  # The last choice.
                raise Failure(problem, f"Correct {recipe.origin}.") from None
    unhashed = [name for name, pin in pins.items() if not pin.hashes]
    if unhashed:
        raise Failure(f"The index gives no hashes for {', '.join(unhashed)}.", "Lock against one that does.")
    return pins, host


def _without_host(pins: dict[str, Pin], roots: Iterable[str], host: tuple[str, ...]) -> dict[str, Pin]:
    """Drop the host's packages and whatever only they need, such as CUDA's libraries."""
    kept: set[str] = set()
    added = set(roots) - set(host)
    while added:
        kept |= added
        needed = {name for name, pin in pins.items() if added.intersection(pin.needed_by)}
        added = needed - kept - set(host)
    return {name: pin for name, pin in pins.items() if name in kept}


def _render(pins: dict[str, Pin]) -> str:
    lines = []
    for name, pin in sorted(pins.items()):
        parts = [f"{name}=={pin.version}", *(f"--hash={each}" for each in pin.hashes)]
        lines.append(" \\\n    ".join(parts) + "\n")
    return "".join(lines)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

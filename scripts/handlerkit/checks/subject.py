"""A handler under check: its bundle, read once for all the checks."""

import ast
import warnings
from dataclasses import dataclass
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..common.hosting import runtime
from ..common.manifest import Manifest
from ..container import CONTAINER, moves
from ..container.resolver import parse_pins
from ..errors import Failure
from ..workspace.bundle import Bundle
from ..workspace.imports import ImportGraph
from ..workspace.lock import requirements
from .code.reading import Call, Module, read_modules
from .packages.install import Install, PipFile, predict


@dataclass
class Subject:
    bundle: Bundle
    manifest: Manifest
    offline: bool = False
    demo: bool = False
    repo: str | None = None  # The handler's own Hub repo, if it exists and can be read.

    @cached_property
    def parsed(self) -> dict[str, ast.Module | SyntaxError]:
        return {name: _parse(path.read_bytes()) for name, path in self.bundle.files.items() if name.endswith(".py")}

    @cached_property
    def trees(self) -> dict[str, ast.Module]:
        return {name: tree for name, tree in self.parsed.items() if isinstance(tree, ast.Module)}

    @cached_property
    def graph(self) -> ImportGraph:
        return ImportGraph(self.trees, list(self.bundle.files))

    @cached_property
    def reached(self) -> dict[str, ast.Module]:
        """handler.py and the files that it leads to. A training script beside them never runs."""
        return {name: tree for name, tree in self.trees.items() if name in self.graph.reached}

    @cached_property
    def modules(self) -> list[Module]:
        """The author's code that runs on the endpoint, without the `common/` that was vendored for it."""
        own = [name for name in self.reached if not self.bundle.files[name].is_relative_to(self.bundle.handler.common)]
        return read_modules({name: self.graph.trees[name] for name in own})

    @cached_property
    def calls(self) -> list[Call]:
        return [call for module in self.modules for call in module.calls(module.tree)]

    @cached_property
    def requirements(self) -> PipFile:
        return PipFile(self.bundle.files)

    @cached_property
    def install(self) -> Install:
        return predict(self.requirements, offline=self.offline)

    @cached_property
    def repo_listing(self) -> list[str] | None:
        """The files that the Hub repo adds to the bundle's. None if there is no repo, or it cannot be read."""
        if not self.repo or self.offline:
            return None
        from ..hub import Hub  # Here, since most checks have no need of the Hub client, which is slow to import.
        from ..hub.receipt import lasting_files

        try:
            return lasting_files(Hub(), self.repo)[1]
        except Failure:
            return None

    @property
    def repo_files(self) -> list[str]:
        return self.repo_listing or []

    @property
    def private(self) -> bool:
        """Whether it runs in a private runtime: it lists packages, and has the code that installs them."""
        return bool(self.manifest.runtime.packages) and self.bundle.handler_uses("common/hosting/runtime.py")

    @cached_property
    def hosts(self) -> list[Manifest]:
        """The endpoint and its stages, except those on vLLM, which runs none of the bundle's code or packages."""
        endpoints = [self.manifest, *map(self.manifest.staged, self.manifest.stages)]
        return [each for each in endpoints if each.deploy.server != "vllm"]

    @cached_property
    def packages(self) -> dict[str, SpecifierSet]:
        """What the manifest asks of the private runtime."""
        try:
            return {each.name: each.specifier for each in requirements(self.bundle.handler)} if self.private else {}
        except Failure:  # The lock's own check reports it.
            return {}

    @cached_property
    def locked(self) -> dict[str, str]:
        """The versions that the private runtime puts in front of the container's."""
        try:
            pins = parse_pins(runtime.read_lock(self.bundle.handler.folder)[1]) if self.private else {}
        except ValueError:  # The lock's own check reports it.
            return {}
        return {name: pin.version for name, pin in pins.items()}

    def has(self, package: str) -> bool:
        """Whether the handler's model would find the package."""
        in_server = (*CONTAINER.packages, *self.requirements.names, *self.install.versions)
        return package in (*in_server, *self.packages, *self.locked)

    def version(self, package: str) -> Version:
        """The version of one of the container's packages that the handler's model would run on."""
        in_server = self.install.versions.get(package, CONTAINER.packages[package])
        if self.private and not self.locked:  # No lock yet, so the manifest's own bound is the best guess.
            bounds = [each.version for each in self.packages.get(package, ()) if each.operator in ("==", ">=", "~=")]
            return max(Version(each.removesuffix(".*")) for each in [*bounds, in_server])
        return Version(self.locked.get(package, in_server))

    def has_unknown_version(self, package: str) -> bool:
        """Whether requirements.txt replaces the package, with a version that was not resolved."""
        lines = [each for _, each in self.requirements.wanted if each.name == package]
        return package not in self.install.versions and not all(map(CONTAINER.satisfies, lines))

    def replaces(self, package: str) -> bool:
        """Whether the server would have another version of the package than the container's."""
        return self.has_unknown_version(package) or package in moves.moved(self.install.versions)


def _parse(source: bytes) -> ast.Module | SyntaxError:
    major, minor = map(int, CONTAINER.python.split("."))
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, feature_version=(major, minor))
            compile(source, "", "exec", dont_inherit=True)  # Finds what the parser lets by, such as a stray `return`.
    except SyntaxError as error:
        return error
    except (ValueError, RecursionError) as error:
        return SyntaxError(str(error))
    return tree

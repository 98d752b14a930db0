"""Whether every import that the handler reaches would work on the endpoint."""

import ast
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...common.hosting import runtime
from ...container import CONTAINER
from ...workspace.imports import Import
from ..finding import Finding, Severity
from ..packages.import_names import STANDARD_LIBRARY, is_known, known_providers, provided
from ..packages.install import is_avoided
from ..packages.requirements import IN_THE_LOCK, how_to_add
from ..subject import Subject
from .calls import EXTENDS_SYS_PATH

# The names that a model's own code has, which lies beside its weights in the Hub repo.
_MODEL_CODE = re.compile(r"(modell?ing|configuration|tokenization|(image_|video_)?processing|feature_extraction)_\w+")


def check_imports(subject: Subject) -> Iterator[Finding]:
    graph = subject.graph
    missing: dict[str, list[Import]] = {}
    for each in graph.imports:
        if each.optional:
            continue
        path = graph.locate(each)
        if each.level > each.file.count("/"):
            yield _relative(each)
        elif path is not None:
            yield from _own_module(subject, each, path)
        elif each.top not in STANDARD_LIBRARY and not _is_installed(subject, each):
            missing.setdefault(each.top, []).append(each)
    for imports in missing.values():
        first = min(imports, key=lambda each: not each.eager)  # The fix for an eager import fixes the others too.
        finding = _missing_package(subject, first)
        more = len({each.place for each in imports}) - 1
        if more:
            finding = replace(finding, problem=f"{finding.problem} It is imported in {more} more place(s).")
        yield finding


def _relative(each: Import) -> Finding:
    names = ", ".join(each.names)
    absolute = f"import {names}"
    if each.module:
        absolute = f"from {each.module} {absolute}"
    problem = "A relative import fails here, because the server does not load the repo as a package."
    return Finding("error", "relative-import", each.place, problem, f"Write `{absolute}`.")


def _own_module(subject: Subject, each: Import, path: str) -> Iterator[Finding]:
    if not each.level and (each.top in STANDARD_LIBRARY or provided(each.top, CONTAINER.packages)):
        if path == each.module.replace(".", "/"):
            yield _shadowed(subject, each.top, each.place)
        return
    for name in [path, *_submodules_named(subject, path, each.names)]:
        if not subject.graph.exists(name) and not _in_repo(subject, name):
            problem = f"It imports {name.replace('/', '.')}, but the bundle has no {name}.py."
            yield Finding("error", "missing-module", each.place, problem, "Add that file, or correct the import.")


def _submodules_named(subject: Subject, path: str, names: tuple[str, ...]) -> list[str]:
    """Those of `from package import names` that the package does not define, and so must be modules."""
    source = subject.graph.source(path)
    if path not in subject.graph.folders or (source and source not in subject.trees):
        return []
    bound = _bound_names(subject.trees[source]) if source else set()
    if bound & {"*", "__getattr__"}:
        return []
    return [posixpath.join(path, name) for name in names if name not in bound and name != "*"]


def _shadowed(subject: Subject, top: str, place: str) -> Finding:
    if subject.graph.source(top) is None:
        problem = f"{top}/ has no __init__.py, so the container's own {top} is imported instead."
        return Finding("error", "shadowed-module", place, problem, "Rename the folder, and add an __init__.py.")
    severity: Severity = "warning"
    has = "may have"
    if provided(top, CONTAINER.server_packages):
        severity, has = "error", "has"
    problem = f"The bundle's {top} has the name of a module that the server {has} imported already, which would win."
    return Finding(severity, "shadowed-module", place, problem, "Rename yours.")


def _bound_names(tree: ast.Module) -> set[str]:
    aliases = [node for node in ast.walk(tree) if isinstance(node, ast.alias)]
    names = {getattr(node, "id", None) or getattr(node, "name", "") for node in ast.walk(tree)}
    return names | {alias.asname for alias in aliases if alias.asname}


def _is_installed(subject: Subject, each: Import) -> bool:
    dotted = ".".join([each.module, *each.names])
    if dotted == "google" or dotted.startswith("google.protobuf"):
        return True
    packages = {*CONTAINER.packages, *subject.requirements.names, *subject.install.versions, *subject.install.unbuilt}
    if each.eager:
        return _among(each.top, packages)
    if subject.private and runtime.LOCK not in subject.bundle.files:
        return True  # That is reported, and what the lock would bring is unknown.
    if "torch" in subject.locked:  # Its own torch hides the container's torchvision.
        packages -= set(CONTAINER.built_against["torch"])
    return _among(each.top, {*packages, *subject.locked, *subject.packages})


def _missing_package(subject: Subject, each: Import) -> Finding:
    module, place = each.top, each.place
    if _among(module, {*subject.locked, *subject.packages}):
        problem = f"{module} is imported with handler.py, in the server's process, which lacks the lock's packages."
        return Finding("error", "undeclared-import", place, problem, "Import it from `load`, as model.py is.")
    if _in_repo(subject, module):
        problem = f"{module} is in {subject.repo}, not in the bundle, so its own imports were not followed."
        return Finding("info", "missing-module", place, problem)
    left_out = _left_out(subject, module)
    if left_out:
        problem = f"It imports {module}, but {left_out} is not part of the bundle."
        return Finding("error", "missing-module", place, problem, "Move that code into a file that is shipped.")

    providers = known_providers(module)
    if not providers and _may_be_in_repo(subject, module):
        problem = f"{module} is not in the bundle. It may be in the Hub repo, which was not read."
        return Finding("unchecked", "missing-module", place, problem, "Give --repo ID, with a token that may read it.")
    if not subject.offline and is_avoided((providers or [module])[0], subject.requirements, subject.install):
        problem = f"{module} seems to come with the newest version of a requirement, but has no wheel to look into."
        return Finding("unchecked", "requirements", place, problem, "Run `handlerkit rehearse`.")
    maybe = _may_provide(subject, known=bool(providers))
    if maybe:
        problem = f"Nothing declared is known to provide {module}, though {' or '.join(maybe[:3])} might."
        fix = "Declare its package, or run `handlerkit rehearse` to find out."
        return Finding("warning", "undeclared-import", place, problem, fix)
    problem = f"It imports {module}, which is not in the container, not declared, and not a file of the bundle."
    fix = f"If it is your own module, put {module}.py in the handler's folder."
    if providers:
        fix = f"{how_to_add(subject, providers[0], eager=each.eager)} {fix}"
    elif subject.private and not each.eager:
        fix = f"Add its package to {IN_THE_LOCK}. {fix}"
    else:
        fix = f"Add its package to requirements.txt. {fix}"
    return Finding("error", "undeclared-import", place, problem, fix)


def _in_repo(subject: Subject, path: str) -> bool:
    modules = [name for name in subject.repo_files if name.endswith(".py")]
    return any(name == f"{path}.py" or name.startswith(f"{path}/") for name in modules)


def _may_be_in_repo(subject: Subject, module: str) -> bool:
    """With no listing of the repo, the signs are a model's file name, or code that puts its own path on sys.path."""
    if subject.repo_listing is not None:
        return False
    if subject.repo or _MODEL_CODE.fullmatch(module):
        return True
    added = [ast.unparse(call.node) for call in subject.calls if call.function in EXTENDS_SYS_PATH]
    return any("__file__" not in text for text in added)


def _left_out(subject: Subject, module: str) -> Path | None:
    folder = subject.bundle.handler.folder
    for parent in (folder, folder.parent):
        for path in (parent / f"{module}.py", parent / module / "__init__.py"):
            if path.is_file():
                return path
    return None


def _may_provide(subject: Subject, *, known: bool) -> list[str]:
    """Packages that might provide a module. If its package is `known`, only those with unknown dependencies."""
    names = list(subject.install.unbuilt)
    if not known:
        declared = {*subject.requirements.names, *subject.packages}
        names += [name for name in sorted(declared) if _is_unaccounted(subject, name)]
    return list(dict.fromkeys(names))


def _among(module: str, packages: set[str]) -> bool:
    return provided(module, packages) or not packages.isdisjoint(known_providers(module))


def _is_unaccounted(subject: Subject, package: str) -> bool:
    """Whether a package's modules are unknown, and no import in the code looks like one of them."""
    if package in CONTAINER.packages or is_known(package):
        return False
    return not any(provided(each.top, [package]) for each in subject.graph.imports if each.top)

"""Whether every import that the handler reaches would work on the endpoint."""

import ast
import posixpath
from collections.abc import Iterator

from ...container import CONTAINER
from ..finding import Finding
from ..packages.import_names import STANDARD_LIBRARY, is_known, known_providers, provided
from ..packages.requirements import resolved
from ..subject import Subject
from .import_graph import Import


def check_imports(subject: Subject) -> Iterator[Finding]:
    graph = subject.graph
    for each in graph.imports:
        if each.optional:
            continue
        if each.level > each.file.count("/"):
            yield _relative(each)
        elif (path := graph.locate(each)) is not None:
            yield from _own_module(subject, each, path)
        elif each.top not in STANDARD_LIBRARY:
            yield from _package(subject, each)


def _relative(each: Import) -> Finding:
    names = ", ".join(each.names)
    absolute = f"from {each.module} import {names}" if each.module else f"import {names}"
    problem = "A relative import fails here, because the server does not load the repo as a package."
    return Finding("error", "relative-import", each.place, problem, f"Write `{absolute}`.")


def _own_module(subject: Subject, each: Import, path: str) -> Iterator[Finding]:
    graph, top = subject.graph, each.top
    if not each.level and (top in STANDARD_LIBRARY or provided(top, CONTAINER.packages)):
        if path == each.module.replace(".", "/"):
            yield from _shadowed(subject, each)
        return
    source = graph.source(path)
    missing = [] if graph.exists(path) else [path]
    if path in graph.folders and (source is None or source in subject.trees):
        bound = _bound_names(subject.trees[source]) if source else set()
        if not bound & {"*", "__getattr__"}:
            wanted = [posixpath.join(path, name) for name in each.names if name not in bound and name != "*"]
            missing += [name for name in wanted if not graph.exists(name)]
    for name in missing:
        problem = f"It imports {name.replace('/', '.')}, but the bundle has no {name}.py."
        yield Finding("error", "missing-module", each.place, problem, "Add that file, or correct the import.")


def _shadowed(subject: Subject, each: Import) -> Iterator[Finding]:
    top = each.top
    if subject.graph.source(top) is None:
        problem = f"{top}/ has no __init__.py, so the container's own {top} is imported instead."
        yield Finding("error", "shadowed-module", each.place, problem, "Rename the folder, and add an __init__.py.")
    else:
        certain = provided(top, CONTAINER.server_packages)
        problem = f"The bundle's {top} has the name of a module that the server {'has' if certain else 'may have'}"
        problem += " imported already, and that one would be used."
        yield Finding("error" if certain else "warning", "shadowed-module", each.place, problem, "Rename yours.")


def _bound_names(tree: ast.Module) -> set[str]:
    aliases = [node for node in ast.walk(tree) if isinstance(node, ast.alias)]
    names = {getattr(node, "id", None) or getattr(node, "name", "") for node in ast.walk(tree)}
    return names | {alias.asname for alias in aliases if alias.asname}


def _package(subject: Subject, each: Import) -> Iterator[Finding]:
    module, folder = each.top, subject.bundle.handler.folder
    declared = {requirement.name for _, requirement in subject.requirements.wanted}
    private = {*subject.locked, *subject.packages}
    in_server = {*CONTAINER.packages, *declared}
    if "torch" in subject.locked and not each.eager:  # Its own torch hides the container's torchvision.
        in_server -= set(CONTAINER.built_against["torch"])
    if _among(module, in_server if each.eager else in_server | private):
        return
    if subject.private and not each.eager and "runtime.lock" not in subject.bundle.files:
        return  # That is reported, and what the lock would bring is unknown.
    if isinstance(pulled_in := resolved(subject), dict) and _among(module, set(pulled_in)):
        return

    nearby = [parent / f"{module}{ending}" for parent in (folder, folder.parent) for ending in (".py", "/__init__.py")]
    unknown = [name for name in sorted({*declared, *subject.packages}) if _is_unaccounted(subject, name)]
    if _among(module, private):
        problem = f"{module} is imported with handler.py, in the server's process, which lacks the lock's packages."
        yield Finding("error", "undeclared-import", each.place, problem, "Import it from `load`, as model.py is.")
    elif left_out := next((path for path in nearby if path.is_file()), None):
        problem = f"It imports {module}, but {left_out} is not part of the bundle."
        yield Finding("error", "missing-module", each.place, problem, "Move that code into a file that is shipped.")
    elif unknown and not known_providers(module):
        problem = f"Nothing declared is known to provide {module}, though {' or '.join(unknown[:3])} might."
        fix = "Declare its package, or install the requirements here so that `check` can see their modules."
        yield Finding("warning", "undeclared-import", each.place, problem, fix)
    else:
        package = next(iter(known_providers(module)), "its package")
        where = "requirements.txt"
        if subject.private and not each.eager:
            where = "runtime.packages in endpoint.toml and run `handlerkit lock`"
        problem = f"It imports {module}, which is not in the container, not declared, and not a file of the bundle."
        fix = f"Add {package} to {where}. If it is your own module, put {module}.py in the handler's folder."
        yield Finding("error", "undeclared-import", each.place, problem, fix)


def _among(module: str, packages: set[str]) -> bool:
    return provided(module, packages) or not packages.isdisjoint(known_providers(module))


def _is_unaccounted(subject: Subject, package: str) -> bool:
    """Whether a package's modules are unknown, and no import in the code looks like one of them."""
    if package in CONTAINER.packages or is_known(package):
        return False
    return not any(provided(each.top, [package]) for each in subject.graph.imports if each.top)
